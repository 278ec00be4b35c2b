package socket

import (
	"context"
	"fmt"
	"net"
	"sync"
	"sync/atomic"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/lease"
)

// A Kind says what a Message reports.
type Kind uint8

// For each peer, Next returns one Connected, its messages in order, and one Left.
const (
	// Received is a message that the peer sent.
	Received Kind = iota
	// Connected announces a new peer.
	Connected
	// Left says that the peer's connection has ended.
	Left
)

// String returns the constant's name in lower case.
func (k Kind) String() string {
	if names := [...]string{"received", "connected", "left"}; int(k) < len(names) {
		return names[k]
	}
	return fmt.Sprintf("kind %d", uint8(k))
}

// A Message is what a peer sent, or the news that it connected or left.
type Message struct {
	Kind Kind
	From *Peer
	// Data is valid until Release.
	Data []byte
	// Err is the reason why a peer left, or nil if either side closed the connection. The kernel also closes the connections
	// of a process that dies, so nil does not prove that the peer had finished.
	Err error

	lease lease.Lease[session.Message]
}

var leases lease.Pool[session.Message]

// Release gives the message's buffer back. It does nothing on a second call, or if the Kind is not Received.
func (m Message) Release() {
	if buffer, held := m.lease.End(); held {
		m.From.receiver.lent.Add(-1)
		m.From.release(&buffer)
	}
}

// A Peer is a Receiver's connection to one sender. The pointer identifies the sender, and can be used as a map key.
type Peer struct {
	receiver *Receiver
	addr     *net.TCPAddr
	greeting greeting
	// One of these is set.
	rdma *session.Conn
	tcp  *trackedConn

	replying chan struct{} // holds a token during a reply
	replied  atomic.Bool   // over TCP: whether the kernel has taken a reply
	ending   sync.Once
	closeErr error
}

func (p *Peer) release(buffer *session.Message) {
	if p.rdma != nil {
		p.rdma.Release(buffer)
	} else {
		p.receiver.spare <- buffer.Data
	}
}

// Addr returns the peer's *net.TCPAddr.
func (p *Peer) Addr() net.Addr { return p.addr }

// UserData returns the peer's Config.UserData.
func (p *Peer) UserData() []byte { return p.greeting.userData }

// Reply sends a message back, which the peer receives with [Sender.Recv] or fi_recv. Reply waits until the message was
// sent. If the peer already has several replies that it has not received, Reply waits until it receives one. If ctx ends
// while the message is on its way, the message may still arrive, and over TCP the connection ends.
func (p *Peer) Reply(ctx context.Context, message []byte) error {
	if err := p.reply(ctx, message); err != nil {
		return p.receiver.meter.failed(&net.OpError{Op: "reply", Net: p.receiver.network, Source: p.receiver.addr, Addr: p.addr, Err: err})
	}
	p.receiver.meter.sent.copied(int64(len(message)))
	return nil
}

func (p *Peer) reply(ctx context.Context, message []byte) error {
	if err := checkSize(int64(len(message)), p.greeting.limit, "MaxReply"); err != nil {
		return err
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	select {
	case p.replying <- struct{}{}:
		defer func() { <-p.replying }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if p.rdma != nil {
		return p.replyRDMA(ctx, message)
	}
	return p.replyTCP(ctx, message)
}

// Close ends the peer's connection. Next still returns the messages that have arrived, and then Left. Over TCP on Linux,
// Close waits up to Config.Linger for the peer's machine to acknowledge the replies, and returns an error if it does not.
func (p *Peer) Close() error {
	p.ending.Do(func() {
		if p.rdma != nil {
			p.closeErr = p.rdma.Close()
		} else {
			p.closeErr = p.closeTCP()
		}
	})
	return p.closeErr
}
