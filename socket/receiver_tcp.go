package socket

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"github.com/pureverbs/pureverbs/internal/engine/session"
)

// acceptPause follows a failed accept, which mostly means that descriptors have run out.
const acceptPause = 100 * time.Millisecond

func (r *Receiver) listenTCP(addr string) error {
	listener, err := listenTCP(r.ctx, net.ListenConfig{KeepAlive: r.config.KeepAlive}, r.config.Device, r.network, addr)
	if err != nil {
		return err
	}
	r.listener, r.addr, r.spare = listener, listener.Addr().(*net.TCPAddr), make(chan []byte, r.config.Buffers)
	for range r.config.Buffers {
		r.spare <- nil // it grows with its first messages
	}
	r.workers.Go(func() {
		for r.ctx.Err() == nil {
			if conn, err := listener.AcceptTCP(); err == nil {
				r.workers.Go(func() { r.serveTCP(conn) })
			} else if r.ctx.Err() == nil {
				warn(r.config.Logger, "accepting a sender failed", r.addr.String(), err)
				time.Sleep(acceptPause)
			}
		}
	})
	return nil
}

func (r *Receiver) serveTCP(conn *net.TCPConn) {
	defer conn.Close()
	addr := conn.RemoteAddr().(*net.TCPAddr)
	ctx, cancel := context.WithTimeout(r.ctx, greetingTime)
	defer cancel()
	g, frames, err := greet(ctx, conn, greeting{r.config.UserData, r.config.BufferSize})
	if err != nil {
		if r.ctx.Err() == nil {
			r.meter.failedHandshakes.Add(err)
			warn(r.config.Logger, "a sender's greeting failed", addr.String(), err)
		}
		return
	}
	if !r.awaitVacancy() {
		return
	}
	p := r.newPeer(addr, g)
	p.tcp = &trackedConn{TCPConn: conn}
	r.announce(Connected, p, nil)
	stop := context.AfterFunc(r.ctx, func() { _ = p.Close() }) // to end a read; the call below gets the same result
	err = r.receiveTCP(p, frames)
	if err == io.EOF {
		p.replied.Store(false) // a Sender that closes wants no more replies
	}
	if !stop() {
		r.noteLoss(p.Close())
	}
	_ = p.tcp.Close() // nothing depends on it
	if err == io.EOF || errors.Is(err, net.ErrClosed) {
		err = nil
	}
	r.announce(Left, p, err)
}

// receiveTCP reads each message into a buffer of the connection's own, and only then
// swaps that for a shared one. So a sender who stalls within a message holds up nobody.
func (r *Receiver) receiveTCP(p *Peer, frames *frameReader) (err error) {
	var buffer []byte
	for {
		if buffer, err = frames.read(buffer); err != nil {
			return err
		}
		select {
		case spare := <-r.spare:
			r.deliver(p, session.Message{Data: buffer})
			buffer = spare
		case <-r.ctx.Done():
			return net.ErrClosed
		}
	}
}

func (p *Peer) replyTCP(ctx context.Context, message []byte) error {
	return whileAlive(ctx, p.tcp, func() error {
		pieces := net.Buffers{binary.BigEndian.AppendUint32(nil, uint32(len(message))), message}
		_, err := pieces.WriteTo(p.tcp.TCPConn)
		if err == nil {
			p.replied.Store(true)
		} else if errors.Is(err, os.ErrDeadlineExceeded) {
			err = net.ErrClosed // only closeTCP sets a deadline
		}
		return err
	})
}

// closeTCP first waits for the replies, which the kernel throws away if a message arrives at the closed socket.
func (p *Peer) closeTCP() error {
	defer p.tcp.Close()
	_ = p.tcp.SetWriteDeadline(time.Unix(1, 0)) // to end a reply, unless the connection has ended
	ctx, cancel := context.WithTimeout(context.Background(), p.receiver.config.Linger)
	defer cancel()
	q := awaitAcks(ctx, func() sendQueue {
		if !p.replied.Load() {
			return sendQueue{}
		}
		return p.tcp.sendQueue()
	})
	if err := q.err(); err != nil {
		return fmt.Errorf("reply to %v: %w", p.addr, err)
	}
	return nil
}

// noteLoss records that a peer may have missed its last replies, so that Close can report it. It ignores a nil error.
func (r *Receiver) noteLoss(err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.lostReplies = errors.Join(r.lostReplies, err)
}
