package sim

import (
	"maps"
	"math/bits"
	"slices"
	"syscall"
	"unsafe"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/kernel"
)

type efaQP struct {
	efaPages
	adapter        *adapter
	domain         *domain
	number         uint16
	reliable       bool // SRD, not UD
	sendCQ, recvCQ *efaCQ
	attr           abi.QueryQPResp

	sendRing  []efaWQE
	sendIndex uint16
	sends     map[uint16]*efaRequest // those in flight, by id

	recvRing  []efaDescriptor
	recvIndex uint16
	// receives wait for a message, and filled ones for their completion to be written.
	receives, filled []*efaReceive
}

// An efaDescriptor is one element of a receive.
type efaDescriptor struct {
	address    uint64
	id, length uint16
	key        uint32 // with the flags "last" and "first" on top
}

type efaReceive struct {
	id       uint16
	elements []efaElement
}

func (f *file) createEFAQP(in abi.CreateQP, c *kernel.Command) (resp abi.CreateQPResp, err error) {
	driver := decode[abi.EFACreateQP](c.Driver.In)
	q := &efaQP{
		efaPages: efaPages{file: f}, adapter: f.device.efa, domain: lookup[*domain](f, in.PDHandle), reliable: in.QPType == abi.QPTDriver,
		sendCQ: lookup[*efaCQ](f, in.SendCQHandle), recvCQ: lookup[*efaCQ](f, in.RecvCQHandle), sends: map[uint16]*efaRequest{},
		attr: abi.QueryQPResp{PortNum: portNumber, RNRRetry: forever},
	}
	wqes, descriptors := driver.SQRingSize/sizeOf[efaWQE](), driver.RQRingSize/sizeOf[efaDescriptor]()
	switch {
	case !q.reliable && in.QPType != abi.QPTUD, in.IsSRQ != 0:
		return resp, syscall.EOPNOTSUPP
	case q.domain == nil || q.sendCQ == nil || q.recvCQ == nil, bits.OnesCount32(wqes) != 1, bits.OnesCount32(descriptors) != 1,
		wqes < efaMinSends, wqes > efaMaxSends, descriptors > efaMaxReceives,
		in.MaxSendSGE > efaMaxSendSGEs, in.MaxRecvSGE > efaMaxRecvSGEs, in.MaxInlineData > efaMaxInline:
		return resp, syscall.EINVAL
	}
	number, ok := q.adapter.qps.add(q)
	if !ok {
		return resp, syscall.ENOMEM
	}
	q.number = uint16(number)
	q.adjustParents(1)
	sends, sendKey := q.offer(driver.SQRingSize)
	recvs, recvKey := q.offer(driver.RQRingSize)
	q.sendRing, q.recvRing = unsafe.Slice((*efaWQE)(sends), wqes), unsafe.Slice((*efaDescriptor)(recvs), descriptors)
	encode(c.Driver.Out, abi.EFACreateQPResp{
		LLQDescMmapKey: sendKey, RQMmapKey: recvKey, SQDBMmapKey: q.offerDoorbell(q.takeSends), RQDBMmapKey: q.offerDoorbell(q.takeReceives),
	})
	return abi.CreateQPResp{QPHandle: f.add(q), QPN: number}, nil
}

func (q *efaQP) adjustParents(delta int) {
	q.domain.children += delta
	q.sendCQ.children += delta
	q.recvCQ.children += delta
}

func (*efaQP) refusal() error { return nil }

func (q *efaQP) release() {
	q.reset()
	delete(q.adapter.qps.items, uint32(q.number))
	q.adjustParents(-1)
	q.withdraw()
}

func (f *file) modifyEFAQP(in abi.ModifyQP) error {
	q := lookup[*efaQP](f, in.QPHandle)
	if q == nil {
		return syscall.EINVAL
	}
	// The transitions are those of UD, and one more attribute.
	mask, asUD := in.AttrMask, queuePair{transport: abi.QPTUD, attr: q.attr}
	if q.reliable && q.attr.QPState == abi.QPStateRTR {
		mask &^= abi.QPAttrRNRRetry
	}
	if q.attr.QPState == abi.QPStateSQE { // which it leaves as it does SQD
		asUD.attr.QPState = abi.QPStateSQD
	}
	if !asUD.allows(in.QPState, mask) {
		return syscall.EINVAL
	}
	asUD.setAttributes(&in)
	q.attr = asUD.attr
	q.attr.QPState = in.QPState
	if in.QPState == abi.QPStateReset {
		q.reset()
	}
	q.flush()
	return nil
}

func (f *file) queryEFAQP(in abi.QueryQP, _ *kernel.Command) (resp abi.QueryQPResp, err error) {
	const known = abi.QPAttrState | placeAttrs | abi.QPAttrQKey | abi.QPAttrSQPSN | abi.QPAttrCap | abi.QPAttrRNRRetry
	q := lookup[*efaQP](f, in.QPHandle)
	switch {
	case q == nil:
		return resp, syscall.EINVAL
	case in.AttrMask&^known != 0:
		return resp, syscall.EOPNOTSUPP
	}
	return q.attr, nil
}

// reset drops every request without a completion.
func (q *efaQP) reset() {
	clear(q.sends)
	q.attr.QPState, q.attr.RNRRetry = abi.QPStateReset, forever
	q.receives, q.filled, q.sendIndex, q.recvIndex = nil, nil, 0, 0
}

// flush completes what the state no longer allows to run.
func (q *efaQP) flush() {
	if q.attr.QPState < abi.QPStateSQE {
		return
	}
	for _, id := range slices.Sorted(maps.Keys(q.sends)) {
		q.sends[id].finish(efaFlushed)
	}
	if q.attr.QPState == abi.QPStateErr {
		for _, receive := range q.receives {
			q.recvCQ.post(receive.id, efaFlushed, efaRecvQueue, efaCQEBody{qp: q.number})
		}
		q.receives = nil
	}
}

func (q *efaQP) takeSends(doorbell uint32) {
	for ; q.sendIndex != uint16(doorbell); q.sendIndex++ {
		r := &efaRequest{efaWQE: q.sendRing[int(q.sendIndex)%len(q.sendRing)], from: q}
		q.sends[r.id] = r
		r.start()
	}
	q.flush()
}

func (q *efaQP) takeReceives(doorbell uint32) {
	const first, keyMask = 1 << 30, 1<<24 - 1
	for ; q.recvIndex != uint16(doorbell); q.recvIndex++ {
		d := q.recvRing[int(q.recvIndex)%len(q.recvRing)]
		if d.key&first != 0 {
			q.receives = append(q.receives, &efaReceive{id: d.id})
		}
		last := q.receives[len(q.receives)-1]
		last.elements = append(last.elements, efaElement{uint32(d.length), d.key & keyMask, d.address})
	}
	q.flush()
}
