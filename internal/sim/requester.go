package sim

import (
	"runtime/debug"
	"syscall"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/memorder"
)

// A status is one of abi.WCStatus*.
type status = uint32

const (
	success status = abi.WCStatusSuccess
	// pending is the status of a request that must be tried again.
	pending = ^status(0)
)

// An operation describes an opcode of the send queue.
type operation struct {
	transports uint8  // a bit for each
	completion uint32 // the opcode of its completion
	access     uint32 // the right that it needs at the responder
	carries    bool   // it sends the local memory
	fetches    bool   // it fills the local memory
	consumes   bool   // it uses up a receive
	immediate  bool
}

const (
	reliable  = 1<<abi.QPTRC | 1<<dcInitiator
	connected = reliable | 1<<abi.QPTUC
	anyKind   = connected | 1<<abi.QPTUD
)

var operations = [...]operation{
	abi.WRSend:              {transports: anyKind, completion: abi.WCSend, carries: true, consumes: true},
	abi.WRSendWithImm:       {transports: anyKind, completion: abi.WCSend, carries: true, consumes: true, immediate: true},
	abi.WRSendWithInv:       {transports: reliable, completion: abi.WCSend, carries: true, consumes: true},
	abi.WRRDMAWrite:         {transports: connected, completion: abi.WCRDMAWrite, access: abi.AccessRemoteWrite, carries: true},
	abi.WRRDMAWriteWithImm:  {transports: connected, completion: abi.WCRDMAWrite, access: abi.AccessRemoteWrite, carries: true, consumes: true, immediate: true},
	abi.WRAtomicWrite:       {transports: reliable, completion: abi.WCAtomicWrite, access: abi.AccessRemoteWrite, carries: true},
	abi.WRRDMARead:          {transports: reliable, completion: abi.WCRDMARead, access: abi.AccessRemoteRead, fetches: true},
	abi.WRAtomicCmpAndSwp:   {transports: reliable, completion: abi.WCCompSwap, access: abi.AccessRemoteAtomic, fetches: true},
	abi.WRAtomicFetchAndAdd: {transports: reliable, completion: abi.WCFetchAdd, access: abi.AccessRemoteAtomic, fetches: true},
	abi.WRFlush:             {transports: reliable, completion: abi.WCFlush, access: abi.AccessFlushGlobal},
	abi.WRLocalInv:          {transports: reliable, completion: abi.WCLocalInv},
	abi.WRBindMW:            {transports: connected, completion: abi.WCBindMW},
}

// A message is a request on its way.
type message struct {
	*operation
	wr     *abi.RxeSendWR
	iova   uint64
	length uint32
	// data is what the request carries. The responder sets it to what a request fetches.
	data buffers

	header    []byte // of a datagram
	sourceQPN uint32 // of a datagram
}

func (f *file) doorbell(in abi.PostSend) error {
	q := lookup[*queuePair](f, in.QPHandle)
	switch {
	case q == nil || in.WRCount != 0 || in.WQESize < sizeOf[abi.SendWR]() || q.attr.QPState < abi.QPStateRTS:
		return syscall.EINVAL
	case q.attr.QPState == abi.QPStateErr:
		q.flush(&q.sends, q.sendCQ)
	case q.attr.QPState == abi.QPStateRTS:
		q.started = q.sends.producer()
		q.advance()
	}
	return nil
}

// advance executes the started requests in order, until one has to wait.
func (q *queuePair) advance() {
	for q.stall == running && q.attr.QPState != abi.QPStateErr && q.sends.consumer() != q.started {
		if result := guarded(q.execute); result != pending {
			q.completeSend(result)
		}
		q.device.fabric.settle()
	}
	if q.attr.SQDraining != 0 && q.stall == running {
		q.attr.SQDraining = 0
		q.raise(abi.EventSQDrained)
	}
}

// settle fails the queue pairs that the last request broke. That waits until
// now because a requester may be its own responder.
func (f *Fabric) settle() {
	for _, q := range f.faulted {
		if q.attr.QPState != abi.QPStateErr {
			q.fail()
		}
	}
	clear(f.faulted)
	f.faulted = f.faulted[:0]
}

// fault marks q for the error state, which a DC target never enters.
func (q *queuePair) fault() {
	if q.transport != dcTarget {
		q.device.fabric.faulted = append(q.device.fabric.faulted, q)
	}
}

// guarded survives a region whose pages are read-only or gone. The kernel
// would have refused or pinned them, and a process can do neither.
func guarded(execute func() status) (result status) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		switch cause := recover(); cause.(type) {
		case nil:
		case interface{ Addr() uintptr }:
			result = abi.WCStatusLocProtErr
		default:
			panic(cause)
		}
	}()
	return execute()
}

// execute tries the oldest request once.
func (q *queuePair) execute() status {
	wqe, payload := split[abi.RxeSendWQE](q.sends.head())
	wr, fabric := &wqe.WR, q.device.fabric
	if wr.Opcode >= uint32(len(operations)) || operations[wr.Opcode].transports>>q.transport&1 == 0 || wqe.DMA.NumSGE > q.caps.MaxSendSGE {
		return abi.WCStatusLocQPOpErr
	}
	m := message{operation: &operations[wr.Opcode], wr: wr, iova: wqe.IOVA, length: wqe.DMA.Length}
	ok := true
	switch {
	case wr.Opcode == abi.WRBindMW:
		return statusIf(q.bind(wr.MW()), abi.WCStatusMWBindErr)
	case wr.Opcode == abi.WRLocalInv:
		return statusIf(q.device.invalidate(*wr.InvalidateRKey()), abi.WCStatusLocQPOpErr)
	case !m.carries:
	case wr.SendFlags&abi.SendInline != 0 || wr.Opcode == abi.WRAtomicWrite:
		ok = m.length <= q.caps.MaxInlineData
		if ok {
			fabric.local[0] = payload[:m.length]
			m.data = fabric.local[:1]
		}
	default:
		m.data, ok = q.domain.resolve(&fabric.local, &wqe.DMA, payload, 0, m.length)
	}
	switch {
	case !ok:
		return abi.WCStatusLocQPOpErr
	case q.transport == abi.QPTUD:
		return q.sendDatagram(&m)
	}
	if result := q.transmit(&m); result != success || !m.fetches {
		return result
	}
	local, ok := q.domain.resolve(&fabric.local, &wqe.DMA, payload, abi.AccessLocalWrite, m.length)
	if ok {
		local.fill(m.data)
	}
	return statusIf(ok, abi.WCStatusLocProtErr)
}

func statusIf(ok bool, failure status) status {
	if ok {
		return success
	}
	return failure
}

func (q *queuePair) mtu() uint32 { return 128 << q.attr.PathMTU }

// transmit takes m to the peer of a connected queue pair, and returns its answer.
func (q *queuePair) transmit(m *message) status {
	if m.fetches && q.attr.MaxRdAtomic == 0 {
		q.stall = awaitingNothing
		return pending
	}
	request, answer := traffic{packets: 1}, traffic{packets: 1}
	if m.carries {
		request = trafficOf(m.length, q.mtu())
	} else if m.fetches {
		answer = trafficOf(m.length, q.mtu())
	}
	q.device.countSent(request)
	psn, packets := q.attr.SQPSN, max(request.packets, answer.packets)

	peer, refusal := q.peer()
	if refusal != success {
		return refusal
	}
	if peer != nil {
		peer.device.countReceived(request)
	}
	if q.transport == abi.QPTUC {
		q.attr.SQPSN = (psn + packets) & psnMask
		if peer != nil {
			peer.respond(m, q.mtu())
		}
		return success
	}
	if peer == nil {
		return q.awaitAnswer()
	}
	if peer.attr.RQPSN != psn {
		peer.device.counters[outOfSequence]++
		return q.awaitAnswer()
	}
	result := peer.respond(m, q.mtu())
	if result == success {
		q.attr.SQPSN = (psn + packets) & psnMask
		peer.attr.RQPSN = q.attr.SQPSN
	} else {
		answer = traffic{packets: 1}
	}
	peer.device.countSent(answer)
	q.device.countReceived(answer)
	if result == pending {
		return q.awaitReceiver(peer)
	}
	return result
}

// peer returns the queue pair that gets q's packets and answers them, or nil.
func (q *queuePair) peer() (*queuePair, status) {
	if q.transport == dcInitiator {
		return q.target()
	}
	d := q.route.device()
	if d == nil {
		return nil, success
	}
	p := d.qps.items[q.attr.DestQPNum]
	if p == nil || p.transport != q.transport || !p.receiving() || p.route.source != q.route.dest || p.route.dest != q.route.source ||
		q.transport == abi.QPTRC && p.attr.DestQPNum != q.number {
		return nil, success
	}
	return p, success
}

// completeSend retires the oldest request.
func (q *queuePair) completeSend(result status) {
	wqe, _ := split[abi.RxeSendWQE](q.sends.head())
	wc := abi.WC{WRID: wqe.WR.WRID, Status: result, QPNum: q.number}
	signaled := q.signalAll || wqe.WR.SendFlags&abi.SendSignaled != 0
	if result == success {
		wc.Opcode, wc.ByteLen = operations[wqe.WR.Opcode].completion, wqe.DMA.Length
		memorder.StoreRelease(&wqe.DMA.Resid, 0)
		if wc.Opcode == abi.WCSend {
			q.device.counters[completedSends]++
		}
	} else {
		memorder.StoreRelease(&wqe.Status, result)
		q.fault()
	}
	q.retriesUsed, q.rnrRetried = 0, 0
	q.sends.pop()
	if signaled || result != success {
		q.sendCQ.post(&wc, false)
	}
}
