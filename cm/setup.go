package cm

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"slices"
	"syscall"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/handshake"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/routing"
	"github.com/pureverbs/pureverbs/internal/tuning"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A setup is a Connect or an Accept in progress.
type setup struct {
	*Conn
	qp       *uverbs.QP
	params   *Params
	initial  uverbs.QPAttr
	reads    int
	ethernet bool
	classed  bool // whether the service level of params follows from its traffic class, and so counts even if it is 0
	moved    bool // whether qp has left StateInit, with the Conn not yet answering for it
}

// begin checks the arguments, and then claims the Conn.
func (c *Conn) begin(ctx context.Context, from, to phase, qp *uverbs.QP, params *Params) (*setup, error) {
	if err := c.command(func(kernel.CMID) error { return c.expect(from) }); err != nil {
		return nil, err
	}
	initial, err := c.checkQP(qp)
	if err != nil {
		return nil, err
	}
	limits, err := qp.PD().Device().Attr()
	if err != nil {
		return nil, err
	}
	maxData := MaxConnectData
	if to == accepting {
		maxData = MaxAcceptData
	}
	if err := params.check(maxData, limits); err != nil {
		return nil, err
	}
	port, err := qp.PD().Device().Port(c.route.Port)
	if err != nil {
		return nil, err
	}
	if level := params.QP.Path.ServiceLevel; level > maxPriority && port.Ethernet {
		return nil, fault.Exceeded("ServiceLevel", int(level), maxPriority, "ServiceLevel is %d, but the highest on RoCE is %d", level, maxPriority)
	}
	if key, has := params.QP.Path.PKey, c.route.Path.PKey.Host(); key != 0 && !routing.SamePartition(key, has) {
		return nil, fault.Invalid("PKey is %#04x, but the address %v is in the partition %#04x; use an address of an IPoIB interface in that partition", key, c.LocalAddr().Addr(), has)
	}
	if err := ctx.Err(); err != nil {
		return nil, c.fail(err)
	}
	reads := cmp.Or(params.QP.MaxReads, min(defaultMaxReads, limits.MaxReadsIssued, limits.MaxReadsServed))
	return &setup{Conn: c, qp: qp, params: params, initial: initial, reads: reads, ethernet: port.Ethernet}, c.command(func(kernel.CMID) error {
		err := c.expect(from)
		if err == nil {
			c.phase, c.ended = to, handshake.HooksOf(ctx).Ended
		}
		return err
	})
}

func (c *Conn) checkQP(qp *uverbs.QP) (attr uverbs.QPAttr, err error) {
	if qp == nil {
		return attr, fault.Invalid("the queue pair is nil; make one on %s", c.DeviceName())
	}
	if transport := qp.Config().Transport; transport != uverbs.RC {
		return attr, fault.Invalid("the queue pair is %v, but the connection manager connects only RC", transport)
	}
	// In-process devices of different fabrics have equal keys.
	if system, device := verbs.Kernel(qp.PD().Device()); system != c.seat.channel.system || !c.route.Device.Matches(device) {
		return attr, fault.Invalid("the queue pair is on %s, but the connection goes through %s; make it there, or set Config.Device", device.Name, c.DeviceName())
	}
	if attr, err = qp.Query(); err == nil && attr.State != uverbs.StateInit {
		err = fault.Explain(uverbs.ErrState, "the queue pair is in state %q, but must be in %q; use a new one, or call Reset and Init", attr.State, uverbs.StateInit)
	}
	return attr, err
}

func (s *setup) conclude(err error) error {
	if err == nil {
		return nil
	}
	if s.moved {
		_ = s.qp.Fail() // err matters more
	}
	return s.fail(err)
}

func (s *setup) connect(ctx context.Context) error {
	if err := s.place(); err != nil {
		return err
	}
	if err := s.choosePriority(ctx); err != nil {
		return err
	}
	for path := s.wantedPath(); path.MTU != 0; {
		var err error
		if path.MTU, err = s.request(ctx, path); err != nil {
			return err
		}
	}
	if _, err := s.bringUp(); err != nil {
		return err
	}
	return s.handOver(func(id kernel.CMID) error {
		err := id.Confirm()
		if err == nil {
			s.phase = established
		}
		return err
	})
}

// request asks for a connection over path. It returns 0 if the listener grants it, or else the code of a smaller
// MTU to try.
func (s *setup) request(ctx context.Context, path abi.PathRec) (mtu uint32, err error) {
	if path != s.route.Path {
		err = s.reroute(ctx, path)
	}
	if err == nil {
		err = s.command(func(id kernel.CMID) error { return id.Connect(s.params.message(s.qp, s.reads, s.reads)) })
	}
	if err == nil {
		err = s.await(ctx, silenceHint)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.peer.mtu, err
}

func (s *setup) accept(ctx context.Context) error {
	if err := s.place(); err != nil {
		return err
	}
	if err := s.choosePriority(ctx); err != nil {
		return err
	}
	if err := s.checkMTU(); err != nil {
		return err
	}
	agreed, err := s.bringUp()
	if err != nil {
		return err
	}
	answer := s.params.message(s.qp, agreed.readsIssued, agreed.readsServed)
	err = s.handOver(func(id kernel.CMID) error {
		err := id.Accept(s.seat.uid, answer)
		s.answered = err == nil
		return err
	})
	if err != nil {
		return err
	}
	if answered := handshake.HooksOf(ctx).Answered; answered != nil {
		answered()
	}
	return s.await(ctx, "the peer did not confirm; check that its program is running")
}

// exchange runs commands that the kernel refuses once the peer has withdrawn, and reports such a refusal as the
// peer's. The event that says so comes only later, and never for a request that is not yet accepted.
func (s *setup) exchange(run func(kernel.CMID) error) error {
	return s.command(func(id kernel.CMID) error {
		if err := run(id); !errors.Is(err, syscall.EINVAL) {
			return err
		}
		return errPeerGaveUp
	})
}

// handOver sends this side's last message. From then on the Conn answers for the queue pair, and fails it when the
// connection ends.
func (s *setup) handOver(send func(kernel.CMID) error) error {
	return s.exchange(func(id kernel.CMID) error {
		err := send(id)
		if err == nil {
			s.Conn.qp, s.moved = s.qp, false
		}
		return err
	})
}

// place moves the queue pair to the connection's port and partition.
func (s *setup) place() error {
	var attr abi.QPAttr
	err := s.exchange(func(id kernel.CMID) (err error) {
		attr, err = id.QPAttr(abi.QPStateInit)
		return err
	})
	if err != nil || s.initial.Port == s.route.Port && s.initial.PKeyIndex == int(attr.PKeyIndex) {
		return err
	}
	placed := uverbs.InitAttr{Port: s.route.Port, PKeyIndex: int(attr.PKeyIndex), Deny: s.initial.Deny}
	if placed.PKeyIndex == 0 && !s.ethernet { // which would stand for the default partition
		placed.PKey = s.route.Path.PKey.Host()
	}
	return s.qp.Init(placed)
}

// bringUp connects the queue pair. It takes the path and the sequence numbers from the kernel. It takes the timers
// from Params, and where those are not set, uses none shorter than the kernel's. It returns the peer's offer, cut
// down to this side's limits.
func (s *setup) bringUp() (agreed offer, err error) {
	var receive, send abi.QPAttr
	err = s.exchange(func(id kernel.CMID) (err error) {
		agreed = offer{readsIssued: min(s.reads, s.peer.readsIssued), readsServed: min(s.reads, s.peer.readsServed)}
		if receive, err = id.QPAttr(abi.QPStateRTR); err == nil {
			send, err = id.QPAttr(abi.QPStateRTS)
		}
		return err
	})
	if err != nil {
		return agreed, err
	}
	attr, err := s.receiveAttr(&receive)
	if err != nil {
		return agreed, err
	}
	s.moved = true
	if err := s.qp.ReadyToReceive(attr); err != nil {
		return agreed, err
	}
	p := &s.params.QP
	return agreed, s.qp.ReadyToSend(uverbs.SendAttr{
		PSN: &send.SQPSN, AckTimeout: cmp.Or(p.AckTimeout, verbs.AckTimeout(s.qp.PD().Device(), send.Timeout)),
		Retries: p.Retries, RNRRetries: p.RNRRetries, MaxReads: max(agreed.readsIssued, 1),
	})
}

func (s *setup) receiveAttr(suggested *abi.QPAttr) (uverbs.ReceiveAttr, error) {
	const sequenceMask = 1<<24 - 1 // the kernel's own number has 32 bits
	ah := &suggested.AHAttr
	attr := uverbs.ReceiveAttr{
		Remote: uverbs.Endpoint{LID: ah.DLID, QPN: suggested.DestQPNum, PSN: suggested.RQPSN & sequenceMask},
		Path: tuning.PathOr(s.params.QP.Path, uverbs.Path{
			ServiceLevel: s.level(ah.SL), SourcePathBits: ah.SrcPathBits, MaxGbps: kernel.RateGbps(ah.StaticRate),
			Global: ah.IsGlobal != 0, TrafficClass: ah.GRH.TrafficClass, FlowLabel: ah.GRH.FlowLabel, HopLimit: ah.GRH.HopLimit,
		}),
		MTU:      mtuBytes(suggested.PathMTU),
		MaxReads: s.reads,
		RNRDelay: s.params.QP.RNRDelay,
	}
	if ah.IsGlobal == 0 {
		attr.Remote.GID = netip.AddrFrom16(s.route.Path.DGID) // for a port, or a Params, that wants a routing header anyway
		return attr, nil
	}
	attr.Remote.GID = netip.AddrFrom16(ah.GRH.DGID).Unmap()
	gids, err := s.qp.PD().Device().GIDs(s.route.Port)
	if err != nil {
		return attr, err
	}
	index := slices.IndexFunc(gids, func(gid uverbs.GID) bool { return gid.Index == int(ah.GRH.SGIDIndex) })
	if index < 0 {
		return attr, fault.Explain(syscall.EADDRNOTAVAIL, "the local address %v was removed from its interface meanwhile", s.local.Addr())
	}
	attr.Source = gids[index]
	return attr, nil
}
