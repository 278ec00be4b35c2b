package sim

import (
	"math/bits"
	"syscall"

	"github.com/pureverbs/pureverbs/abi"
)

// psnMask keeps the 24 bits of a sequence or queue pair number.
const psnMask = 1<<24 - 1

// masks has a mask of attributes for each transport.
type masks struct{ rc, uc, ud uint32 }

func (m masks) of(transport uint8) uint32 {
	switch transport {
	case abi.QPTRC:
		return m.rc
	case abi.QPTUC:
		return m.uc
	}
	return m.ud
}

const (
	placeAttrs   = abi.QPAttrPKeyIndex | abi.QPAttrPort
	pathAttrs    = abi.QPAttrAV | abi.QPAttrPathMTU | abi.QPAttrDestQPN | abi.QPAttrRQPSN
	retryAttrs   = abi.QPAttrTimeout | abi.QPAttrRetryCnt | abi.QPAttrRNRRetry | abi.QPAttrMaxQPRdAtomic
	respondAttrs = abi.QPAttrMaxDestRdAtomic | abi.QPAttrMinRNRTimer
	keyAttrs     = abi.QPAttrPKeyIndex | abi.QPAttrQKey
	accessAttrs  = abi.QPAttrAccessFlags | abi.QPAttrAltPath
	liveAttrs    = accessAttrs | abi.QPAttrPathMigState | abi.QPAttrCurState
	pausedAttrs  = accessAttrs | abi.QPAttrPathMigState | abi.QPAttrAV | abi.QPAttrPKeyIndex
)

var (
	initMasks = masks{placeAttrs | abi.QPAttrAccessFlags, placeAttrs | abi.QPAttrAccessFlags, placeAttrs | abi.QPAttrQKey}
	liveMasks = masks{liveAttrs | abi.QPAttrMinRNRTimer, liveAttrs, abi.QPAttrCurState | abi.QPAttrQKey}
)

// transitions has the legal changes of state, apart from those to RESET and ERR.
var transitions = map[[2]uint8]struct{ required, optional masks }{
	{abi.QPStateReset, abi.QPStateInit}: {required: initMasks},
	{abi.QPStateInit, abi.QPStateInit}:  {optional: initMasks},
	{abi.QPStateInit, abi.QPStateRTR}: {
		required: masks{rc: pathAttrs | respondAttrs, uc: pathAttrs},
		optional: masks{accessAttrs | abi.QPAttrPKeyIndex, accessAttrs | abi.QPAttrPKeyIndex, keyAttrs},
	},
	{abi.QPStateRTR, abi.QPStateRTS}: {masks{abi.QPAttrSQPSN | retryAttrs, abi.QPAttrSQPSN, abi.QPAttrSQPSN}, liveMasks},
	{abi.QPStateRTS, abi.QPStateRTS}: {optional: liveMasks},
	{abi.QPStateRTS, abi.QPStateSQD}: {optional: masks{abi.QPAttrEnSQDAsyncNotify, abi.QPAttrEnSQDAsyncNotify, abi.QPAttrEnSQDAsyncNotify}},
	{abi.QPStateSQD, abi.QPStateRTS}: {optional: liveMasks},
	{abi.QPStateSQD, abi.QPStateSQD}: {optional: masks{pausedAttrs | abi.QPAttrPort | retryAttrs | respondAttrs, pausedAttrs, keyAttrs}},
}

// dcTransitions has the attributes that mlx5 takes for a type of queue pair and a change of state.
var dcTransitions = map[[3]uint8]uint32{
	{dcInitiator, abi.QPStateReset, abi.QPStateInit}: placeAttrs,
	{dcInitiator, abi.QPStateInit, abi.QPStateInit}:  placeAttrs,
	{dcInitiator, abi.QPStateInit, abi.QPStateRTR}:   abi.QPAttrAV | abi.QPAttrPathMTU,
	{dcInitiator, abi.QPStateRTR, abi.QPStateRTS}:    abi.QPAttrSQPSN | retryAttrs,
	{dcInitiator, abi.QPStateRTS, abi.QPStateRTS}:    0,
	{dcTarget, abi.QPStateReset, abi.QPStateInit}:    placeAttrs | abi.QPAttrAccessFlags,
	{dcTarget, abi.QPStateInit, abi.QPStateRTR}:      abi.QPAttrAV | abi.QPAttrPathMTU | abi.QPAttrMinRNRTimer,
}

func (q *queuePair) allows(next uint8, mask uint32) bool {
	current := q.attr.QPState
	if q.isDC() && (q.transport == dcTarget || next != abi.QPStateReset && next != abi.QPStateErr) {
		required, legal := dcTransitions[[3]uint8{q.transport, current, next}]
		return legal && mask == abi.QPAttrState|required
	}
	if next == abi.QPStateReset || next == abi.QPStateErr {
		return mask == abi.QPAttrState && (current != abi.QPStateReset || next == abi.QPStateReset) &&
			(q.attr.SQDraining == 0 || next == abi.QPStateErr)
	}
	rule, legal := transitions[[2]uint8{current, next}]
	required := rule.required.of(q.transport)
	return legal && q.attr.SQDraining == 0 && mask&required == required &&
		mask&^(abi.QPAttrState|required|rule.optional.of(q.transport)) == 0
}

func (f *file) modifyQP(in abi.ModifyQP) error {
	q := lookup[*queuePair](f, in.QPHandle)
	has := func(attr uint32) bool { return in.AttrMask&attr != 0 }
	switch {
	case q == nil,
		has(abi.QPAttrState) && !q.allows(in.QPState, in.AttrMask),
		has(abi.QPAttrPort) && in.PortNum != portNumber,
		has(abi.QPAttrPKeyIndex) && in.PKeyIndex != 0,
		has(abi.QPAttrAccessFlags) && (q.transport == abi.QPTUD || in.QPAccessFlags&^supportedAccess != 0),
		has(abi.QPAttrPathMTU) && (in.PathMTU < abi.MTU256 || in.PathMTU > abi.MTU4096),
		has(abi.QPAttrMaxQPRdAtomic) && in.MaxRdAtomic > maxReads,
		has(abi.QPAttrTimeout) && in.Timeout > maxTimeout:
		return syscall.EINVAL
	case has(abi.QPAttrQKey) && in.QKey>>31 != 0: // such keys are for the privileged
		return syscall.EPERM
	}
	if to := in.Dest; has(abi.QPAttrAV) {
		grh := abi.GlobalRoute{DGID: to.DGID, FlowLabel: to.FlowLabel, SGIDIndex: to.SGIDIndex, HopLimit: to.HopLimit, TrafficClass: to.TrafficClass}
		path, err := newRoute(q.domain, grh, to.IsGlobal, to.PortNum)
		if err != nil {
			return err
		}
		q.route = path
	}
	q.setAttributes(&in)
	if has(abi.QPAttrState) {
		q.enter(in.QPState)
	}
	return nil
}

func (q *queuePair) setAttributes(in *abi.ModifyQP) {
	a, mask := &q.attr, in.AttrMask
	setIf(mask&abi.QPAttrAV, &a.Dest, in.Dest)
	setIf(mask&abi.QPAttrAccessFlags, &a.QPAccessFlags, in.QPAccessFlags)
	setIf(mask&abi.QPAttrPort, &a.PortNum, in.PortNum)
	setIf(mask&abi.QPAttrQKey, &a.QKey, in.QKey)
	setIf(mask&abi.QPAttrPathMTU, &a.PathMTU, in.PathMTU)
	setIf(mask&abi.QPAttrTimeout, &a.Timeout, in.Timeout)
	setIf(mask&abi.QPAttrRetryCnt, &a.RetryCnt, in.RetryCnt)
	setIf(mask&abi.QPAttrRNRRetry, &a.RNRRetry, in.RNRRetry)
	setIf(mask&abi.QPAttrMinRNRTimer, &a.MinRNRTimer, in.MinRNRTimer)
	setIf(mask&abi.QPAttrRQPSN, &a.RQPSN, in.RQPSN&psnMask)
	setIf(mask&abi.QPAttrSQPSN, &a.SQPSN, in.SQPSN&psnMask)
	setIf(mask&abi.QPAttrDestQPN, &a.DestQPNum, in.DestQPNum&psnMask)
	setIf(mask&abi.QPAttrMaxQPRdAtomic, &a.MaxRdAtomic, roundUp(in.MaxRdAtomic))
	setIf(mask&abi.QPAttrMaxDestRdAtomic, &a.MaxDestRdAtomic, roundUp(in.MaxDestRdAtomic))
	setIf(mask&abi.QPAttrPathMigState, &a.PathMigState, in.PathMigState)
}

func setIf[T any](selected uint32, field *T, value T) {
	if selected != 0 {
		*field = value
	}
}

// roundUp rounds a number of outstanding reads up to a power of two, and leaves 0 alone.
func roundUp(reads uint8) uint8 {
	if reads == 0 {
		return 0
	}
	return 1 << bits.Len8(min(reads, maxReads)-1)
}

// enter changes the state. As on Linux, requests posted in SQD need another
// doorbell after the return to RTS.
func (q *queuePair) enter(state uint8) {
	q.attr.QPState = state
	switch state {
	case abi.QPStateReset:
		q.reset()
	case abi.QPStateSQD:
		q.attr.SQDraining = 1
		q.advance()
	case abi.QPStateErr:
		q.fail()
	}
}
