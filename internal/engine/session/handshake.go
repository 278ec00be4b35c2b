package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"time"

	"github.com/pureverbs/pureverbs/internal/fault"
)

// Handshake connects to the peer at the other end of stream, which calls it too. It
// leaves stream open, with no deadline, and reads nothing beyond the handshake.
func Handshake(ctx context.Context, stream net.Conn, config Config) (*Conn, error) {
	if stream == nil {
		return nil, fault.Invalid("RDMA handshake: the stream is nil; connect to the peer first, as with net.Dial")
	}
	if err := config.Check(); err != nil {
		return nil, fmt.Errorf("RDMA handshake: %w", err)
	}
	local, _ := tcpAddrs(stream)
	o, err := newOffer(config, local.Addr())
	if err != nil {
		return nil, fmt.Errorf("RDMA handshake: %w", err)
	}
	n := &negotiation{stream: stream, config: config, offer: o}
	c, err := n.runAfter(ctx, func() error {
		return exchange(stream, n.hello(), n.readHello)
	})
	if err != nil {
		return nil, fmt.Errorf("RDMA handshake with %v: %w", stream.RemoteAddr(), err)
	}
	return c, nil
}

// runAfter runs the negotiation once swapHellos has succeeded, and closes its offer.
func (n *negotiation) runAfter(ctx context.Context, swapHellos func() error) (c *Conn, err error) {
	err = interruptible(ctx, n.stream, func() (err error) {
		if err = swapHellos(); err == nil {
			c, err = n.run(ctx)
		}
		return err
	})
	if err != nil {
		n.windowShare.release()
		return nil, errors.Join(err, n.offer.close())
	}
	c.takeWindowShare(n.windowShare)
	if err := n.offer.close(); err != nil {
		return nil, closeOnError(c, err)
	}
	return c, nil
}

// hello sizes the window, and returns this side's hello.
func (n *negotiation) hello() []byte {
	n.windowShare = n.config.sizeWindow()
	return n.config.streamHello().bytes()
}

func (n *negotiation) readHello() (err error) {
	var b [helloSize]byte
	if _, err = io.ReadFull(n.stream, b[:]); err == nil {
		n.theirs, err = parseHello(b[:], n.config.Protocol)
	}
	return err
}

// interruptible calls run, and interrupts its reads and writes on stream if ctx ends. It leaves stream without a deadline.
func interruptible(ctx context.Context, stream net.Conn, run func() error) error {
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		defer close(interrupted)
		_ = stream.SetDeadline(time.Unix(1, 0)) // it fails only on a closed stream, where nothing is blocked
	})
	err := run()
	if !stop() {
		<-interrupted
		if err != nil {
			err = fmt.Errorf("%w (%w)", ctx.Err(), err)
		}
	}
	_ = stream.SetDeadline(time.Time{})
	return err
}

// tcpAddrs returns the addresses of a stream that runs over TCP, and zero addresses for any other stream.
func tcpAddrs(stream net.Conn) (local, remote netip.AddrPort) {
	convert := func(addr net.Addr) netip.AddrPort {
		tcp, isTCP := addr.(*net.TCPAddr)
		if !isTCP {
			return netip.AddrPort{}
		}
		return netip.AddrPortFrom(tcp.AddrPort().Addr().Unmap(), tcp.AddrPort().Port())
	}
	remote = convert(stream.RemoteAddr())
	if remote.IsValid() {
		local = convert(stream.LocalAddr())
	}
	return local, remote
}

// exchange writes out while it calls read. Both sides write first, and that would deadlock on a stream without a buffer,
// such as net.Pipe.
func exchange(stream net.Conn, out []byte, read func() error) error {
	written := make(chan error, 1)
	go func() {
		_, err := stream.Write(out)
		written <- err
	}()
	err := read()
	_, rejected := errors.AsType[*RejectError](err)
	_, goesOn := errors.AsType[pairError](err)
	if err != nil && !rejected && !goesOn {
		// Give the write a short time only: the peer may never read, but if it does, it can explain the failure too.
		_ = stream.SetWriteDeadline(time.Now().Add(lingerTime))
	}
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		err = fmt.Errorf("the peer hung up, perhaps for want of an RDMA device; see its error: %w", io.ErrUnexpectedEOF)
	}
	return cmp.Or(err, <-written)
}
