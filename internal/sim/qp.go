package sim

import (
	"net/netip"
	"syscall"
	"time"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/kernel"
)

type queuePair struct {
	file       *file
	device     *Device
	domain     *domain
	number     uint32
	userHandle uint64
	transport  uint8
	signalAll  bool
	caps       abi.QPCap

	sends          ring
	recvs          *recvQueue   // its own, or that of shared
	shared         *sharedQueue // or nil
	sendCQ, recvCQ *completionQueue

	// attr holds the state and the attributes. Its sequence numbers advance with the traffic.
	attr    abi.QueryQPResp
	route   route
	groups  []netip.Addr
	windows int
	dcKey   uint64   // of a DC target
	dests   []dcDest // of a DC initiator, one for each slot of sends

	// started is the index after the last request that the device has taken on.
	started                 uint32
	stall                   stall
	timer                   *time.Timer
	due                     time.Time
	retriesUsed, rnrRetried uint8
}

func (f *file) createQP(in abi.CreateQP, c *kernel.Command) (resp abi.CreateQPResp, err error) {
	q := &queuePair{
		file: f, device: f.device, userHandle: in.UserHandle, transport: in.QPType, signalAll: in.SQSigAll != 0,
		domain: lookup[*domain](f, in.PDHandle),
		sendCQ: lookup[*completionQueue](f, in.SendCQHandle), recvCQ: lookup[*completionQueue](f, in.RecvCQHandle),
	}
	if in.IsSRQ != 0 {
		q.shared = lookup[*sharedQueue](f, in.SRQHandle)
		if q.shared == nil {
			return resp, syscall.EINVAL
		}
		in.MaxRecvWR, in.MaxRecvSGE = 0, 0
	}
	switch {
	case (in.QPType < abi.QPTRC || in.QPType > abi.QPTUD) && (!f.device.dc || !q.isDC()):
		return resp, syscall.EOPNOTSUPP
	case q.domain == nil || q.sendCQ == nil || q.recvCQ == nil,
		max(in.MaxSendWR, in.MaxRecvWR) > maxWR, max(in.MaxSendSGE, in.MaxRecvSGE) > maxSGE, in.MaxInlineData > maxInline:
		return resp, syscall.EINVAL
	}
	var ok bool
	q.number, ok = f.device.qps.add(q)
	if !ok {
		return resp, syscall.ENOMEM
	}
	q.adjustParents(1)
	encode(c.Driver.Out, q.makeRings(in))
	return abi.CreateQPResp{
		QPHandle: f.add(q), QPN: q.number, MaxSendWR: q.caps.MaxSendWR, MaxRecvWR: q.caps.MaxRecvWR,
		MaxSendSGE: q.caps.MaxSendSGE, MaxRecvSGE: q.caps.MaxRecvSGE, MaxInlineData: q.caps.MaxInlineData,
	}, nil
}

func (q *queuePair) makeRings(in abi.CreateQP) (rings abi.RxeCreateQPResp) {
	payload := max(in.MaxSendSGE*sgeSize, in.MaxInlineData)
	q.sends = newRing(in.MaxSendWR, sizeOf[abi.RxeSendWQE]()+payload)
	q.caps = abi.QPCap{MaxSendWR: q.sends.mask, MaxSendSGE: payload / sgeSize, MaxInlineData: payload}
	rings.SQMI = q.file.offer(&q.sends)
	if q.transport == dcInitiator {
		q.dests = make([]dcDest, q.sends.mask+1)
	}
	if q.shared != nil {
		q.recvs = &q.shared.recvQueue
		return rings
	}
	own := newRecvQueue(q.domain, in.MaxRecvWR, in.MaxRecvSGE)
	q.recvs, q.caps.MaxRecvWR, q.caps.MaxRecvSGE = &own, own.ring.mask, own.maxSGE
	rings.RQMI = q.file.offer(&own.ring)
	return rings
}

func (q *queuePair) adjustParents(delta int) {
	q.domain.children += delta
	q.sendCQ.children += delta
	q.recvCQ.children += delta
	if q.shared != nil {
		q.shared.children += delta
	}
}

func (f *file) queryQP(in abi.QueryQP, _ *kernel.Command) (resp abi.QueryQPResp, err error) {
	q := lookup[*queuePair](f, in.QPHandle)
	if q == nil {
		return resp, syscall.EINVAL
	}
	resp = q.attr
	resp.CurQPState, resp.MaxSendWR, resp.MaxRecvWR = resp.QPState, q.caps.MaxSendWR, q.caps.MaxRecvWR
	resp.MaxSendSGE, resp.MaxRecvSGE, resp.MaxInlineData = q.caps.MaxSendSGE, q.caps.MaxRecvSGE, q.caps.MaxInlineData
	return resp, nil
}

func (q *queuePair) refusal() error {
	if len(q.groups) > 0 || q.windows > 0 {
		return syscall.EBUSY
	}
	return nil
}

func (q *queuePair) release() {
	q.stopWaiting()
	for len(q.groups) > 0 {
		q.leave(q.groups[0])
	}
	delete(q.device.qps.items, q.number)
	q.adjustParents(-1)
	q.file.async.discard(q)
	q.file.withdraw(&q.sends)
	if q.shared == nil {
		q.file.withdraw(&q.recvs.ring)
	}
}

func (q *queuePair) isDC() bool { return q.transport == dcInitiator || q.transport == dcTarget }

func (q *queuePair) raise(eventType uint32) { q.file.raise(q, q.userHandle, eventType) }

// receiving reports whether the state lets packets in.
func (q *queuePair) receiving() bool {
	return q.attr.QPState >= abi.QPStateRTR && q.attr.QPState != abi.QPStateErr
}

// fail enters the error state and flushes both queues. As on Linux, receives
// that are posted later stay in their ring until the next call.
func (q *queuePair) fail() {
	q.attr.QPState, q.attr.SQDraining = abi.QPStateErr, 0
	q.stopWaiting()
	q.flush(&q.sends, q.sendCQ)
	if q.shared != nil {
		q.raise(abi.EventQPLastWQEReached)
	} else {
		q.flush(&q.recvs.ring, q.recvCQ)
	}
}

// flush empties a ring of either kind: both have the request's id first. It
// stops reporting once cq has overrun.
func (q *queuePair) flush(r *ring, cq *completionQueue) {
	for report := true; r.count() > 0; {
		wc := abi.WC{WRID: decode[uint64](r.head()), Status: abi.WCStatusWRFlushErr, QPNum: q.number}
		r.pop()
		report = report && cq.post(&wc, false)
	}
}

// reset forgets all requests. The rings' indices carry on.
func (q *queuePair) reset() {
	q.stopWaiting()
	q.retriesUsed, q.rnrRetried = 0, 0
	for q.sends.count() > 0 {
		q.sends.pop()
	}
	for q.shared == nil && q.recvs.ring.count() > 0 {
		q.recvs.ring.pop()
	}
	q.started = q.sends.consumer()
}
