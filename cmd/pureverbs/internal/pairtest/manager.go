package pairtest

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"net/netip"
	"slices"

	"github.com/pureverbs/pureverbs/cm"
	"github.com/pureverbs/pureverbs/internal/bridge"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/routing"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

var verbs = bridge.Get[uverbs.Device, uverbs.PD, uverbs.CQ, uverbs.QP]()

// managedAddresses returns the IP addresses of this end of the rail. On RoCE that is
// the rail's GID. On InfiniBand they are those of the port's IPoIB interfaces, if it has any.
func (r *rail) managedAddresses() (addrs []netip.Addr, err error) {
	system, device := verbs.Kernel(r.port.device)
	host, err := routing.Survey(system, []kernel.Device{device})
	if err != nil {
		return nil, err
	}
	for _, a := range host.Addresses() {
		onRail := a.Addr == r.way.Source.Addr || r.port.LinkLayer == infiniBand && !routing.NeedsZone(a.Addr)
		if onRail && a.Port.Number == r.port.number {
			addrs = append(addrs, a.Addr)
		}
	}
	return addrs, nil
}

// managedEnds are the addresses between which the connection manager is to connect. They are zero if no route joins any two.
type managedEnds struct {
	Leader   netip.Addr `json:"leader"`
	Follower netip.Addr `json:"follower"`
}

// chooseManagedEnds is for the leader.
func (r *rail) chooseManagedEnds() (best managedEnds, err error) {
	if r.port.LinkLayer != infiniBand {
		return managedEnds{r.own.IPs[0], r.theirs.IPs[0]}, nil
	}
	system, device := verbs.Kernel(r.port.device)
	host, err := routing.Survey(system, []kernel.Device{device})
	if err != nil {
		return best, err
	}
	bestReach := kernel.DefaultRoute
	for _, own := range host.Addresses() {
		for _, peer := range r.theirs.IPs {
			if !slices.Contains(r.own.IPs, own.Addr) || own.Addr.Is4() != peer.Is4() {
				continue
			}
			if reach := own.Reach(system, peer); reach > bestReach {
				best, bestReach = managedEnds{own.Addr, peer}, reach
			}
		}
	}
	return best, nil
}

// throughManager connects by IP address, as programs on librdmacm do, and moves data over the connection.
func (r *rail) throughManager(s *stage) (err error) {
	var ends managedEnds
	if r.leads {
		if ends, err = r.chooseManagedEnds(); err != nil {
			return err
		}
	}
	if ends, err = decide(s, ends); err != nil {
		return err
	}
	if !ends.Leader.IsValid() {
		return failf(causeSkipped, "no route joins the IPoIB addresses of the two ports")
	}
	l, err := r.newLane(s, laneConfig{transport: uverbs.RC, depth: shallowDepth, area: fullArea})
	if err != nil {
		return err
	}
	if _, err := l.introduce(); err != nil {
		return err
	}
	connect := l.accept
	if r.leads {
		connect = l.dial
	}
	err = connect(ends)
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, fs.ErrPermission): // as in a container that was not given its device node
		return causedError{causeSkipped, err}
	case err != nil:
		return failf(CauseManager, "connect from %v to %v: %w", ends.Leader, ends.Follower, cmp.Or(context.Cause(s.ctx), err))
	}
	size := 2*r.settings.MTU + 1
	return l.exchangeAll(l.pack([]request{{op: work.OpRead, size: size}, {op: work.OpWrite, size: size}, {op: work.OpSend, size: size}}))
}

// withZone makes a link-local address one of the rail's interface.
func (l *lane) withZone(addr netip.Addr, port uint16) netip.AddrPort {
	if routing.NeedsZone(addr) {
		addr = addr.WithZone(l.rail.way.Source.Netdev)
	}
	return netip.AddrPortFrom(addr, port)
}

func (l *lane) accept(ends managedEnds) error {
	listener, err := cm.Listen(l.withZone(ends.Follower, 0).String(), cm.Config{Device: l.rail.port.device})
	if err != nil {
		return err
	}
	l.stage.closeLater(listener)
	if _, err := swap(l.stage, listener.Addr().Port()); err != nil {
		return err
	}
	conn, err := listener.Next(l.stage.ctx)
	if err != nil {
		return err
	}
	l.stage.closeLater(conn)
	return conn.Accept(l.stage.ctx, l.qp, cm.Params{QP: l.rail.userSettings()})
}

func (l *lane) dial(ends managedEnds) error {
	port, err := swap(l.stage, uint16(0))
	if err != nil {
		return err
	}
	conn, err := cm.Resolve(l.stage.ctx, l.withZone(ends.Follower, port).String(), cm.Config{Device: l.rail.port.device, LocalAddr: l.withZone(ends.Leader, 0)})
	if err != nil {
		return err
	}
	l.stage.closeLater(conn)
	return conn.Connect(l.stage.ctx, l.qp, cm.Params{QP: l.rail.userSettings()})
}
