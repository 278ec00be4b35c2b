package session

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"syscall"

	"github.com/pureverbs/pureverbs/cm"
	"github.com/pureverbs/pureverbs/internal/routing"
	"github.com/pureverbs/pureverbs/uverbs"
)

// open listens on the first address of addr that the connection manager can serve, or else meets over TCP.
func (l *Listener) open(addr string) error {
	target, err := routing.LookUp(background, addr)
	if err != nil {
		return fmt.Errorf("listen on %q: %w", addr, err)
	}
	addrs := target.ListenAddrs()
	if l.config.Meeting == MeetAlways || target.OwnName && l.config.meetsWithoutRDMA() {
		return firstThatWorks(addrs, func(a netip.Addr) error { return l.openBoth(netip.AddrPortFrom(a, target.Port)) })
	}
	var withoutRDMA []netip.Addr
	err = firstThatWorks(addrs, func(a netip.Addr) error {
		err := l.openManaged(netip.AddrPortFrom(a, target.Port))
		if lacksRDMA(err) && !errors.Is(err, syscall.EACCES) && !errors.Is(err, errHiddenDevice) && !a.IsUnspecified() {
			withoutRDMA = append(withoutRDMA, a)
		}
		return err
	})
	taken := errors.Is(err, syscall.EADDRINUSE) && !lacksRDMA(err)
	if err == nil || taken || len(withoutRDMA) == 0 || !l.config.meetsWithoutRDMA() {
		return err
	}
	return firstThatWorks(withoutRDMA, func(a netip.Addr) error { return l.openTCP(netip.AddrPortFrom(a, target.Port)) })
}

// errHiddenDevice is for the address of a device that the kernel has, but this listener cannot use. The listener does not
// fall back to TCP there. No dialer would try TCP, because the kernel still answers connection requests for that device.
var errHiddenDevice = errors.New("to serve that address through another device, set MeetOverTCP on both sides")

func firstThatWorks(addrs []netip.Addr, open func(netip.Addr) error) error {
	var errs []error
	for _, addr := range addrs {
		err := open(addr)
		if err == nil {
			return nil
		}
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

func (l *Listener) openManaged(addr netip.AddrPort) (err error) {
	listener, err := cm.Listen(addr.String(), cm.Config{Device: l.config.device(), Backlog: max(waitingDialers, l.config.Backlog)})
	if err != nil {
		return fmt.Errorf("RDMA: %w", l.explainRefusal(addr.Addr(), err))
	}
	// The kernel also listens on devices that have no provider.
	if l.config.device() == nil && !addr.Addr().IsUnspecified() {
		err := tryDeviceOf(addr.Addr())
		if errors.Is(err, fs.ErrNotExist) && l.config.meetsWithoutRDMA() {
			err = fmt.Errorf("%w; %w", err, errHiddenDevice)
		}
		if err != nil {
			return errors.Join(fmt.Errorf("RDMA: listen on %v: %w", addr, err), listener.Close())
		}
	}
	l.managed, l.addr = listener, listener.Addr()
	return nil
}

// tryDeviceOf returns why the device that has addr cannot be opened, or nil.
func tryDeviceOf(addr netip.Addr) error {
	device, err := uverbs.OpenFor(addr)
	if err != nil {
		return err
	}
	return device.Close()
}

// explainRefusal improves the error for an address that belongs to another device than the one to which the listener is
// confined.
func (l *Listener) explainRefusal(addr netip.Addr, refusal error) error {
	own := l.config.device()
	if own == nil || !errors.Is(refusal, uverbs.ErrInvalid) || !l.config.meetsWithoutRDMA() {
		return refusal
	}
	if other, found := routing.DeviceWith(l.config.system(), addr); !found || other.Name == own.Name() {
		return refusal
	}
	return explainOtherDevice(refusal, tryDeviceOf(addr))
}

// explainOtherDevice treats the address of a device that has no provider as an address without RDMA. Management cards
// often are such devices.
func explainOtherDevice(refusal, opening error) error {
	if errors.Is(opening, uverbs.ErrUnsupported) {
		return opening
	}
	return fmt.Errorf("%w; %w", refusal, errHiddenDevice)
}

func (l *Listener) openTCP(addr netip.AddrPort) error {
	if _, err := UsableDevices(l.config); err != nil {
		return fmt.Errorf("RDMA: listen on %v: %w", addr, err)
	}
	network := "tcp"
	if addr.Addr().Is4() {
		network = "tcp4" // or 0.0.0.0 would stand for IPv6 too
	}
	config := net.ListenConfig{KeepAlive: -1}
	listener, err := config.Listen(background, network, routing.TCPAddress(l.config.system(), addr.String()))
	if err != nil {
		return fmt.Errorf("meet over TCP: %w", err)
	}
	l.tcp, l.addr = listener, netip.AddrPortFrom(addr.Addr(), uint16(listener.Addr().(*net.TCPAddr).Port))
	return nil
}

// PortAttempts bounds the search for a port that is free for both TCP and RDMA.
const PortAttempts = 16

// openBoth meets over TCP, and serves the connection manager on the same port unless the address has no RDMA.
func (l *Listener) openBoth(addr netip.AddrPort) error {
	for attempt := 1; ; attempt++ {
		if err := l.openTCP(addr); err != nil {
			return err
		}
		err := l.openManaged(l.addr)
		if !errors.Is(err, syscall.EADDRINUSE) || lacksRDMA(err) {
			return nil
		}
		err = errors.Join(err, l.tcp.Close())
		l.tcp = nil
		if addr.Port() != 0 || attempt == PortAttempts {
			return err
		}
	}
}
