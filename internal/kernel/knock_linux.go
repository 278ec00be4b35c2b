package kernel

import (
	"context"
	"errors"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

func (h host) Knock(ctx context.Context, peer netip.Addr) error {
	const discardPort = 9
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", netip.AddrPortFrom(peer, discardPort).String())
	switch {
	case err == nil:
		return conn.Close()
	case errors.Is(err, unix.ECONNREFUSED):
		return nil
	case h.neighborFailed(peer):
		return ErrAbsent
	}
	return err
}

func (h host) neighborFailed(peer netip.Addr) bool {
	route, err := h.Route(peer, 0)
	if err != nil {
		return false
	}
	neighbors, _ := netlink.NeighList(route.Ifindex, netlink.FAMILY_ALL) // without netlink, nothing is known
	for _, neighbor := range neighbors {
		if neighbor.IP.Equal(peer.AsSlice()) {
			return neighbor.State&(netlink.NUD_FAILED|netlink.NUD_INCOMPLETE) != 0
		}
	}
	return false
}
