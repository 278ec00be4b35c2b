package routing

import (
	"context"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
)

// A Target is a "host:port" whose host has been looked up.
type Target struct {
	Addrs []netip.Addr // at least one; the empty host is the wildcard
	Port  uint16
	// OwnName is set for the name of this host if it has only loopback addresses here, as
	// Debian and Ubuntu arrange. Other hosts know the name by an address that cannot be told.
	OwnName bool
}

// SplitAddress parses "host:port".
func SplitAddress(addr string) (host string, port uint16, err error) {
	host, portText, err := net.SplitHostPort(strings.TrimSpace(addr))
	if err != nil {
		return "", 0, fault.Invalid("that is not host:port; write it as 10.0.0.1:7471, [fd00::1]:7471 or node1:7471")
	}
	number, err := strconv.ParseUint(portText, 10, 16)
	if err != nil {
		return "", 0, fault.Invalid("the port %q is not a number from 0 to 65535", portText)
	}
	return host, uint16(number), nil
}

// LookUp parses addr, and looks its host up if that is a name.
func LookUp(ctx context.Context, addr string) (Target, error) {
	host, port, err := SplitAddress(addr)
	if err != nil {
		return Target{}, err
	}
	t := Target{Port: port, Addrs: []netip.Addr{netip.IPv6Unspecified()}}
	if host == "" {
		return t, nil
	}
	if literal, err := netip.ParseAddr(host); err == nil {
		t.Addrs[0] = literal.Unmap()
		return t, nil
	}
	if t.Addrs, err = net.DefaultResolver.LookupNetIP(ctx, "ip", host); err != nil {
		return Target{}, err
	}
	for i := range t.Addrs {
		t.Addrs[i] = t.Addrs[i].Unmap()
	}
	if outward := slices.DeleteFunc(slices.Clone(t.Addrs), netip.Addr.IsLoopback); len(outward) > 0 {
		t.Addrs = outward
	} else {
		t.OwnName = isHostName(host)
	}
	return t, nil
}

func isHostName(name string) bool {
	firstLabel := func(name string) string {
		label, _, _ := strings.Cut(strings.ToLower(name), ".")
		return label
	}
	own, err := os.Hostname()
	return err == nil && firstLabel(name) == firstLabel(own) && firstLabel(name) != "localhost"
}

// ListenAddrs returns the addresses on which a listener may serve t.
func (t Target) ListenAddrs() []netip.Addr {
	if t.OwnName {
		return []netip.Addr{netip.IPv6Unspecified()}
	}
	return t.Addrs
}

// TCPAddress returns where TCP finds "host:port". It keeps the made-up addresses of in-process devices off the real network.
func TCPAddress(system kernel.System, addr string) string {
	addr = strings.TrimSpace(addr)
	if _, port, err := net.SplitHostPort(addr); err == nil && system != kernel.Host() {
		return net.JoinHostPort("127.0.0.1", port)
	}
	return addr
}
