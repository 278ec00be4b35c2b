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

// A phase says how far the setup of a Conn has come. A Conn that has ended keeps its last phase.
type phase uint8

const (
	resolving phase = iota
	resolved
	connecting
	requested
	accepting
	established
)

// A Conn is one end of a connection, as [Resolve] or [Listener.Next] returns it. It carries no data: that is the
// job of the queue pair that is given to Connect or Accept. A Conn must be closed.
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

// An offer holds the settings in the peer's request or answer, named from this side's point of view.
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

// DeviceName returns the present name of the connection's device, which uverbs.Open takes. If the device has been
// removed, it returns a name that the device had earlier.
func (c *Conn) DeviceName() string {
	if name, err := c.seat.channel.system.CurrentName(c.device); err == nil {
		return name
	}
	return c.device.Name
}

// Port returns the number of the device's port that the connection uses.
func (c *Conn) Port() int { return c.route.Port }

// LocalAddr returns this side's address. If the kernel picked the port number, that number can change during
// Connect.
func (c *Conn) LocalAddr() netip.AddrPort {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.local
}

// RemoteAddr returns the peer's address.
func (c *Conn) RemoteAddr() netip.AddrPort { return c.remote }

// PeerData returns the peer's Params.UserData. A server has it as soon as Next returns, and a client once Connect
// has returned. The protocol does not carry a length, so the data is padded with zeros to [MaxConnectData] or
// [MaxAcceptData] bytes.
func (c *Conn) PeerData() []byte {
	c.mu.Lock()
	defer c.mu.Unlock()
	return bytes.Clone(c.peer.data)
}

// Done returns a channel that is closed when the connection has ended, or could not be made. By then a connected
// queue pair is in the error state. If the peer's machine or link dies, no notice comes: only a request to that
// peer finds it out.
func (c *Conn) Done() <-chan struct{} { return c.done }

// Err returns nil until Done is closed, and then the reason, which matches one of these:
//
//   - [ErrDisconnected], if one side disconnected or the peer's process ended;
//   - [uverbs.ErrDeviceLost], if the device was removed;
//   - syscall.ENETRESET, if the local address moved to another link, as when a bond fails over, or if the kernel
//     saw the MAC address of a dialed peer change. A listener carries on after such a move, on the same device;
//   - [uverbs.ErrClosed], after Close;
//   - the error of Connect or Accept.
func (c *Conn) Err() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.cause == nil {
		return nil
	}
	return fmt.Errorf("connection with %v: %w", c.remote, c.cause)
}

// Disconnect tells the peer that the connection is over, and moves the queue pair to the error state. It waits
// neither for the peer nor for pending sends, so poll their completions first. The kernel repeats its message until
// the peer answers or Close is called. On a connection that has ended, Disconnect does nothing.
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

// Close disconnects an established connection, rejects a request that has not been answered, or abandons a Connect.
// It wakes every call that waits on the Conn. It moves a connected queue pair to the error state without waiting
// for its sends, but never closes the queue pair. Unlike Disconnect, Close sends its message to the peer only once.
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

// await waits for the next step of the setup. If ctx ends first, its error includes hint, which says what to check.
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

// command runs kernel commands under the lock. It refuses once the connection has ended, because the kernel may
// have given the identifier's number to another.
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
