package sim

import (
	"encoding/binary"
	"slices"
	"time"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/kernel"
)

// An efaStatus is the device's own code for how a request ended.
type efaStatus = status

const (
	efaFlushed         efaStatus = 1
	efaBadAH           efaStatus = 4
	efaBadLocalKey     efaStatus = 5
	efaBadLength       efaStatus = 6
	efaBadRemoteKey    efaStatus = 7
	efaBadDest         efaStatus = 9
	efaNotReady        efaStatus = 10
	efaBadRemoteLength efaStatus = 11
	efaBadResponse     efaStatus = 12
	efaUnknownPeer     efaStatus = 14
	efaUnreachable     efaStatus = 15
)

const (
	efaSend, efaRead, efaWrite = 0, 1, 2

	// A read or write lands in up to efaPieces pieces, none but the last smaller than efaPacket.
	efaPacket, efaPieces = 4096, 8

	efaRNRPause = 200 * time.Microsecond
	// A silent peer is tried so often, for half a second in all.
	efaSilencePause, efaSilences = 10 * time.Millisecond, 50
)

// An efaWQE is a request as it lies in a send queue.
type efaWQE struct {
	id        uint16
	control   uint16
	qp        uint16
	count     uint16 // of inline bytes, or else of elements
	immediate uint32
	ah        uint16
	_         uint16
	qkey      uint32
	_         [12]byte
	data      [2]efaElement // of a read or write, the remote one and the local one
}

type efaElement struct {
	length, key uint32
	address     uint64
}

func (w *efaWQE) operation() uint8   { return uint8(w.control & 15) }
func (w *efaWQE) hasImmediate() bool { return w.control&16 != 0 }
func (w *efaWQE) isInline() bool     { return w.control&32 != 0 }

// An efaRequest is in flight for as long as its queue pair lists it.
type efaRequest struct {
	efaWQE
	from       *efaQP
	route      *route
	unlanded   uint32 // bytes of a read or write
	rnrRetried uint8
	// verdict is set once a piece has been refused, which stops the others.
	verdict efaStatus
}

func (r *efaRequest) over() bool {
	return r.from.sends[r.id] != r || r.from.adapter.device.unplugged || r.verdict != success
}

func (r *efaRequest) start() {
	a := r.from.adapter
	r.route = a.device.routes.items[uint32(r.ah)]
	if r.operation() == efaSend {
		a.soon(func() { r.reach(0, r.send) })
		return
	}
	length := r.data[1].length
	r.unlanded = length
	piece := max(efaPacket, (length/efaPieces+efaPacket)&^(efaPacket-1))
	for offset := uint32(0); offset == 0 || offset < length; offset += piece {
		a.soon(func() {
			r.reach(0, func(to *efaQP) efaStatus { return r.transfer(to, offset, min(piece, length-offset)) })
		})
	}
}

// finish completes a request. A local error stops the send queue, and a remote one does not.
func (r *efaRequest) finish(result efaStatus) {
	q := r.from
	if q.sends[r.id] != r || q.adapter.device.unplugged {
		return
	}
	delete(q.sends, r.id)
	q.sendCQ.post(r.id, result, efaSendQueue|r.operation()<<efaOperationShift, efaCQEBody{qp: q.number})
	if result >= efaBadAH && result <= efaBadLength && q.attr.QPState < abi.QPStateSQE {
		q.attr.QPState = abi.QPStateSQE
		q.flush()
	}
}

// answer ends a request a little later. UD hears nothing from its peer, and succeeds.
func (r *efaRequest) answer(result efaStatus) {
	if !r.from.reliable && result > efaBadLength {
		result = success
	}
	r.verdict = result
	r.from.adapter.soon(func() { r.finish(result) })
}

// reach takes a packet to its queue pair, and has deliver return the request's status, or pending.
// The packet has met silence so often before.
func (r *efaRequest) reach(silences int, deliver func(to *efaQP) efaStatus) {
	q := r.from
	switch {
	case r.over():
		return
	case r.route == nil || r.route.domain != q.domain:
		r.answer(efaBadAH)
		return
	case q.adapter.device.routes.items[uint32(r.ah)] != r.route: // it was destroyed meanwhile
		r.answer(efaFlushed)
		return
	}
	far := r.route.device()
	if far == nil || far.efa == nil {
		if q.reliable && silences < efaSilences {
			q.adapter.after(efaSilencePause, func() { r.reach(silences+1, deliver) })
		} else {
			r.answer(efaUnreachable)
		}
		return
	}
	to := far.efa.qps.items[uint32(r.qp)]
	if to == nil || to.reliable != q.reliable || to.attr.QKey != r.qkey || to.attr.QPState < abi.QPStateRTR || to.attr.QPState == abi.QPStateErr {
		r.answer(efaBadDest)
		return
	}
	switch result := guarded(func() status { return deliver(to) }); result {
	case pending:
	case abi.WCStatusLocProtErr: // from guarded, since no request that has come so far has a bad AH
		r.answer(efaBadLocalKey)
	default:
		r.answer(result)
	}
}

// gather returns the memory of the elements, in the scratch space of list.
func (q *efaQP) gather(list *[maxSGE][]byte, access uint32, elements []efaElement) (memory buffers, length int, ok bool) {
	memory = list[:0]
	for _, e := range elements {
		if e.length == 0 {
			continue
		}
		piece, ok := q.domain.localMemory(e.key, access, e.address, uint64(e.length))
		if !ok {
			return nil, 0, false
		}
		memory, length = append(memory, piece), length+len(piece)
	}
	return memory, length, true
}

// send reads its data only now, so a buffer that is reused before its completion shows.
func (r *efaRequest) send(to *efaQP) efaStatus {
	fabric := to.adapter.fabric
	data, length, ok := buffers{kernel.Bytes(&r.data)[:min(r.count, efaMaxInline)]}, int(r.count), true
	if !r.isInline() {
		data, length, ok = r.from.gather(&fabric.local, 0, r.data[:min(r.count, efaMaxSendSGEs)])
	}
	if !ok {
		return efaBadLocalKey
	}
	receive, result := r.take(to, r.send)
	if receive == nil {
		return result
	}
	if !to.reliable { // the header's room is left as it is
		length += datagramHeaderSize
	}
	target, room, ok := to.gather(&fabric.remote, abi.AccessLocalWrite, receive.elements)
	switch {
	case !ok:
		r.arrive(to, receive, efaBadLocalKey, 0)
		return efaBadResponse
	case length > room:
		r.arrive(to, receive, efaBadLength, 0)
		return efaBadRemoteLength
	case !to.reliable:
		target.skip(datagramHeaderSize)
	}
	target.fill(data)
	countPacket(r.from, to, uint32(length))
	r.arrive(to, receive, success, uint32(length))
	return success
}

func countPacket(from, to *efaQP, bytes uint32) {
	from.adapter.device.countSent(trafficOf(bytes, efaMaxSendBytes))
	to.adapter.device.countReceived(trafficOf(bytes, efaMaxSendBytes))
}

// take returns the oldest receive. Without one, it arranges a retry or returns the request's status.
func (r *efaRequest) take(to *efaQP, retry func(*efaQP) efaStatus) (*efaReceive, efaStatus) {
	if len(to.receives) > 0 {
		receive := to.receives[0]
		to.receives, to.filled = to.receives[1:], append(to.filled, receive)
		return receive, success
	}
	if !r.from.reliable || !spend(&r.rnrRetried, r.from.attr.RNRRetry) {
		return nil, efaNotReady
	}
	r.from.adapter.after(efaRNRPause, func() { r.reach(0, retry) })
	return nil, pending
}

// handleFor returns the number of an address handle of q's domain that leads to sender.
func (q *efaQP) handleFor(sender *efaQP) (uint16, bool) {
	for number, r := range q.adapter.device.routes.items {
		if r.domain == q.domain && r.dest == sender.adapter.device.gids[0] {
			return uint16(number), true
		}
	}
	return 0xffff, false
}

// arrive writes the receiver's completion a little later, unless it has been reset by then.
func (r *efaRequest) arrive(to *efaQP, receive *efaReceive, result efaStatus, length uint32) {
	to.adapter.soon(func() {
		at := slices.Index(to.filled, receive)
		if at < 0 || to.adapter.device.unplugged {
			return
		}
		to.filled = slices.Delete(to.filled, at, at+1)
		flags, body := efaRecvQueue|r.operation()<<efaOperationShift, efaCQEBody{qp: to.number, length: uint16(length), sourceQP: r.from.number}
		if r.hasImmediate() {
			flags, body.immediate = flags|efaHasImmediate, r.immediate
		}
		var known bool
		body.ah, known = to.handleFor(r.from)
		if r.operation() == efaWrite {
			binary.LittleEndian.PutUint16(body.extra[:], uint16(length>>16))
		} else if !known {
			body.extra = r.from.adapter.device.gids[0].As16()
		}
		to.recvCQ.post(receive.id, result, flags, body)
	})
}

// transfer moves one piece of a read or write. Keys are looked up anew for each, and even an empty request needs them.
func (r *efaRequest) transfer(to *efaQP, offset, length uint32) efaStatus {
	localAccess, remoteAccess := uint32(0), uint32(abi.AccessRemoteWrite)
	if r.operation() == efaRead {
		localAccess, remoteAccess = abi.AccessLocalWrite, abi.AccessRemoteRead
	}
	there, here := r.data[0], r.data[1]
	local, localOK := r.from.domain.localMemory(here.key, localAccess, here.address, uint64(here.length))
	remote, remoteOK := to.domain.localMemory(there.key, remoteAccess, there.address, uint64(here.length))
	_, known := to.handleFor(r.from)
	switch {
	case !localOK:
		return efaBadLocalKey
	case !known:
		return efaUnknownPeer
	case !remoteOK:
		return efaBadRemoteKey
	case r.operation() == efaRead:
		store(local[offset:][:length], buffers{remote[offset:][:length]})
		countPacket(to, r.from, length)
	default:
		store(remote[offset:][:length], buffers{local[offset:][:length]})
		countPacket(r.from, to, length)
	}
	r.unlanded -= length
	switch {
	case r.unlanded > 0:
		return pending
	case r.hasImmediate():
		return r.announce(to)
	}
	return success
}

// announce follows the last piece of a write with immediate.
func (r *efaRequest) announce(to *efaQP) efaStatus {
	receive, result := r.take(to, r.announce)
	if receive != nil {
		r.arrive(to, receive, success, r.data[1].length)
	}
	return result
}
