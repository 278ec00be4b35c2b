package connectx

import (
	"slices"

	"github.com/pureverbs/pureverbs/tests/internal/connectx/ifc"
)

// An srq is what the firmware calls a receive memory pool: a linked list of WQEs.
type srq struct {
	buffer
	context              []byte
	number, size, stride uint64
	head, consumed       uint16
}

func (d *device) createSRQ(c *command) (result status) {
	context := slices.Clone(ifc.CreateRMPInCtx.Bytes(c.in))
	s := &srq{context: context, size: 1 << ifc.RMPCWQLogWQSz.Get(context), stride: 1 << ifc.RMPCWQLogWQStride.Get(context)}
	var fits bool
	s.buffer, fits = newBuffer(c.addresses(ifc.CreateRMPInCtxWQPAs),
		ifc.RMPCWQLogWQPgSz.Get(context), ifc.RMPCWQPageOffset.Get(context), s.size*s.stride)
	if !fits || s.size > 1<<logMaxQueue || s.stride < segmentSize || s.stride > maxReceiveWQE {
		return statusBadParam
	}
	s.number, result = install(d, kindSRQ, d.srqs, s, c)
	return result
}

func (d *device) destroySRQ(c *command) status { return remove(d, kindSRQ, d.srqs, c) }

func (d *device) armSRQ(c *command) status {
	s := d.srqs[c.object()]
	if s == nil {
		return statusBadResource
	}
	ifc.RMPCWQLwm.Set(s.context, ifc.ModifyRMPInCtxWQLwm.Get(c.in))
	return statusOK
}

func (d *device) querySRQ(c *command) status {
	s := d.srqs[c.object()]
	if s == nil {
		return statusBadResource
	}
	copy(ifc.QueryRMPOutRMPContext.From(c.out), s.context)
	return statusOK
}

// takeShared unlinks the SRQ's next WQE for a QP, if one is posted.
func (d *device) takeShared(q *qp, s *srq) (receive, bool) {
	posted := uint64(uint16(d.record(ifc.RMPCWQDbrAddr.Get(s.context))) - s.consumed)
	switch {
	case posted == 0:
		return receive{}, false
	case posted > s.size:
		d.Misusef("SRQ %#x: its record announces %d receives, and it holds %d", s.number, posted, s.size)
		return receive{}, false
	case uint64(s.head) >= s.size:
		d.Misusef("SRQ %#x: its list leads to WQE %d of %d", s.number, s.head, s.size)
		return receive{}, false
	}
	wqe := slices.Clone(d.entry(s.buffer, uint64(s.head)*s.stride, s.stride))
	d.recorder.receive(q.number, wqe)
	r := receive{index: s.head, segments: wqe[segmentSize:], pd: ifc.RMPCWQPD.Get(s.context)}
	s.head = be.Uint16(wqe[2:])
	s.consumed++
	if posted-1 < ifc.RMPCWQLwm.Get(s.context) {
		ifc.RMPCWQLwm.Set(s.context, 0)
		d.raise(eventSRQLimit, s.number)
	}
	return r, true
}
