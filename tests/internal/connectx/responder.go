package connectx

import "github.com/pureverbs/pureverbs/tests/internal/connectx/ifc"

const atomicSize = 8

// sendConnected carries a request of an RC or UC QP to its peer, and the response back.
func (d *device) sendConnected(q *qp, w wqe, local scatter) outcome {
	size, packets := local.size(), q.packetsFor(local.size())
	o := outcome{syndrome: retryExceeded}
	p, canSend := q.packet()
	if !canSend {
		return o
	}
	d.countTraffic(ifc.QueryVportCounterOutTransmittedIBUnicast, packets, size)
	peer := d.peerOf(q, p)
	if peer != nil {
		peer.card.countTraffic(ifc.QueryVportCounterOutReceivedIBUnicast, packets, size)
		o = peer.card.respond(q, peer, message{wqe: w, packet: p, data: local, source: uint32(q.number)})
	}
	if o.syndrome == success || q.service == serviceUC {
		ifc.QPCNextSendPSN.Add(q.context, packets)
	}
	if o.syndrome == success {
		ifc.QPCNextRcvPSN.Set(peer.context, q.get(ifc.QPCNextSendPSN))
	}
	return o
}

func (q *qp) packetsFor(size uint64) uint64 {
	mtu := uint64(128) << q.get(ifc.QPCMTU)
	return max(1, (size+mtu-1)/mtu)
}

// peerOf returns the QP that accepts q's next packet, or nil.
func (f *fabric) peerOf(q *qp, p packet) *qp {
	card := f.destination(p)
	if card == nil {
		return nil
	}
	peer := card.qps[p.qpn]
	switch {
	case !peer.receiving() || peer.service != q.service || !peer.expects(p):
		return nil
	case q.service == serviceUC: // which follows whatever PSN starts a message
		return peer
	case peer.get(ifc.QPCRemoteQPN) != q.number: // the acknowledgement would go astray
		return nil
	case peer.get(ifc.QPCNextRcvPSN) != q.get(ifc.QPCNextSendPSN):
		card.count(peer, ifc.QueryQCounterOutOutOfSequence)
		return nil
	}
	return peer
}

// respond runs on the card of peer.
func (d *device) respond(q, peer *qp, m message) outcome {
	w, local := m.wqe, m.data
	if !peer.established && peer.state() == stateReadyToReceive {
		peer.established = true
		d.raise(eventEstablished, peer.number)
	}
	o := outcome{size: local.size(), rnrDelay: rnrDelay(peer.get(ifc.QPCMinRNRNak))}
	if dataOffset(serviceRC, w.opcode()) >= remoteEnd {
		if m.target, o.syndrome = d.remoteMemory(peer, w, o.size); o.syndrome != success {
			return o
		}
	}
	switch {
	case w.opcode() == opWrite:
		m.target.fill(local)
	case w.fetches():
		response := m.target
		if w.atomic() {
			response = applyAtomic(w, m.target)
		}
		if w.signaled() && q.card.fitsCQE(q, ifc.QPCCsReq, ifc.QPCCQNSnd, o.size) {
			o.payload = response.bytes()
		} else {
			local.fill(response)
		}
	default:
		o.syndrome = d.receive(peer, m)
	}
	return o
}

// remoteMemory checks a write, read or atomic at the responder.
func (d *device) remoteMemory(peer *qp, w wqe, size uint64) (scatter, syndrome) {
	enabled, right, counter := ifc.QPCRwe, remoteWrite, ifc.QueryQCounterOutRxWriteRequests
	if w.opcode() == opRead {
		enabled, right, counter = ifc.QPCRre, remoteRead, ifc.QueryQCounterOutRxReadRequests
	} else if w.atomic() {
		enabled, right, counter = ifc.QPCRae, remoteAtomic, ifc.QueryQCounterOutRxAtomicRequests
	}
	d.count(peer, counter)
	address := be.Uint64(w[remoteAddress:])
	if w.atomic() && address%atomicSize != 0 {
		d.refuse(peer, eventInvalidRequest, ifc.QueryQCounterOutRespRemoteInvalidRequest)
		return nil, remoteInvalid
	}
	list, ok := d.translate(nil, peer.access(right), be.Uint32(w[remoteKey:]), address, size)
	if !ok || peer.get(enabled) == 0 {
		d.refuse(peer, eventAccessError, ifc.QueryQCounterOutRespRemoteAccessErrors)
		return nil, remoteAccess
	}
	return list, success
}

// refuse fails a reliable responder. An unreliable one just drops the request.
func (d *device) refuse(peer *qp, event eventType, counter ifc.Field) {
	d.count(peer, counter)
	if peer.service == serviceRC {
		d.raise(event, peer.number)
		d.broken = append(d.broken, peer)
	}
}

// failBroken runs after the requester has its completion: a QP that is its own
// peer must report the real error, and not flush the request.
func (d *device) failBroken() {
	for _, q := range d.broken {
		q.card.fail(q)
	}
	d.broken = nil
}

// applyAtomic returns the former value. Memory is in the guest's byte order, as the driver asks.
func applyAtomic(w wqe, cell scatter) scatter {
	before := cell.bytes()
	old, operand := le.Uint64(before), be.Uint64(w[atomicOperand:])
	if w.opcode() == opFetchAdd {
		cell.fill(scatter{le.AppendUint64(nil, old+operand)})
	} else if old == be.Uint64(w[atomicCompare:]) {
		cell.fill(scatter{le.AppendUint64(nil, operand)})
	}
	return scatter{before}
}
