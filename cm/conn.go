package cm

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"syscall"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/routing"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A phase is how far a Conn has come. It keeps its last one when it ends.
type phase uint8

const (
	resolving phase = iota
	resolved
	connecting
	requested
	accepting
	established
)

// A Conn is one end of a connection, from Resolve or Next. It carries no data: that
// is the job of the queue pair given to Connect or Accept. Close it when done.
type Conn struct {
	// These are set before the user gets the Conn. Connect may change the path and the local port, under mu.
	route         kernel.CMRoute
	device        kernel.Device
	local, remote netip.AddrPort
	chosenPort    uint16 // by Config.LocalAddr

	step chan struct{} // holds the event that lets the setup go on
	done chan struct{}

	// mu is never held while waiting for the peer, because the channel's goroutine takes it.
	mu    sync.Mutex
	seat  seat
	phase phase
	peer  offer
	qp    *uverbs.QP // to fail at the end
	cause error      // of the end
	ended func()     // or nil
	// answered is whether the listener's acceptance has been sent, or has arrived.
	answered bool
}

// An offer is what the peer's request or answer says, from this side's point of view.
type offer struct {
	data                     []byte
	readsIssued, readsServed int
	// mtu, if not 0, is the code of the MTU with which a rejected request is to be made again.
	mtu uint32
}

func offerOf(event *abi.UCMEventResp) offer {
	param := event.Conn()
	return offer{data: privateData(event), readsIssued: int(param.InitiatorDepth), readsServed: int(param.ResponderResources)}
}

func newConn(p phase) *Conn {
	return &Conn{phase: p, step: make(chan struct{}, 1), done: make(chan struct{})}
}

// describe fills in what follows from the route. device is the route's, or nil.
func (c *Conn) describe(device *kernel.Device) (err error) {
	ch := c.seat.channel
	if device != nil {
		c.device = *device
	} else if c.device, err = ch.device(c.route.Device); err != nil {
		return err
	}
	local, remote := c.route.Local, c.route.Remote
	if routing.NeedsZone(local.Addr) || routing.NeedsZone(remote.Addr) {
		scope := max(local.Scope, remote.Scope)
		if scope == 0 {
			scope = scopeOf(ch.system, c.device, c.route)
		}
		local.Scope, remote.Scope = scope, scope
	}
	c.local, c.remote = addrPort(ch.system, local), addrPort(ch.system, remote)
	return nil
}

// source returns the address that a Conn from Resolve connects from, with the scope that the kernel may leave out.
func (c *Conn) source() kernel.SockAddr {
	local := c.route.Local
	if routing.NeedsZone(local.Addr) {
		local.Scope = max(local.Scope, c.route.Remote.Scope)
	}
	return local
}

// DeviceName returns the present name of the connection's device, for uverbs.Open.
// For a device that has been removed, it returns an earlier one.
func (c *Conn) DeviceName() string {
	if name, err := c.seat.channel.system.CurrentName(c.device); err == nil {
		return name
	}
	return c.device.Name
}

// Port returns the number of the device's port that the connection uses.
func (c *Conn) Port() int { return c.route.Port }

// LocalAddr returns this side's address. A port that the kernel picked can change during Connect.
func (c *Conn) LocalAddr() netip.AddrPort {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.local
}

// RemoteAddr returns the peer's address.
func (c *Conn) RemoteAddr() netip.AddrPort { return c.remote }

// PeerData returns the Params.UserData of the peer's Connect, or after Connect that of
// its Accept. It is padded with zeros to MaxConnectData or MaxAcceptData bytes,
// because the protocol does not carry a length.
func (c *Conn) PeerData() []byte {
	c.mu.Lock()
	defer c.mu.Unlock()
	return bytes.Clone(c.peer.data)
}

// Done returns a channel that is closed when the connection has ended or could not
// be made. By then its queue pair is in the error state. A peer that vanishes
// with its machine or link sends no notice; only a request to it finds that out.
func (c *Conn) Done() <-chan struct{} { return c.done }

// Err returns nil until Done is closed, and then the reason. It matches
// ErrDisconnected, uverbs.ErrDeviceLost, syscall.ENETRESET if either address
// moved to another link, uverbs.ErrClosed, or the error of Connect or Accept.
func (c *Conn) Err() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.cause == nil {
		return nil
	}
	return fmt.Errorf("connection with %v: %w", c.remote, c.cause)
}

// Disconnect tells the peer that the connection is over, and moves the queue pair
// to the error state. It does not wait. The kernel repeats the message until the
// peer answers or Close is called. On a connection that has ended it does nothing.
func (c *Conn) Disconnect() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.cause != nil {
		return nil
	}
	if c.phase != established {
		return fault.Invalid("disconnect from %v: the connection is not established; call Close to abandon it", c.remote)
	}
	c.end(errWeDisconnected)
	if err := c.seat.id.Disconnect(); err != nil {
		return fmt.Errorf("disconnect from %v: %w", c.remote, explainCommand(err))
	}
	return nil
}

// Close disconnects, rejects or abandons the connection, whichever fits, and wakes
// all who wait on it. It moves a connected queue pair to the error state, but never closes it.
func (c *Conn) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.refuse("the listener closed the request without an answer")
	c.end(uverbs.ErrClosed)
	if err := c.seat.vacate(); err != nil {
		return fmt.Errorf("close the connection with %v: %w", c.remote, err)
	}
	return nil
}

// end expects the lock to be held, so that whoever sees a flushed request gets the cause from Err.
func (c *Conn) end(cause error) {
	if c.cause != nil {
		return
	}
	if c.qp != nil {
		_ = c.qp.Fail() // it may be closed already, or its device gone
	}
	c.cause, c.qp = cause, nil
	close(c.done)
	if c.ended != nil {
		c.ended()
	}
}

// finish ends the connection in the kernel too, which answers a peer's disconnect. It expects the lock to be held.
func (c *Conn) finish(cause error) {
	if c.phase == accepting {
		c.refuse("the listener could not complete the connection: " + cause.Error())
	} else {
		c.refuse(cause.Error())
	}
	c.end(cause)
	_ = c.seat.vacate() // the cause matters more
}

// refuse tells the dialer why a request that is not yet answered ends. It expects the lock to be held.
//
// After a rejection that follows the answer, Linux goes on repeating the answer, and
// destroying the identifier would block for a minute. Destroying it alone stops that.
func (c *Conn) refuse(reason string) {
	if c.cause == nil && !c.answered && (c.phase == requested || c.phase == accepting) {
		explainRefusal(c.seat.id, reason)
	}
}

// fail finishes the connection and returns the first reason for it.
func (c *Conn) fail(cause error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.finish(cause)
	return c.cause
}

func (c *Conn) abort(cause error) { _ = c.fail(cause) }

func (c *Conn) handle(_ *channel, event *abi.UCMEventResp) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if event.UID != c.seat.uid {
		return
	}
	switch event.Event {
	case abi.CMEventAddrResolved, abi.CMEventRouteResolved:
		c.advance()
	case abi.CMEventConnectResponse:
		c.peer, c.answered = offerOf(event), true
		c.advance()
	case abi.CMEventEstablished:
		c.accepted()
	case abi.CMEventDisconnected:
		c.accepted() // the peer's goodbye can overtake its confirmation, and its data has arrived
		c.finish(errPeerDisconnected)
	case abi.CMEventRejected:
		switch c.phase {
		case connecting:
			c.peer.mtu = smallerMTU(event, c.route.Path.MTU)
			if c.peer.mtu != 0 {
				c.advance()
			} else {
				c.finish(rejection(event, c.answered))
			}
		case established:
			c.finish(errPeerDisconnected)
		default:
			c.finish(errPeerGaveUp)
		}
	case abi.CMEventUnreachable:
		if c.phase == established { // Linux watches the neighbour of a dialled RoCE connection
			c.finish(errPeerMoved)
		} else {
			c.finish(errNoAnswer)
		}
	default:
		if err := failure(event); err != nil {
			c.finish(err)
		}
	}
}

func (c *Conn) accepted() {
	if c.phase == accepting && c.cause == nil {
		c.phase = established
		c.advance()
	}
}

func (c *Conn) advance() {
	select {
	case c.step <- struct{}{}:
	default:
	}
}

// await waits for the next step of the setup. hint says what to check if ctx runs out first.
func (c *Conn) await(ctx context.Context, hint string) error {
	select {
	case <-c.step:
		return nil
	case <-c.done:
	case <-ctx.Done():
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	select {
	case <-c.step:
		return nil
	default:
	}
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		c.finish(fmt.Errorf("%w with no answer: %s", ctx.Err(), hint))
	} else if ctx.Err() != nil {
		c.finish(ctx.Err())
	}
	return c.cause
}

// command runs commands under the lock, unless the connection has ended and its number may be another's.
func (c *Conn) command(run func(kernel.CMID) error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.cause != nil {
		return c.cause
	}
	return explainCommand(run(c.seat.id))
}

// explainCommand knows the errno of an identifier that has lost its device.
func explainCommand(err error) error {
	if errors.Is(err, syscall.ENXIO) || errors.Is(err, syscall.EIO) {
		return errDeviceRemoved
	}
	return err
}
