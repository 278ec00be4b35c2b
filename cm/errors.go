package cm

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"syscall"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/handshake"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/routing"
	"github.com/pureverbs/pureverbs/internal/tally"
	"github.com/pureverbs/pureverbs/uverbs"
)

// ErrDisconnected means that one of the two sides ended an established connection.
var ErrDisconnected = tally.NewError("disconnected", "disconnected")

// A RejectError says that a listener refused the connection. It matches [uverbs.ErrRejected]. If nothing listens on
// the port, Connect returns an error that matches syscall.ECONNREFUSED instead.
type RejectError struct {
	_ struct{}

	// Data is what the listener passed to Reject, padded with zeros to MaxRejectData bytes. If this package
	// rejected the request by itself, Data holds its reason, which Error shows.
	Data []byte
}

// Error returns a message that quotes Data without its padding.
func (e *RejectError) Error() string {
	if reason, ours := handshake.ParseRejection(e.Data); ours {
		return fmt.Sprintf("%v by the listener: %q", uverbs.ErrRejected, reason)
	}
	if data := bytes.TrimRight(e.Data, "\x00"); len(data) > 0 {
		return fmt.Sprintf("%v by the listener: %q", uverbs.ErrRejected, data)
	}
	return fmt.Sprintf("%v with no reason given: the listener has that port only on another address or IP version, or gave none", uverbs.ErrRejected)
}

// Unwrap returns uverbs.ErrRejected.
func (*RejectError) Unwrap() error { return uverbs.ErrRejected }

var (
	errPeerDisconnected = fmt.Errorf("%w by the peer", ErrDisconnected)
	errWeDisconnected   = fmt.Errorf("%w by this side", ErrDisconnected)
	errWeRejected       = fault.Explain(uverbs.ErrClosed, "this side rejected the request")
	errDeviceRemoved    = fmt.Errorf("%w: it was removed; close what is open on it", uverbs.ErrDeviceLost)
	errAddressChanged   = fault.Explain(syscall.ENETRESET, "the local address moved to another link, as when a bond fails over; start again")
	errNoListener       = fault.Explain(syscall.ECONNREFUSED, "connection refused: nothing listens on that RDMA port; start the server, or check the port number")
	errPeerMoved        = fault.Explain(syscall.ENETRESET, "the peer's link-layer address changed or was lost; connect again")
	errStale            = fault.Explain(syscall.ECONNABORTED, "the peer still had a connection to a queue pair of this number, and is dropping it now; try again")
	errPeerGaveUp       = fault.Explain(syscall.ECONNABORTED, "the peer gave up before the connection was established")
	errNoAnswer         = fault.Explain(syscall.ETIMEDOUT, "the peer did not answer; "+silenceHint)
)

const silenceHint = "check that it has an RDMA device on that address, that its program accepts, and that UDP port 4791 is open both ways; " +
	"if it has Soft-RoCE and its link has been down, run `pureverbs doctor` there"

func privateData(event *abi.UCMEventResp) []byte {
	param := event.Conn()
	return bytes.Clone(param.PrivateData[:param.PrivateDataLen])
}

// rejection explains why the peer turned down our request. answered says that the listener had accepted first; one
// that takes its answer back cannot give a reason.
func rejection(event *abi.UCMEventResp, answered bool) error {
	switch event.Status {
	case kernel.RejectByProgram:
		data := privateData(event)
		if answered && len(bytes.TrimRight(data, "\x00")) == 0 {
			data = make([]byte, MaxRejectData)
			copy(data, handshake.AppendRejection(nil, "the listener accepted, but closed or stopped waiting before the confirmation came", len(data)))
		}
		return &RejectError{Data: data}
	case kernel.RejectNoListener:
		return errNoListener
	case kernel.RejectStale:
		return errStale
	}
	return fault.Explain(syscall.ECONNABORTED, "the peer's connection manager turned the request down with InfiniBand reason %d; "+
		"try again, and check that both sides use the same RoCE version and MTU", event.Status)
}

// failure returns the error that an event reports to any user, or nil.
func failure(event *abi.UCMEventResp) error {
	errno := syscall.Errno(-int32(event.Status))
	switch event.Event {
	case abi.CMEventAddrError:
		return explainUnresolved(errno)
	case abi.CMEventRouteError: // which only InfiniBand has
		return fmt.Errorf("%w: the subnet manager gave no path to that address; check that it is running, and that both ports are in the partition", errno)
	case abi.CMEventConnectError:
		return fmt.Errorf("the kernel could not complete the connection: %w", errno)
	case abi.CMEventDeviceRemoval:
		return errDeviceRemoved
	case abi.CMEventAddrChange:
		return errAddressChanged
	}
	return nil
}

// withOrigin adds the local address and interface to an error which says that peer did not answer. source may be
// unset.
func withOrigin(err error, system kernel.System, source, peer kernel.SockAddr) error {
	silences := []error{context.DeadlineExceeded, syscall.ETIMEDOUT, syscall.EHOSTUNREACH, syscall.ENODATA}
	if !slices.ContainsFunc(silences, func(silence error) bool { return errors.Is(err, silence) }) {
		return err
	}
	if !source.Addr.IsValid() || source.Addr.IsUnspecified() {
		source = peer // the route to either has the source and its interface
	}
	if !routing.NeedsZone(source.Addr) {
		source.Scope = 0
	}
	route, routeErr := system.Route(source.Addr, source.Scope)
	if routeErr != nil {
		return err
	}
	netdev, netdevErr := system.Interface(route.Ifindex)
	if netdevErr != nil {
		return err
	}
	return fmt.Errorf("from %v on %s: %w", route.Source, netdev.Name, err)
}

func explainUnresolved(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, syscall.ENODEV):
		return fmt.Errorf("%w (%w): the route to that address leaves through an interface that has none; "+
			"use the peer's address on an RDMA network", uverbs.ErrNoDevice, err)
	case errors.Is(err, syscall.ETIMEDOUT), errors.Is(err, syscall.EHOSTUNREACH), errors.Is(err, syscall.ENODATA):
		return fmt.Errorf("%w: nobody answers for that address on the link; check that the peer is up and can be pinged", err)
	case errors.Is(err, syscall.EAGAIN):
		return fmt.Errorf("%w: the InfiniBand port knows no subnet manager; check that one is running", err)
	}
	return fmt.Errorf("%w: check that an RDMA interface has a route to that address; `pureverbs doctor` tells", err)
}
