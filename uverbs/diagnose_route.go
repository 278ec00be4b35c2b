package uverbs

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/routing"
)

// A wayKind says how a dial gets to the peer.
type wayKind uint8

const (
	wayNoPeer  wayKind = iota // no peer was given, or the peer is this host
	wayRDMA                   // the connection manager reaches it through one port
	wayTCP                    // the hosts meet over TCP, and may then use any port
	wayBlocked                // no route leads there; every device is still examined, since one may show why
)

// A peerWay is how a dial gets to one address of the peer.
type peerWay struct {
	kind wayKind
	peer netip.Addr
	from routing.Address // for wayRDMA
	// givenUp is set if only a default route leads to the peer, and no RDMA device answers there. A dial then gives
	// up on the connection manager, and tries TCP.
	givenUp bool
}

// findWays returns the ways to the peer's addresses on RDMA networks, or else one of another kind.
func (d diagnosis) findWays(ctx context.Context, peers []netip.Addr) (ways []peerWay) {
	peers = slices.DeleteFunc(slices.Clone(peers), func(peer netip.Addr) bool { return !peer.IsValid() })
	if len(peers) == 0 {
		return []peerWay{{kind: wayNoPeer}}
	}
	for _, peer := range peers {
		peer = peer.Unmap()
		if peer.IsLoopback() || peer.IsUnspecified() {
			d.pass(checkRoute, fmt.Sprintf("%v stands for this host", peer))
			return []peerWay{{kind: wayNoPeer}}
		}
		if from, err := d.host.Toward(peer); err == nil {
			d.pass(checkRoute, fmt.Sprintf("%v is reached from %v on %s, which belongs to %s", peer, from.Addr, d.netdevName(from.Ifindex), from.Port.Device.Name))
			ways = append(ways, peerWay{kind: wayRDMA, peer: peer, from: from})
		}
	}
	if len(ways) > 0 {
		return ways
	}
	for _, peer := range peers {
		if d.examineTCPRoute(ctx, peer.Unmap()) {
			return []peerWay{{kind: wayTCP, peer: peer}}
		}
	}
	return []peerWay{{kind: wayBlocked}}
}

func (d diagnosis) netdevName(ifindex int) string {
	nic, _ := d.system.Interface(ifindex) // the name is only for the text
	return nic.Name
}

// examineTCPRoute reports whether programs can meet at an address that no usable device leads to.
func (d diagnosis) examineTCPRoute(ctx context.Context, peer netip.Addr) bool {
	if port, found := d.inactivePortToward(peer); found {
		d.fail(checkRoute, fmt.Sprintf("%v is on the network of %s, whose port is not active", peer, port.Device.Name), "fix that port's link")
		return false
	}
	route, err := d.system.Route(peer, 0)
	if err != nil {
		d.fail(checkRoute, err.Error(), "check the address, bring up an interface on the peer's network, or add a route with `ip route add`")
		return false
	}
	netdev := d.netdevName(route.Ifindex)
	detail := fmt.Sprintf("%v is reached from %v on %s, which has no usable RDMA device", peer, route.Source, netdev)
	if len(d.usable) == 0 {
		d.fail(checkRoute, detail, "fix a device's failure; programs then meet over TCP on this route, and use that device")
		return false
	}
	d.warn(checkRoute, fmt.Sprintf("%s. Programs meet there over TCP, and then use %s; whether those reach the peer is not checked", detail, summarize(d.usable)),
		"run `pureverbs doctor` with the peer's address on the RDMA network, or if it has none, `pureverbs pingpong` on both hosts")
	return d.examineTCPPeer(ctx, peer, netdev)
}

// inactivePortToward finds the port on peer's subnet that programs pass over because it is down.
// A default route may then seem to lead to peer.
func (d diagnosis) inactivePortToward(peer netip.Addr) (routing.Port, bool) {
	host, hostErr := routing.Survey(d.system, d.devices)
	addrs, addrErr := d.system.Addresses()
	if hostErr != nil || addrErr != nil || routing.NeedsZone(peer) {
		return routing.Port{}, false
	}
	var inactive []routing.Port
	for _, a := range addrs {
		if !a.Prefix.Contains(peer) {
			continue
		}
		ports := host.PortsOf(a.Ifindex)
		if len(ports) == 0 || ports[0].Active { // another interface serves that subnet
			return routing.Port{}, false
		}
		inactive = ports
	}
	if inactive == nil {
		return routing.Port{}, false
	}
	return inactive[0], true
}

func (d diagnosis) examineTCPPeer(ctx context.Context, peer netip.Addr, netdev string) bool {
	knocker, hasTCP := d.system.(kernel.Knocker)
	if !hasTCP {
		return true
	}
	ctx, cancel := context.WithTimeout(ctx, answerLimit)
	defer cancel()
	switch err := knocker.Knock(ctx, peer); {
	case err == nil:
		d.pass(checkPeer, fmt.Sprintf("%v answers over TCP", peer))
	case errors.Is(err, kernel.ErrAbsent):
		d.fail(checkNeighbor, fmt.Sprintf("%v on %s: %v", peer, netdev, err), "check the address, and that the peer is up")
		return false
	default:
		d.warn(checkPeer, fmt.Sprintf("%v is down, or behind a firewall: %v", peer, err), "check that it is up, and that your program's TCP port is open")
	}
	return true
}
