package provider

import (
	"math"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/token"
	"github.com/pureverbs/pureverbs/work"
)

const (
	// BadSliceLen is the length of the SGE for a range that none can describe.
	// It exceeds every message size, so the usual length check catches it.
	BadSliceLen = math.MaxUint32
	// MaxMessage is the most bytes that one request can move on any device.
	MaxMessage = 1 << 31
	// DatagramHeader is the room for the network header at the start of a datagram's buffer.
	DatagramHeader = 40
	// WordSize is the size and alignment of what atomics work on.
	WordSize = 8
	// KnownFlags has every flag that a request may carry.
	KnownFlags = work.Unsignaled | work.Fence | work.Solicited | work.Persistent
	// orderFlags are those that mean something only if requests keep their order.
	orderFlags = work.Unsignaled | work.Fence
)

// SendRules say what a send queue accepts. They are what the program asked
// for, not what a ring happens to hold, so that every device refuses alike.
type SendRules struct {
	Depth      uint32
	MaxSGE     uint32 // at least 1
	MaxInline  uint32
	MaxMessage uint32
	Ops        OpSet // those of the Service that the device and the queue pair's config allow
	Service    Service

	Routes  *Routes
	Windows *Windows
}

// Checked holds what SendRules.Check found out about a request.
type Checked struct {
	Len    uint32  // bytes to move
	Vector *Vector // on an addressed transport
}

// Check returns an error unless r is well formed and within the rules. It changes nothing.
//
// An encoder may instead test the same conditions as it goes, and leave it to Check
// to explain one that fails. Package providertest checks that the two agree.
func (s *SendRules) Check(r *work.Send) (checked Checked, err error) {
	if !s.Ops.Has(r.Op) || r.Flags&^KnownFlags != 0 || s.Service.Unordered && r.Flags&orderFlags != 0 {
		return checked, s.refuseOp(r)
	}
	length := uint64(len(r.Inline))
	if length > uint64(s.MaxInline) && r.Op != work.OpAtomicWrite {
		return checked, fault.Exceeded("Inline", length, s.MaxInline, "%v has %d inline bytes, but MaxInline is %d; raise it, or use Local", r.Op, length, s.MaxInline)
	}
	if len(r.Local) > 0 {
		if length > 0 {
			return checked, fault.Invalid("%v has both Local and Inline; use one", r.Op)
		}
		if len(r.Local) > int(s.MaxSGE) {
			return checked, fault.Exceeded("Local", len(r.Local), s.MaxSGE, "%v has %d SGEs, but MaxSendSGE is %d; raise it, or split the request", r.Op, len(r.Local), s.MaxSGE)
		}
		length = total(r.Local)
	}
	if length > uint64(s.MaxMessage) {
		return checked, refuseLength(r.Op, r.Local, length, s.MaxMessage)
	}
	checked.Len = uint32(length)

	switch r.Op {
	case work.OpSend, work.OpSendImm, work.OpSendInvalidate:
		if r.Remote.Len != 0 {
			err = fault.Invalid("%v has a Remote, which it does not use; set Op to OpWrite or OpRead", r.Op)
		}
	case work.OpWrite, work.OpWriteImm, work.OpRead:
		if r.Op == work.OpRead && len(r.Inline) > 0 {
			err = fault.Invalid("a read cannot go to Inline; use Local")
		} else if length > r.Remote.Len {
			err = refuseRemote(r, length)
		}
	case work.OpFetchAdd, work.OpCompareSwap, work.OpAtomicWrite:
		err = checkAtomic(r)
	default:
		checked.Len, err = s.checkWithoutData(r)
	}
	if err == nil && s.Service.Limits != nil {
		err = s.checkOpLimits(r, length)
	}
	if err == nil && s.Service.Addressed {
		checked.Vector = s.Routes.Find(r.Dest)
		_, qpn, _ := token.Dest(r.Dest).Fields()
		if checked.Vector == nil {
			err = fault.Invalid("a %v without a connection needs a Dest from an open AH of the queue pair's PD", r.Op)
		} else if most := s.Service.MaxQPN; most != 0 && qpn > most {
			err = fault.Exceeded("Dest", qpn, most, "the Dest names QP %d, but on this device numbers end at %d; use the QPN of the peer's Endpoint", qpn, most)
		}
	}
	return checked, err
}

func (s *SendRules) checkOpLimits(r *work.Send, length uint64) error {
	limits, limited := s.Service.Limits[r.Op]
	switch {
	case !limited:
	case len(r.Local) > int(limits.MaxSGE):
		return fault.Exceeded("Local", len(r.Local), limits.MaxSGE, "%v has %d SGEs, but on this transport it takes at most %d; split it", r.Op, len(r.Local), limits.MaxSGE)
	case len(r.Inline) > int(limits.MaxInline):
		return fault.Exceeded("Inline", len(r.Inline), limits.MaxInline,
			"%v has %d inline bytes, but on this transport it takes at most %d; use Local", r.Op, len(r.Inline), limits.MaxInline)
	case len(r.Local) < int(limits.MinSGE):
		return fault.Invalid("on this transport a %v needs an SGE in Local, even if it moves nothing; give it an empty slice of a region", r.Op)
	case length > uint64(limits.MaxLen):
		return refuseLength(r.Op, r.Local, length, limits.MaxLen)
	}
	return nil
}

func checkAtomic(r *work.Send) error {
	switch {
	case r.Op == work.OpAtomicWrite && len(r.Inline) != WordSize:
		return fault.Invalid("%v needs exactly %d bytes in Inline", r.Op, WordSize)
	case r.Op != work.OpAtomicWrite && (len(r.Local) != 1 || r.Local[0].Len != WordSize):
		return fault.Invalid("%v needs one SGE of %d bytes in Local, for the old value", r.Op, WordSize)
	case r.Remote.Len < WordSize:
		return refuseRemote(r, WordSize)
	case r.Remote.Addr%WordSize != 0:
		return fault.Invalid("%v at address %#x, which is not a multiple of %d; align the word", r.Op, r.Remote.Addr, WordSize)
	}
	return nil
}

func (s *SendRules) checkWithoutData(r *work.Send) (length uint32, err error) {
	switch {
	case len(r.Local) > 0 || len(r.Inline) > 0:
		err = fault.Invalid("%v carries no data; leave Local and Inline empty", r.Op)
	case r.Op == work.OpBind && (r.Remote.Len == 0 || !s.Windows.has(r)):
		err = fault.Invalid("a bind must come from MW.Bind of an open window in the queue pair's PD; call it again")
	case r.Op == work.OpFlush && r.Remote.Len > uint64(s.MaxMessage):
		err = fault.Exceeded("Len", r.Remote.Len, s.MaxMessage, "flush of %d bytes exceeds the limit of %d; split it", r.Remote.Len, s.MaxMessage)
	case r.Op == work.OpFlush:
		length = uint32(r.Remote.Len)
	}
	return length, err
}

func (s *SendRules) refuseOp(r *work.Send) error {
	switch {
	case r.Flags&^KnownFlags != 0:
		return fault.Invalid("%v has unknown flags %#x", r.Op, uint8(r.Flags&^KnownFlags))
	case r.Op >= work.OpRecv:
		return fault.Invalid("%v cannot be posted to a send queue", r.Op)
	case s.Ops.Has(r.Op):
		return fault.Unsupported("requests complete in any order on this transport, so %v can have neither Unsignaled nor Fence; wait for the completions instead", r.Op)
	case (s.Service.Ops & WindowOps).Has(r.Op):
		return fault.Unsupported("this queue pair cannot do %v; make it with QPConfig.Windows", r.Op)
	case !s.Service.Reliable:
		return fault.Unsupported("an unreliable transport cannot do %v; use RC", r.Op)
	}
	return fault.Unsupported("the device cannot do %v (see Device.Features)", r.Op)
}

func refuseRemote(r *work.Send, length uint64) error {
	if r.Remote == (work.Remote{}) {
		return fault.Invalid("%v has no Remote; set it, and mind that Remote.Slice returns none for bounds outside the region", r.Op)
	}
	return fault.Exceeded("Len", length, r.Remote.Len, "%v of %d bytes exceeds the %d of its Remote; move less, or get a Remote of a larger range", r.Op, length, r.Remote.Len)
}

func refuseLength(op work.Op, local []work.SGE, length uint64, limit uint32) error {
	for i, sge := range local {
		if sge.Len == BadSliceLen {
			return fault.Invalid("SGE %d of the %v comes from an MR.Slice outside the region or over 2 GiB; check its bounds", i, op)
		}
	}
	return fault.Exceeded("Len", length, limit, "%v exceeds the limit of %d bytes for one message (for a datagram, the MTU); split it", op, limit)
}

func total(local []work.SGE) (length uint64) {
	for i := range local {
		length += uint64(local[i].Len)
	}
	return length
}

// RecvRules say what a receive queue accepts.
type RecvRules struct {
	Depth  uint32
	MaxSGE uint32
	MinLen uint32 // the Service's RecvHeader
	Shared bool   // the queue is an SRQ
}

// Check returns the size of r's buffer, or an error if r breaks the rules.
func (s *RecvRules) Check(r *work.Recv) (uint32, error) {
	length := total(r.Local)
	if len(r.Local) > int(s.MaxSGE) || length > MaxMessage || length < uint64(s.MinLen) {
		return 0, s.refuse(r, length)
	}
	return uint32(length), nil
}

func (s *RecvRules) refuse(r *work.Recv, length uint64) error {
	switch {
	case len(r.Local) > int(s.MaxSGE):
		return fault.Exceeded("Local", len(r.Local), s.MaxSGE, "receive has %d SGEs, but MaxRecvSGE is %d; raise it, or use fewer", len(r.Local), s.MaxSGE)
	case length > MaxMessage:
		return refuseLength(work.OpRecv, r.Local, length, MaxMessage)
	}
	return fault.Invalid("a buffer of %d bytes cannot hold a datagram, which starts with a header of %d; add room for it", length, s.MinLen)
}
