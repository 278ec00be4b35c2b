package socket

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/uverbs"
)

// openAuto listens for both transports on one port, or for TCP alone.
func (l *Listener) openAuto(ctx context.Context, c *ListenConfig, addr string) (err error) {
	l.config.Meeting = session.MeetNever
	host, port, _ := net.SplitHostPort(strings.TrimSpace(addr)) // listenTCP reports a malformed address
	for attempt := 1; ; attempt++ {
		if l.tcp, err = listenTCP(ctx, net.ListenConfig{KeepAlive: c.KeepAlive}, c.Device, l.network, addr); err != nil {
			return err
		}
		l.rdmaAddrs = rdmaAddrs(host, l.tcp.Addr().(*net.TCPAddr).AddrPort(), c.Device)
		l.rdma, err = l.listenRDMA()
		if !errors.Is(err, syscall.EADDRINUSE) || errors.Is(err, uverbs.ErrUnsupported) { // an iWARP device shares TCP's ports, so it collides with our own TCP listener
			l.fallBack(addr, err)
			return nil
		}
		// Carrying on with TCP alone would send "auto" dialers to whoever has the RDMA port.
		err = errors.Join(err, l.tcp.Close())
		if strings.Trim(port, "0") != "" || attempt == session.PortAttempts {
			return err
		}
	}
}

// rdmaAddrs returns the addresses on which to try listening for RDMA, best first. host is what the caller asked for, and
// bound is the address that the TCP listener got.
func rdmaAddrs(host string, bound netip.AddrPort, device *uverbs.Device) []string {
	named := net.JoinHostPort(host, strconv.Itoa(int(bound.Port())))
	if _, err := netip.ParseAddr(host); err == nil || host == "" || inProcess(device) {
		return []string{named}
	}
	addrs := []string{netip.AddrPortFrom(bound.Addr().Unmap(), bound.Port()).String()}
	if bound.Addr().IsLoopback() { // other hosts must not reach a listener on loopback
		return addrs
	}
	return append(addrs, named) // another of the name's addresses may have RDMA
}

func (l *Listener) listenRDMA() (listener *session.Listener, err error) {
	for _, addr := range l.rdmaAddrs {
		if listener, err = session.Listen(addr, l.config); !errors.Is(err, uverbs.ErrNoDevice) && !errors.Is(err, uverbs.ErrUnsupported) {
			break
		}
	}
	return listener, err
}

// serveAuto accepts over RDMA for as long as that works, and listens again when the address has a device once more.
func (l *Listener) serveAuto() {
	const firstPause, longestPause = 100 * time.Millisecond, 5 * time.Second
	rdma := l.rdma
	for pause := firstPause; ; pause = min(2*pause, longestPause) {
		if rdma != nil {
			err := l.acceptUntilError(rdma)
			l.rdmaCloseErr, pause = rdma.Close(), firstPause
			if l.ctx.Err() != nil {
				return
			}
			l.fallBack(l.addr.String(), err)
		}
		if l.config.Device != nil || l.addr.IP.IsLoopback() { // a device that was lost stays lost
			return
		}
		select {
		case <-time.After(pause):
		case <-l.ctx.Done():
			return
		}
		var err error
		if rdma, err = l.listenRDMA(); err == nil {
			l.fallBack(l.addr.String(), nil)
		}
	}
}

func (l *Listener) fallBack(addr string, why error) {
	l.mu.Lock()
	l.fallback = explainFallback(why)
	l.mu.Unlock()
	if why == nil {
		return
	}
	warn(l.config.Logger, "listening on TCP alone", addr, why)
	wanted, _ := netip.ParseAddrPort(l.rdmaAddrs[0]) // a name or a wildcard gives the zero address
	if wanted.Addr().IsLoopback() {
		why = errLoopback
	}
	l.meter.fallbacks.Add(why)
}

// Fallback returns the reason why a listener of the network "auto" serves only TCP at present. For any other listener it
// returns nil. Unless ListenConfig.Device is set, the listener serves RDMA again within seconds after its address gets a
// device.
func (l *Listener) Fallback() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.fallback
}
