package cm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/routing"
	"github.com/pureverbs/pureverbs/uverbs"
)

const defaultBacklog = 4096

// A Listener receives requests for connections. Its port number is separate from those of TCP and UDP.
type Listener struct {
	addr    netip.AddrPort
	device  *kernel.Device // to which it is confined, or nil
	backlog int

	ready chan struct{} // holds a token while there may be requests
	done  chan struct{}

	mu        sync.Mutex
	seats     []*seat // one, unless an iWARP device is in the way of a wildcard
	requests  []*Conn
	cause     error
	stopWatch context.CancelFunc
}

// Listen listens on addr, which is "host:port". For port 0 the kernel picks a port, which [Listener.Addr] reports.
//
// With no host, or with "[::]", Listen takes every IPv4 and IPv6 address, and with "0.0.0.0" every IPv4 address.
// For a name it takes the first address that has RDMA. The machine's own name stands for every address if it
// resolves only to a loopback address, as it does on Debian. "localhost" is refused, because RDMA has no loopback
// interface.
//
// If the machine also has an iWARP device, a listener on every address needs the TCP port of the same number. If
// that port is taken, the listener serves only the addresses that the other devices have when it starts.
func Listen(addr string, config Config) (*Listener, error) {
	l, err := listen(addr, &config)
	if err != nil {
		return nil, fmt.Errorf("listen on %q: %w", addr, err)
	}
	return l, nil
}

func listen(addr string, config *Config) (*Listener, error) {
	if config.Backlog < 0 {
		return nil, fault.Invalid("Backlog is %d, but must not be negative", config.Backlog)
	}
	target, err := routing.LookUp(context.Background(), addr)
	if err != nil {
		return nil, err
	}
	var errs []error
	for _, addr := range target.ListenAddrs() {
		l, err := listenOne(addr, target.Port, config)
		if err == nil {
			return l, nil
		}
		errs = append(errs, err)
	}
	return nil, errors.Join(errs...)
}

func listenOne(addr netip.Addr, port uint16, config *Config) (*Listener, error) {
	if addr.IsLoopback() {
		// The kernel would take it for the wildcard, and let the whole network in.
		return nil, fault.Explain(uverbs.ErrNoDevice, "RDMA has no loopback interface; in place of %v, listen on a device's address, or on \":%d\" for all of them", addr, port)
	}
	system, device := config.machine()
	local, err := sockAddr(system, addr, port)
	if err != nil {
		return nil, err
	}
	l := &Listener{device: device, backlog: cmp.Or(config.Backlog, defaultBacklog), ready: make(chan struct{}, 1), done: make(chan struct{})}
	l.mu.Lock()
	defer l.mu.Unlock()
	err = l.start(system, local)
	if err == nil && device != nil && local.Addr.IsUnspecified() {
		err = l.watch(config.Device)
	}
	if err != nil {
		return nil, errors.Join(err, l.end(err))
	}
	return l, nil
}

// Addr returns the address and port on which the listener listens.
func (l *Listener) Addr() netip.AddrPort { return l.addr }

// Next waits for the next request, which the program must answer with Accept, Reject or Close. The peer waits about
// a minute for that answer. If it gives up earlier, the kernel does not say so until Accept.
//
// Any error but that of ctx is final: the listener is closed, or has lost its device.
func (l *Listener) Next(ctx context.Context) (*Conn, error) {
	for {
		c, err := l.pop(ctx)
		switch {
		case err != nil:
			return nil, fmt.Errorf("listener on %v: %w", l.addr, err)
		case c == nil:
			select {
			case <-l.ready:
			case <-l.done:
			case <-ctx.Done():
			}
		default:
			if err = c.describe(l.device); err == nil {
				return c, nil
			}
			c.abort(err) // its device has gone, which is no failure of the listener
		}
	}
}

// pop returns nil and no error if no request is waiting.
func (l *Listener) pop(ctx context.Context) (c *Conn, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if err = cmp.Or(l.cause, ctx.Err()); err == nil && len(l.requests) > 0 {
		c, l.requests[0], l.requests = l.requests[0], nil, l.requests[1:]
	}
	l.signal() // for another caller of Next
	return c, err
}

func (l *Listener) signal() {
	if len(l.requests) > 0 {
		select {
		case l.ready <- struct{}{}:
		default:
		}
	}
}

func (l *Listener) handle(ch *channel, event *abi.UCMEventResp) {
	l.mu.Lock()
	defer l.mu.Unlock()
	// A change of the link-layer address, as when a bond fails over, is only advice: requests still arrive.
	switch event.Event {
	case abi.CMEventConnectRequest:
		l.queue(ch, event)
	case abi.CMEventDeviceRemoval:
		l.loseSeat(event.UID)
	}
}

// loseSeat gives up an identifier whose device is being removed. The lock is held.
func (l *Listener) loseSeat(uid uint64) {
	switch i := slices.IndexFunc(l.seats, func(s *seat) bool { return s.uid == uid }); {
	case i < 0:
	case len(l.seats) == 1:
		_ = l.end(errDeviceRemoved) // the cause matters more
	default:
		_ = l.seats[i].vacate() // the kernel has let go of it
		l.seats = slices.Delete(l.seats, i, i+1)
	}
}

// queue keeps a request for Next, or rejects it. The lock is held.
func (l *Listener) queue(ch *channel, event *abi.UCMEventResp) {
	id := kernel.CMID{File: ch.file, Number: event.ID}
	route, err := id.Route()
	var refusal string
	switch {
	case err != nil:
		refusal = "the listener could not read the request: " + err.Error()
	case l.cause != nil:
		refusal = reasonClosed
	case len(l.requests) == l.backlog:
		refusal = fmt.Sprintf("the listener's backlog of %d requests is full; try again later", l.backlog)
	case l.device != nil && !route.Device.Matches(*l.device):
		refusal = l.elsewhere(ch, route)
	}
	if refusal != "" {
		ch.refuse(event.ID, refusal)
		return
	}
	c := newConn(requested)
	c.route, c.peer = route, offerOf(event)
	registry.Lock()
	c.seat = seat{channel: ch, id: id, uid: ch.add(c)}
	registry.Unlock()
	l.requests = append(l.requests, c)
	l.signal()
}

// Close stops listening, rejects the requests that Next has not returned, and wakes the callers of Next. The
// connections that Next has returned are not affected.
func (l *Listener) Close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if err := l.end(uverbs.ErrClosed); err != nil {
		return fmt.Errorf("close the listener on %v: %w", l.addr, err)
	}
	return nil
}

func (l *Listener) abort(cause error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	_ = l.end(cause) // the cause matters more
}

// end expects the lock to be held.
func (l *Listener) end(cause error) error {
	if l.cause != nil {
		return nil
	}
	l.cause = cause
	close(l.done)
	if l.stopWatch != nil {
		l.stopWatch()
	}
	for _, c := range l.requests {
		c.abort(fault.Explain(cause, "%s", reasonClosed))
	}
	l.requests = nil
	var errs []error
	for _, s := range l.seats {
		errs = append(errs, s.vacate())
	}
	return errors.Join(errs...)
}
