package check

import (
	"context"
	"crypto/subtle"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/rendezvous"
	"github.com/pureverbs/pureverbs/internal/launcher"
)

// A door is the TCP port at which a rank's partners call. Pairs talk directly, so the hub's work does not grow with their number.
type door struct {
	listener net.Listener
	callers  chan caller
	stop     context.CancelFunc
	workers  sync.WaitGroup
}

type caller struct {
	conn  net.Conn
	round int
}

// openDoor listens on every address, unless the whole job meets on a loopback address. A caller has patience to give the token.
func openDoor(meeting *launcher.Meeting, token string, patience time.Duration) (d *door, port uint16, err error) {
	local := meeting.Host(meeting.Job().Rank)
	for rank := range meeting.Job().Size {
		if host := meeting.Host(rank); host.IsValid() && !host.IsLoopback() {
			local = netip.Addr{}
		}
	}
	listener, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(local, 0)))
	if err != nil {
		return nil, 0, fmt.Errorf("listen for the other hosts: %w", err)
	}
	ctx, stop := context.WithCancel(context.Background())
	d = &door{listener: listener, callers: make(chan caller), stop: stop}
	d.workers.Go(func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return // the partners that then fail to connect are in the report
			}
			d.workers.Go(func() { d.admit(ctx, conn, token, patience) })
		}
	})
	return d, listener.Addr().(*net.TCPAddr).AddrPort().Port(), nil
}

func (d *door) admit(ctx context.Context, conn net.Conn, token string, patience time.Duration) {
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	_ = conn.SetReadDeadline(time.Now().Add(patience)) // a closed connection fails the read as well
	hello, err := rendezvous.ReadMessage[greeting](conn)
	if err == nil && subtle.ConstantTimeCompare([]byte(hello.Token), []byte(token)) == 1 {
		select {
		case d.callers <- caller{conn, hello.Round}:
			return
		case <-ctx.Done():
		}
	}
	conn.Close()
}

// await returns the connection of a round. It turns away a partner that comes too late for an earlier one.
func (d *door) await(ctx context.Context, round int) (net.Conn, error) {
	for {
		select {
		case c := <-d.callers:
			if c.round == round {
				return c.conn, nil
			}
			c.conn.Close()
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

func (d *door) close() {
	d.stop()
	d.listener.Close()
	d.workers.Wait()
}

// knock connects to a partner's door.
func knock(ctx context.Context, addr netip.AddrPort, hello greeting) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", addr.String())
	if err != nil {
		return nil, err
	}
	if err := rendezvous.WriteMessage(conn, hello); err != nil {
		conn.Close()
		return nil, err
	}
	return conn, nil
}
