package session

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/pureverbs/pureverbs/cm"
	"github.com/pureverbs/pureverbs/internal/routing"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A contact is a listener that has answered, but whose handshake is not finished.
type contact interface {
	finish(context.Context) (*Conn, error)
	abandon() error
}

const (
	// staggerTime is how long an attempt runs before the next address is tried too, as in TCP's "happy eyeballs".
	staggerTime = 300 * time.Millisecond
	// silenceTime is how long the dialer waits for the connection manager before it also tries TCP, if the address is on the
	// link of an RDMA interface.
	silenceTime = 5 * time.Second
	// redialTime is the pause before a TCP port that refused is tried again, while the connection manager's attempt is still
	// running.
	redialTime = time.Second
)

// A dialRace tries each address of a name through the connection manager. It then tries over TCP the addresses that may
// have no RDMA at the peer. The first listener that answers wins.
type dialRace struct {
	config   Config
	attempts []attempt // those through the connection manager, and then one over TCP for each
	outcomes chan outcome
	// doubts gets a token when the connection manager has sent a request by a route that may not lead to the peer.
	doubts chan struct{}
}

type attempt struct {
	peer    netip.AddrPort
	overTCP bool
	started bool
	running bool
	err     error
}

type outcome struct {
	*attempt
	contact contact
	err     error
}

func reach(ctx context.Context, target routing.Target, config Config) (contact, error) {
	r := &dialRace{config: config, outcomes: make(chan outcome), doubts: make(chan struct{}, 1)}
	add := func(overTCP bool) {
		for _, addr := range target.Addrs {
			r.attempts = append(r.attempts, attempt{peer: netip.AddrPortFrom(addr, target.Port), overTCP: overTCP})
		}
	}
	if config.Meeting != MeetAlways {
		add(false)
	}
	if config.Meeting == MeetAlways || config.meetsWithoutRDMA() {
		add(true)
	}
	return r.run(ctx)
}

func (r *dialRace) run(ctx context.Context) (contact, error) {
	attempts, cancel := context.WithCancel(ctx)
	defer cancel()
	// The timer is never set to zero: in a synctest bubble, such timers can crash the race detector of Go 1.26.
	timer := time.NewTimer(staggerTime)
	defer timer.Stop()
	r.startNext(attempts)
	doubted := false
	for {
		next := r.next()
		switch {
		case !r.busy() && (next == nil || next.started || ctx.Err() != nil):
			return nil, r.failure()
		case next == nil || ctx.Err() != nil:
			timer.Stop()
		case !r.busy():
			r.startNext(attempts)
			continue
		case next.started:
			timer.Reset(redialTime)
		case !next.overTCP || doubted || !r.managerBusy():
			timer.Reset(staggerTime)
		case r.config.Protocol == ProtocolStream:
			timer.Stop() // a listener of the network "auto" would hand the TCP connection to its program
		default:
			timer.Reset(silenceTime)
		}
		select {
		case <-timer.C:
			r.startNext(attempts)
		case <-r.doubts:
			doubted = true
		case o := <-r.outcomes:
			o.running, o.attempt.err = false, o.err
			if o.err == nil {
				cancel()
				r.drain()
				return o.contact, nil
			}
		}
	}
}

func (r *dialRace) busy() bool {
	return slices.ContainsFunc(r.attempts, func(a attempt) bool { return a.running })
}

func (r *dialRace) managerBusy() bool {
	return slices.ContainsFunc(r.attempts, func(a attempt) bool { return a.running && !a.overTCP })
}

// next returns the attempt that is due next, or nil.
func (r *dialRace) next() *attempt {
	var again *attempt
	for i := range r.attempts {
		a := &r.attempts[i]
		switch {
		case a.running || a.overTCP && !r.worthMeeting(a.peer):
		case !a.started:
			return a
		case again == nil && a.overTCP && errors.Is(a.err, syscall.ECONNREFUSED) && r.managerBusy():
			again = a
		}
	}
	return again
}

// worthMeeting reports whether a listener may still be reachable over TCP at peer, given the connection manager's results
// so far.
func (r *dialRace) worthMeeting(peer netip.AddrPort) bool {
	if peer.Addr().IsLoopback() || peer.Addr().IsUnspecified() {
		return true
	}
	return !slices.ContainsFunc(r.attempts, func(a attempt) bool {
		return !a.overTCP && a.err != nil && (hasReason(a.err) || a.peer == peer && !lacksRDMA(a.err))
	})
}

// hasReason reports whether err is a rejection by a listener. A rejection without data is the kernel's, and means that
// nothing listens on that address.
func hasReason(err error) bool {
	rejected, is := errors.AsType[*cm.RejectError](err)
	return errors.Is(err, uverbs.ErrRejected) && (!is || slices.ContainsFunc(rejected.Data, func(b byte) bool { return b != 0 }))
}

// lacksRDMA reports whether err says that the connection manager cannot serve an address.
func lacksRDMA(err error) bool {
	return slices.ContainsFunc([]error{uverbs.ErrNoDevice, uverbs.ErrUnsupported, syscall.ENETUNREACH, fs.ErrNotExist, fs.ErrPermission},
		func(cause error) bool { return errors.Is(err, cause) })
}

func (r *dialRace) startNext(ctx context.Context) {
	a := r.next()
	if a == nil {
		return
	}
	a.started, a.running = true, true
	go func() {
		o := outcome{attempt: a}
		if a.overTCP {
			o.contact, o.err = reachOverTCP(ctx, a.peer, r.config)
		} else {
			o.contact, o.err = reachManaged(ctx, a.peer, r.config, r.doubt)
		}
		r.outcomes <- o
	}()
}

func (r *dialRace) doubt() {
	select {
	case r.doubts <- struct{}{}:
	default:
	}
}

// drain waits for the attempts that have lost.
func (r *dialRace) drain() {
	for r.busy() {
		o := <-r.outcomes
		o.running = false
		if o.err == nil {
			_ = o.contact.abandon() // an error here must not fail a dial that has succeeded
		}
	}
}

// failure joins the errors of all attempts. It omits the error that an address has no RDMA if the attempt over TCP to that
// address has failed too, because that error says more.
func (r *dialRace) failure() error {
	var errs []error
	for _, a := range r.attempts {
		met := slices.ContainsFunc(r.attempts, func(b attempt) bool { return b.overTCP && b.peer == a.peer && b.err != nil })
		if a.err != nil && (a.overTCP || !met || !lacksRDMA(a.err)) {
			errs = append(errs, a.err)
		}
	}
	if err := errors.Join(errs...); errors.Is(err, syscall.ETIMEDOUT) && r.config.meetsWithoutRDMA() && len(errs) == 1 && !r.attempts[len(r.attempts)-1].started {
		return fmt.Errorf("%w; if that address has no RDMA at the peer, set MeetOverTCP", err)
	}
	return errors.Join(errs...)
}
