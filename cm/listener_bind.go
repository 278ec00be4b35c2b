package cm

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/uverbs"
)

// errIWARP is the cause of a failure to listen on a port that could be bound.
var errIWARP = fault.Explain(errors.Join(syscall.EADDRINUSE, uverbs.ErrUnsupported),
	"address already in use: an iWARP device needs that TCP port for RDMA; pureverbs has no provider for iWARP, so use another address")

// start listens on local. The lock is held.
func (l *Listener) start(system kernel.System, local kernel.SockAddr) error {
	bound, err := l.addSeat(system, local)
	if errors.Is(err, errIWARP) && local.Addr.IsUnspecified() {
		err = l.listenAroundIWARP(system, bound)
	}
	l.addr = addrPort(system, bound)
	return err
}

// listenAroundIWARP listens on each address that the devices other than iWARP ones have now. It stands in for a
// wildcard address, which would take the TCP port on every iWARP device.
func (l *Listener) listenAroundIWARP(system kernel.System, wildcard kernel.SockAddr) error {
	host, err := survey(system, l.device)
	if err != nil {
		return err
	}
	for _, own := range host.Addresses() {
		if wildcard.Addr.Is4() && !own.Addr.Is4() {
			continue
		}
		// An address that is still being checked for duplicates is no GID yet.
		if _, err := l.addSeat(system, sourceAddr(own.Source, wildcard.Port)); errors.Is(err, syscall.EADDRINUSE) && !errors.Is(err, errIWARP) {
			return err
		}
	}
	if len(l.seats) == 0 {
		return errIWARP
	}
	return nil
}

// addSeat listens with one more identifier, and returns the address that it was bound to.
func (l *Listener) addSeat(system kernel.System, local kernel.SockAddr) (kernel.SockAddr, error) {
	s := new(seat)
	if err := s.take(system, l); err != nil {
		return local, err
	}
	bound, err := l.bindAndListen(system, s.id, local)
	if err != nil {
		return bound, errors.Join(err, s.vacate())
	}
	l.seats = append(l.seats, s)
	return bound, nil
}

func (l *Listener) bindAndListen(system kernel.System, id kernel.CMID, local kernel.SockAddr) (kernel.SockAddr, error) {
	if local.Addr == netip.IPv6Unspecified() {
		if err := id.AllowIPv4(); err != nil {
			return local, err
		}
	}
	if err := bind(system, id, local); err != nil {
		return local, err
	}
	route, err := id.Route()
	if err != nil {
		return local, err
	}
	if l.device != nil && !local.Addr.IsUnspecified() && !route.Device.Matches(*l.device) {
		return local, wrongDevice(local.Addr, l.device)
	}
	err = id.Listen()
	if errors.Is(err, syscall.EADDRINUSE) {
		err = errIWARP
	}
	return route.Local, err
}

// watch ends the listener when its device is lost, of which the kernel does not tell a wildcard.
func (l *Listener) watch(device *uverbs.Device) error {
	var ctx context.Context
	ctx, l.stopWatch = context.WithCancel(context.Background())
	events := device.Events(ctx)
	go func() {
		for event := range events {
			if event.Type == uverbs.EventDeviceLost {
				l.abort(errDeviceRemoved)
			}
		}
	}()
	_, err := device.Port(0) // fails if the event has come and gone
	return err
}

// elsewhere is the reason to reject a request that has come through another device than the listener's.
func (l *Listener) elsewhere(ch *channel, route kernel.CMRoute) string {
	through := "another"
	if device, err := ch.device(route.Device); err == nil {
		through = device.Name
	}
	return fmt.Sprintf("the listener is limited to the device %s, and the request came through %s; dial an address of %[1]s", l.device.Name, through)
}
