package perftest

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/rendezvous"
)

var errPeerGone = errors.New("the peer went away; see its output, and " + sameFlags)

// control is the TCP connection over which the two ends set up and keep in step.
type control struct {
	conn   net.Conn
	in     *bufio.Reader
	server bool
	// limit bounds each exchange, unless it is 0.
	limit time.Duration
}

// exchange swaps two messages of one length. The client always speaks first.
func (c *control) exchange(ours []byte) ([]byte, error) {
	var deadline time.Time
	if c.limit > 0 {
		deadline = time.Now().Add(c.limit)
	}
	theirs := make([]byte, len(ours))
	err := c.conn.SetDeadline(deadline)
	if err == nil && !c.server {
		_, err = c.conn.Write(ours)
	}
	if err == nil {
		_, err = io.ReadFull(c.in, theirs)
	}
	if err == nil && c.server {
		_, err = c.conn.Write(ours)
	}
	return theirs, c.explain(err)
}

func (c *control) explain(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, os.ErrDeadlineExceeded):
		return fmt.Errorf("the peer at %v has not answered for %v; %s", c.conn.RemoteAddr(), c.limit, sameFlags)
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return errPeerGone
	case errors.Is(err, syscall.ETIMEDOUT), errors.Is(err, syscall.EHOSTUNREACH), errors.Is(err, syscall.ENETUNREACH):
		return fmt.Errorf("the peer went away: its host has not answered for %v, so it has died or the network is cut (%w)", rendezvous.SilenceLimit, err)
	}
	return fmt.Errorf("%w (%w)", errPeerGone, err)
}

// A greeting is what the two ends settle before they make queue pairs.
type greeting struct {
	version float64 // the peer's
	// Small messages step through cycle bytes of a buffer, a whole number of cache lines at a time.
	cycle, cacheLine int
	mtu              int
}

func (c *control) greet(mtu int) (g greeting, err error) {
	const cacheLine, maxCacheLine, maxPage = 64, 1024, 256 << 10
	version := make([]byte, versionSize)
	copy(version, ourVersion)
	if version, err = c.exchange(version); err != nil {
		return g, err
	}
	if g.version, err = parseVersion(version); err != nil {
		return g, err
	}
	if g.cycle, err = c.agreeOnLarger("page", os.Getpagesize(), maxPage); err != nil {
		return g, err
	}
	if g.cacheLine, err = c.agreeOnLarger("cache line", cacheLine, maxCacheLine); err != nil {
		return g, err
	}
	code, err := c.exchange([]byte{'0' + mtuCode(mtu), 0})
	if err != nil {
		return g, err
	}
	g.mtu, err = parseMTU(code[0])
	g.mtu = min(g.mtu, mtu)
	return g, err
}

func (c *control) agreeOnLarger(what string, ours int, limit uint32) (int, error) {
	reply, err := c.exchange(binary.BigEndian.AppendUint32(nil, uint32(ours)))
	if err != nil {
		return 0, err
	}
	theirs := binary.BigEndian.Uint32(reply)
	if theirs > limit || theirs&(theirs-1) != 0 {
		return 0, fmt.Errorf("the peer claims a %s of %d bytes, which is not a power of two up to %d", what, theirs, limit)
	}
	return max(ours, int(theirs)), nil
}

func (c *control) swapAddress(ours Address) (Address, error) {
	record, err := c.exchange(ours.record())
	if err != nil {
		return Address{}, err
	}
	return parseAddress(record, ours.GID.IsValid())
}

func (c *control) swapReport(ours bandwidthReport) (theirs bandwidthReport, err error) {
	for i := range ours {
		word, err := c.exchange(ours[i][:])
		if err != nil {
			return theirs, err
		}
		theirs[i] = [8]byte(word)
	}
	return theirs, nil
}

// watch calls gone if the connection ends before stop is called. What the peer
// sends meanwhile stays for the next exchange.
func (c *control) watch(gone func(error)) (stop func()) {
	stopped := make(chan struct{})
	_ = c.conn.SetDeadline(time.Time{}) // on a closed connection, the read fails too
	go func() {
		defer close(stopped)
		switch _, err := c.in.Peek(c.in.Size()); {
		case err == nil:
			gone(errors.New("the peer does not wait for its turn to speak; is it perftest?"))
		case !errors.Is(err, os.ErrDeadlineExceeded):
			gone(c.explain(err))
		}
	}()
	return func() {
		_ = c.conn.SetReadDeadline(time.Unix(1, 0))
		<-stopped
	}
}

// linger ends a test that has no closing exchange. It waits for the peer to
// finish too, whose last write still needs our queue pair to acknowledge it.
func (c *control) linger(limit time.Duration) {
	if tcp, ok := c.conn.(*net.TCPConn); ok && tcp.CloseWrite() == nil && tcp.SetReadDeadline(time.Now().Add(limit)) == nil {
		_, _ = io.Copy(io.Discard, c.in) // however it ends, our results are complete
	}
}
