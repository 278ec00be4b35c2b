package cm

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/routing"
	"github.com/pureverbs/pureverbs/internal/tuning"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A request dictates the MTU of both sides, and the answer has no field for another. Nor can a
// program give the reason that the specification has for this. So a listener with a smaller
// MTU says so in the private data of a rejection, and the dialer asks again.

func mtuBytes(code uint32) int { return 128 << code }

func mtuRejection(mtu int) []byte { return fmt.Appendf(nil, "pvrb: use MTU %d", mtu) }

// smallerMTU returns the code of the MTU to try after a rejection of present, or 0 if it has another cause.
func smallerMTU(event *abi.UCMEventResp, present uint32) uint32 {
	data := bytes.TrimRight(privateData(event), "\x00")
	for code := min(present, abi.MTU4096); code > abi.MTU256; {
		code--
		if event.Status == kernel.RejectInvalidMTU || event.Status == kernel.RejectByProgram && bytes.Equal(data, mtuRejection(mtuBytes(code))) {
			return code
		}
	}
	return 0
}

// largestMTU returns the most bytes in a packet at the connection's local address, whose interface may have less than the port.
func (s *setup) largestMTU() int {
	var source uverbs.GID
	if s.ethernet {
		source.Addr = s.LocalAddr().Addr()
	}
	_, mtu, err := s.qp.PD().Device().Source(s.route.Port, source, netip.Addr{})
	if err != nil { // the address has gone, which the next step reports
		mtu = mtuBytes(s.route.Path.MTU)
	}
	return tuning.Smaller(mtu, s.params.QP.MTU)
}

// choosePriority gives a traffic class of Params the VLAN priority that the kernel's own option would.
func (s *setup) choosePriority(ctx context.Context) error {
	marks := &s.params.QP.Path
	if !s.ethernet || marks.TrafficClass == 0 || marks.ServiceLevel != 0 {
		return nil
	}
	system, local := s.seat.channel.system, s.LocalAddr().Addr()
	zone, _ := routing.ZoneIndex(system, local.Zone()) // only a link-local address has one
	path, err := routing.KernelPath(ctx, system, kernel.PathQuery{
		Source: routing.Plain(local), Peer: routing.Plain(s.remote.Addr()), Ifindex: zone, TrafficClass: marks.TrafficClass,
	})
	if err != nil {
		return fmt.Errorf("find the priority of traffic class %d: %w", marks.TrafficClass, err)
	}
	marks.ServiceLevel, s.classed = path.SL, true
	return nil
}

// level returns the service level that the connection is to have, given the one that the kernel suggests.
func (s *setup) level(suggested uint8) uint8 {
	if s.classed {
		return s.params.QP.Path.ServiceLevel
	}
	return cmp.Or(s.params.QP.Path.ServiceLevel, suggested)
}

// checkMTU rejects a request whose packets are too large for this side.
func (s *setup) checkMTU() error {
	asked, most := mtuBytes(s.route.Path.MTU), s.largestMTU()
	if asked <= most {
		return nil
	}
	if err := s.exchange(func(id kernel.CMID) error { return id.Reject(mtuRejection(most)) }); err != nil {
		return err
	}
	return fault.Explain(syscall.EMSGSIZE, "the peer asks for packets of %d bytes, and this side takes %d; "+
		"a pureverbs peer asks again at once, and any other needs the same MTU on both interfaces", asked, most)
}

// wantedPath returns the kernel's path with the settings of Params that a request carries.
func (s *setup) wantedPath() abi.PathRec {
	path, marks := s.route.Path, s.params.QP.Path
	path.TrafficClass, path.SL = cmp.Or(marks.TrafficClass, path.TrafficClass), s.level(path.SL)
	path.FlowLabel = cmp.Or(abi.ToBE32(marks.FlowLabel), path.FlowLabel)
	for most := s.largestMTU(); path.MTU > abi.MTU256 && mtuBytes(path.MTU) > most; {
		path.MTU--
	}
	return path
}

// reroute starts over with a new identifier, because the kernel lets no identifier change its path or send a second
// request.
func (s *setup) reroute(ctx context.Context, path abi.PathRec) error {
	if err := s.command(func(kernel.CMID) error { return s.seat.renew(s.Conn) }); err != nil {
		return err
	}
	// A port that the kernel picked may be shared with other connections, and then cannot be asked for.
	local := s.source()
	local.Port = s.chosenPort
	route, err := s.findRoute(ctx, local, s.route.Remote, func(id kernel.CMID) error { return id.SetPath(path) })
	if err != nil {
		return err
	}
	if route.Device != s.route.Device || route.Port != s.route.Port {
		return errAddressChanged
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.route.Path, s.local = path, netip.AddrPortFrom(s.local.Addr(), route.Local.Port)
	return nil
}
