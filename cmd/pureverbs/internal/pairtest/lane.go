package pairtest

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/rendezvous"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

const (
	// inlineLimit lets requests lie on both sides of the 256 bytes that BlueFlame takes.
	inlineLimit = 256
	// spin keeps a waiter polling while a batch arrives, so that it sees each completion as early as a program can.
	spin  = 500 * time.Microsecond
	dcKey = 0x636865636b
)

type laneConfig struct {
	transport uverbs.Transport
	depth     int // of each queue
	area      int // bytes that one batch may span
	shared    bool
	windows   bool
	relaxed   bool
}

// A lane is a queue pair with its CQ and memory, and what it knows of its counterpart at the peer.
// Its region has two areas: data leaves from the first, and arrives in the second.
type lane struct {
	laneConfig
	rail  *rail
	stage *stage

	cq *uverbs.CQ
	mr *uverbs.MR
	qp *uverbs.QP
	// target is the queue pair that the peer sends to. It differs from qp on DC.
	target   *uverbs.QP
	postRecv func(...work.Recv) (int, error)

	dest   work.Dest
	remote work.Remote
	limits map[work.Op]limit // that hold on both ends

	// The areas must hold own and want. theirs is what the peer's first area holds.
	own, theirs, want []byte
}

type limit struct {
	Bytes  uint32 `json:"bytes"`
	Inline uint16 `json:"inline"`
	SGEs   uint16 `json:"sges"`
}

// A laneAddress is what the peer needs to reach a lane.
type laneAddress struct {
	Endpoint uverbs.Endpoint   `json:"endpoint"`
	Region   work.Remote       `json:"region"`
	Limits   map[work.Op]limit `json:"limits"`
}

// openLane returns a connected lane.
func (r *rail) openLane(s *stage, config laneConfig) (*lane, error) {
	l, err := r.newLane(s, config)
	if err != nil {
		return nil, err
	}
	return l, l.connect(r.settings)
}

func (r *rail) newLane(s *stage, config laneConfig) (l *lane, err error) {
	device := r.port.device
	l = &lane{laneConfig: config, rail: r, stage: s}
	attr, err := device.Attr()
	if err != nil {
		return nil, err
	}
	if l.cq, err = device.NewCQ(uverbs.CQConfig{Size: 2 * l.depth, Spin: spin}); err != nil {
		return nil, err
	}
	s.closeLater(l.cq)
	pd, err := device.NewPD()
	if err != nil {
		return nil, err
	}
	s.closeLater(pd)
	if l.mr, err = pd.Alloc(2*l.area, l.access()); err != nil {
		return nil, err
	}
	var srq *uverbs.SRQ
	if l.shared || l.transport == uverbs.DCI {
		if srq, err = pd.NewSRQ(uverbs.SRQConfig{Depth: l.depth, MaxSGE: 1}); err != nil {
			return nil, err
		}
	}
	qpConfig := uverbs.QPConfig{
		Transport: l.transport, SendCQ: l.cq, SendDepth: l.depth, RecvDepth: l.depth, MaxSendSGE: min(attr.MaxSGE, 2), MaxRecvSGE: 1,
		MaxInline: min(attr.MaxInline, inlineLimit), Port: r.port.number, Source: r.way.Source, Windows: l.windows,
	}
	if l.shared {
		qpConfig.SRQ = srq
	}
	if l.qp, err = pd.NewQP(qpConfig); err != nil {
		return nil, err
	}
	l.target, l.postRecv = l.qp, l.qp.PostRecv
	if srq != nil {
		l.postRecv = srq.PostRecv
	}
	if l.transport == uverbs.DCI {
		l.target, err = pd.NewQP(uverbs.QPConfig{
			Transport: uverbs.DCT, RecvCQ: l.cq, SRQ: srq, Port: r.port.number, Source: r.way.Source,
			Target: uverbs.TargetConfig{Key: dcKey, Path: r.settings.Path, MTU: r.settings.MTU},
		})
	}
	return l, err
}

func (l *lane) access() uverbs.Access {
	features, access := l.rail.port.device.Features(), uverbs.LocalWrite
	for right, wanted := range map[uverbs.Access]bool{
		uverbs.RemoteRead: features.Reads, uverbs.RemoteWrite: features.Writes, uverbs.RemoteAtomic: features.Atomics,
		uverbs.RemoteFlush: features.Flush, uverbs.BindWindows: l.windows, uverbs.RelaxedOrdering: l.relaxed,
	} {
		if wanted {
			access |= right
		}
	}
	return access
}

// introduce swaps addresses with the peer's lane, and returns its endpoint.
func (l *lane) introduce() (uverbs.Endpoint, error) {
	l.limits = map[work.Op]limit{}
	for _, op := range []work.Op{work.OpSend, work.OpSendImm, work.OpWrite, work.OpWriteImm, work.OpRead} {
		own := l.qp.Limits(op)
		if l.transport == uverbs.UD {
			own.MaxLen = min(own.MaxLen, uint32(l.rail.settings.MTU))
		}
		l.limits[op] = limit{own.MaxLen, uint16(own.MaxInline), uint16(own.MaxSGE)}
	}
	theirs, err := swap(l.stage, laneAddress{l.target.Endpoint(), l.mr.Remote(), l.limits})
	if err != nil {
		return theirs.Endpoint, err
	}
	for op, own := range l.limits {
		other := theirs.Limits[op]
		l.limits[op] = limit{min(own.Bytes, other.Bytes), min(own.Inline, other.Inline), min(own.SGEs, other.SGEs)}
		if l.rail.supports(l.transport, op) && other.Bytes < uint32(l.rail.settings.MTU) {
			return theirs.Endpoint, fmt.Errorf("%w: its limit for a %v is %d bytes", rendezvous.ErrMalformed, op, other.Bytes)
		}
	}
	l.remote = theirs.Region
	return theirs.Endpoint, nil
}

func (l *lane) connect(settings uverbs.ConnectConfig) error {
	peer, err := l.introduce()
	if err != nil {
		return err
	}
	if l.transport == uverbs.RC || l.transport == uverbs.UC {
		return l.qp.Connect(peer, settings)
	}
	route, err := l.qp.PD().NewAH(peer, uverbs.AHConfig{Port: l.rail.port.number, Source: l.rail.way.Source, Path: settings.Path})
	if err != nil {
		return err
	}
	l.dest = route.Dest(peer.QPN, peer.QKey)
	if l.transport == uverbs.DCI {
		l.dest = route.DCDest(peer.QPN, dcKey)
	}
	return l.qp.ActivateWith(settings)
}

// ordered reports whether requests arrive in the order of their posting.
func (l *lane) ordered() bool { return l.transport != uverbs.SRD && l.transport != uverbs.UD }

func (l *lane) unreliable() bool { return l.transport == uverbs.UC || l.transport == uverbs.UD }

// header returns the bytes that the device puts into a receive buffer ahead of the message.
func (l *lane) header() int {
	if l.transport == uverbs.UD {
		return uverbs.DatagramHeaderSize
	}
	return 0
}

func (l *lane) source() []byte { return l.mr.Bytes()[:l.area] }

func (l *lane) sink() []byte { return l.mr.Bytes()[l.area:] }

// wait returns at least one completion, all of which are successes.
func (l *lane) wait(ctx context.Context, room []work.Completion) ([]work.Completion, error) {
	n, err := l.cq.Wait(ctx, room)
	if err != nil {
		return nil, cmp.Or(context.Cause(ctx), err)
	}
	for i := range room[:n] {
		if err := room[i].Err(); err != nil {
			return nil, cmp.Or(l.qp.Err(), err) // the queue pair knows the first cause, which may be another request's
		}
	}
	return room[:n], nil
}

// do posts one request and waits for it, on a lane that has nothing else in flight.
func (l *lane) do(req work.Send) error {
	if _, err := l.qp.PostSend(req); err != nil {
		return err
	}
	_, err := l.wait(l.stage.ctx, make([]work.Completion, 1))
	return err
}
