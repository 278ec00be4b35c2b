package socket

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pureverbs/pureverbs/internal/engine/reactor"
	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/fifo"
)

// A Receiver takes the messages of many senders into buffers that the senders share. When the buffers are full, the
// senders wait. A sender that breaks the protocol loses only its own connection. The methods are safe for concurrent use.
//
// If a device is removed, the Receiver closes it, and the senders on that device leave with uverbs.ErrDeviceLost. A
// Receiver on a wildcard address logs the removal, keeps serving, and uses the device again when it comes back. On any
// other address, Next returns the error.
type Receiver struct {
	config   Config
	network  string
	addr     *net.TCPAddr
	listener io.Closer
	devices  receiverDevices // over RDMA
	spare    chan []byte     // over TCP

	ctx       context.Context // ends with Close
	cancel    context.CancelFunc
	newcomers chan struct{} // a token for each peer that Next has not announced
	workers   sync.WaitGroup
	closing   func() error
	lent      atomic.Int32 // buffers that the program has
	meter     meter

	// mu is never held while calling the engine, because the engine's callbacks take it.
	mu       sync.Mutex
	set      *reactor.Set // what Next polls; nil over TCP, and while there is no device
	queue    fifo.Queue[queued]
	readable reactor.Cond
	err      error // for Next, once the queue is empty

	lostReplies error // of the TCP peers that Close has ended
}

// A queued is an entry of the queue, which Next turns into a Message.
type queued struct {
	kind   Kind
	from   *Peer
	buffer session.Message // over TCP it has only Data
	err    error
}

// maxNewcomers limits how many Connected events can pile up while nobody calls Next.
const maxNewcomers = 1024

// ListenMessages listens for senders at "host:port". An empty host stands for every
// address, and port 0 for a free one. The network is "rdma", "tcp", "tcp4" or "tcp6". Over RDMA a
// sender may also be a message endpoint of libfabric's verbs provider.
func ListenMessages(network, addr string, config Config) (*Receiver, error) {
	r := &Receiver{newcomers: make(chan struct{}, maxNewcomers)}
	r.ctx, r.cancel = context.WithCancel(context.Background())
	r.devices.life, r.devices.end = context.WithCancel(context.Background())
	r.closing = sync.OnceValue(r.close)
	r.meter.engine = func() (time.Duration, int) { return 0, r.devices.pinnedBytes() }
	r.meter.join()
	if err := r.listen(network, addr, config); err != nil {
		_ = r.Close() // the first error says more
		return nil, setupError("listen", network, err)
	}
	return r, nil
}

func (r *Receiver) listen(network, addr string, config Config) (err error) {
	if r.network, err = parseNetwork(network, messageNetworks); err != nil {
		return err
	}
	if r.config, err = config.complete(); err != nil {
		return err
	}
	r.config.UserData = bytes.Clone(config.UserData)
	if r.network == networkRDMA {
		return r.listenRDMA(addr)
	}
	return r.listenTCP(addr)
}

// Addr returns the *net.TCPAddr that is listened on.
func (r *Receiver) Addr() net.Addr { return r.addr }

// Next waits for the next message, or for a peer to connect or leave. Canceling it loses nothing. A peer's failure is
// reported as a Message of the kind Left, and never as Next's error.
//
// Release each message when you are done with it. While the program holds half of the buffers, Next copies further
// messages to the heap, so holding on to messages does not stop the senders.
func (r *Receiver) Next(ctx context.Context) (Message, error) {
	r.mu.Lock()
	if err := r.awaitQueued(ctx); err != nil {
		r.mu.Unlock()
		return Message{}, err
	}
	a := r.queue.Pop()
	r.mu.Unlock()

	m := Message{Kind: a.kind, From: a.from, Data: slices.Clip(a.buffer.Data), Err: a.err}
	switch {
	case a.kind == Connected:
		<-r.newcomers
	case a.kind == Left:
	case int(r.lent.Add(1)) <= r.config.Buffers/2:
		m.lease = leases.Grant(a.buffer)
		r.meter.received.count(int64(len(m.Data)), a.from.rdma != nil)
	default:
		r.lent.Add(-1)
		m.Data = bytes.Clone(m.Data)
		r.meter.received.copied(int64(len(m.Data)))
		a.from.release(&a.buffer)
	}
	return m, nil
}

// awaitQueued expects mu to be held.
func (r *Receiver) awaitQueued(ctx context.Context) error {
	for r.queue.Len() == 0 {
		if r.err != nil {
			return &net.OpError{Op: "recv", Net: r.network, Addr: r.addr, Err: r.err}
		}
		if err := r.readable.Wait(ctx, r.set, &r.mu); err != nil {
			return err
		}
	}
	return nil
}

// awaitVacancy waits until another peer may be announced, and returns false if the Receiver is closed first.
func (r *Receiver) awaitVacancy() bool {
	select {
	case r.newcomers <- struct{}{}:
		return true
	case <-r.ctx.Done():
		return false
	}
}

func (r *Receiver) newPeer(addr *net.TCPAddr, g greeting) *Peer {
	return &Peer{receiver: r, addr: addr, greeting: g, replying: make(chan struct{}, 1)}
}

// announce queues news of a peer.
func (r *Receiver) announce(kind Kind, p *Peer, err error) {
	if kind == Connected {
		r.meter.connected(p.rdma != nil)
	} else {
		r.meter.conns.Add(-1)
	}
	if err != nil {
		err = r.meter.failed(&net.OpError{Op: "recv", Net: r.network, Source: r.addr, Addr: p.addr, Err: err})
	}
	r.push(&queued{kind: kind, from: p, err: err})
}

// deliver queues a message, whose buffer comes back through the peer's release.
func (r *Receiver) deliver(p *Peer, buffer session.Message) {
	r.push(&queued{from: p, buffer: buffer})
}

func (r *Receiver) push(a *queued) {
	r.mu.Lock()
	if r.err != net.ErrClosed {
		*r.queue.Extend() = *a
		r.readable.Signal()
	}
	r.mu.Unlock()
}

// fail makes Next return err whenever nothing is queued.
func (r *Receiver) fail(err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err == net.ErrClosed {
		r.err, r.queue = err, fifo.Queue[queued]{}
	} else if r.err == nil {
		r.err = err
	}
	r.readable.Broadcast()
}

// Close stops listening, ends every connection, and drops the messages that Next has not returned. The messages that Next
// has returned stay readable. Close waits for replies as [Peer.Close] does.
func (r *Receiver) Close() error { return r.closing() }

func (r *Receiver) close() (err error) {
	defer r.meter.close()
	r.fail(net.ErrClosed)
	r.cancel()
	if r.listener != nil {
		err = r.listener.Close()
	}
	r.workers.Wait()
	if err = errors.Join(err, r.lostReplies, r.devices.close()); err != nil {
		return &net.OpError{Op: "close", Net: r.network, Addr: r.addr, Err: err}
	}
	return nil
}
