// Package rendezvous connects the two ends of a test over TCP, and chooses the RDMA device of each.
// The ends may start in either order, and may meet on another network than the one they measure.
// Each end notices if the other's host dies.
package rendezvous

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"time"
)

// ServerWait is how long a client waits for its server to listen.
const ServerWait = 10 * time.Second

// A Client reaches a server that may not be listening yet.
type Client struct {
	Address string
	Wait    time.Duration
	Notices io.Writer // is told if the client has to wait; may be nil
}

// Retry calls attempt until it succeeds, fails in a way that tooEarly does not accept, or Wait is over.
func (c Client) Retry(ctx context.Context, attempt func() error, tooEarly func(error) bool) error {
	const pause = 100 * time.Millisecond
	deadline := time.Now().Add(c.Wait)
	for first := true; ; first = false {
		err := attempt()
		if err == nil || ctx.Err() != nil || !tooEarly(err) || !time.Now().Before(deadline) {
			return err
		}
		if first && c.Notices != nil {
			fmt.Fprintf(c.Notices, "waiting up to %v for a server at %+q\n", c.Wait, c.Address)
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(pause):
		}
	}
}

// Dial connects over TCP. The connection fails if the server's host is silent for SilenceLimit.
func (c Client) Dial(ctx context.Context) (conn net.Conn, err error) {
	// A host that is still booting is unreachable, so only a name without an address is final.
	tooEarly := func(err error) bool {
		_, final := errors.AsType[*net.DNSError](err)
		return !final
	}
	err = c.Retry(ctx, func() (err error) {
		conn, err = (&net.Dialer{Timeout: SilenceLimit}).DialContext(ctx, "tcp", c.Address)
		return err
	}, tooEarly)
	if err != nil {
		return nil, err
	}
	return watched(conn)
}

// Accept returns the first client of listener, which it closes. The connection
// fails if the client's host is silent for SilenceLimit.
func Accept(ctx context.Context, listener net.Listener) (net.Conn, error) {
	defer listener.Close()
	defer context.AfterFunc(ctx, func() { listener.Close() })()
	conn, err := listener.Accept()
	if err != nil {
		return nil, fmt.Errorf("wait for a client: %w", cmp.Or(context.Cause(ctx), err))
	}
	return watched(conn)
}
