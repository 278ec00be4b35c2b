package connectx

import (
	"slices"

	"github.com/pureverbs/pureverbs/tests/internal/connectx/ifc"
)

// A receive is a WQE taken from a receive queue or an SRQ.
type receive struct {
	index    uint16
	segments []byte
	pd       uint64
}

// A message is a request that consumes a receive.
type message struct {
	wqe    wqe
	packet packet
	data   scatter
	target scatter // of a write with immediate
	source uint32  // the sender's QP number, under a datagram's flags
}

var receiveKinds = map[byte]byte{
	opWriteImmediate: cqeWriteImmediate, opSend: cqeSend, opSendImmediate: cqeSendImmediate, opSendInvalidate: cqeSendInvalidate,
}

func (d *device) takeReceive(q *qp) (receive, bool) {
	if s := d.srqs[q.get(ifc.QPCSRQNRMPNXRQN)]; s != nil && q.get(ifc.QPCRQType) == sharedReceives {
		return d.takeShared(q, s)
	}
	return d.takeOwn(q)
}

func (d *device) takeOwn(q *qp) (receive, bool) {
	if q.receiveSize == 0 {
		return receive{}, false
	}
	posted := uint64(uint16(d.record(q.record)) - q.received)
	if posted > q.receiveSize {
		d.Misusef("QP %#x: the receive queue overflows: its record announces %d receives, and it holds %d", q.number, posted, q.receiveSize)
	}
	if posted == 0 || posted > q.receiveSize {
		return receive{}, false
	}
	wqe := slices.Clone(d.entry(q.buffer, uint64(q.received)%q.receiveSize*q.receiveStride, q.receiveStride))
	d.recorder.receive(q.number, wqe)
	q.received++
	return receive{index: q.received - 1, segments: wqe, pd: q.get(ifc.QPCPD)}, true
}

// receive delivers a message to q, and returns the syndrome for its sender.
func (d *device) receive(q *qp, m message) syndrome {
	r, ok := d.takeReceive(q)
	if !ok {
		d.count(q, ifc.QueryQCounterOutOutOfBuffer)
		return rnrExceeded
	}
	opcode, size, ours := m.wqe.opcode(), m.data.size(), success
	if opcode != opWriteImmediate {
		m.target, ours = d.scatterList(q, r, size)
	}
	if ours == success && opcode == opSendInvalidate && !d.invalidateRemotely(q, m.wqe.immediate()) {
		ours = bindError
	}
	if ours != success {
		d.failReceive(q, r, ours)
		d.broken = append(d.broken, q)
		return sendersSyndrome[ours]
	}

	var payload []byte
	if opcode != opWriteImmediate && q.service.connected() && d.fitsCQE(q, ifc.QPCCsRes, ifc.QPCCQNRcv, size) {
		payload = m.data.bytes()
	} else {
		m.target.fill(m.data)
	}
	e := d.newCQE(q, receiveKinds[opcode], r.index, success)
	be.PutUint32(e[cqeSource:], m.source)
	d.describeLink(e, m.packet)
	be.PutUint32(e[cqeByteCount:], uint32(size))
	if q.service == serviceGSI {
		be.PutUint32(e[cqeImmediate:], uint32(m.packet.pkey))
	} else if opcode != opSend {
		be.PutUint32(e[cqeImmediate:], m.wqe.immediate())
	}
	if m.wqe.solicited() {
		e[cqeOwnership] |= cqeSolicited
	}
	d.deliver(q, ifc.QPCCQNRcv, e, payload, m.wqe.solicited())
	return success
}

// describeLink puts into a completion what the packet's link header said.
func (d *device) describeLink(e *cqe, p packet) {
	const priorityShift = 13
	if d.infiniBand() {
		be.PutUint16(e[cqeSourceLID:], p.fromLID)
		e[cqeSource] |= p.level
	} else if p.from.tagged {
		e[cqeHasTag] |= 1
		be.PutUint16(e[cqeTag:], uint16(p.level)<<priorityShift|p.from.vlan)
	}
}

// sendersSyndrome holds what the sender learns of each error at the receiver.
var sendersSyndrome = map[syndrome]syndrome{
	localLength: remoteInvalid, localProtection: remoteOperation, localOperation: remoteOperation, bindError: remoteAccess,
}

// scatterList resolves as much of a receive as size bytes need.
func (d *device) scatterList(q *qp, r receive, size uint64) (list scatter, s syndrome) {
	a := access{qpn: q.number, pd: r.pd, right: localWrite}
	for segment := range slices.Chunk(r.segments, segmentSize) {
		var ok bool
		p := parsePointer(segment)
		if p.length&inlineFlag != 0 || p.key == endOfList && p.length != 0 {
			d.Misusef("QP %#x: receive %d has the malformed segment %x", q.number, r.index, segment)
			return nil, localOperation
		}
		if size == 0 || p.key == endOfList {
			break
		}
		if p.length == 0 {
			d.Misusef("QP %#x: receive %d has a segment of length zero, which means 2 GiB", q.number, r.index)
			return nil, localOperation
		}
		n := min(size, p.length)
		if list, ok = d.translate(list, a, p.key, p.address, n); !ok {
			return nil, localProtection
		}
		size -= n
	}
	if size > 0 {
		return nil, localLength
	}
	return list, success
}

func (d *device) failReceive(q *qp, r receive, s syndrome) {
	d.countError(q, ifc.QueryQCounterOutRespCQEError, responderErrors, s)
	d.deliver(q, ifc.QPCCQNRcv, d.newCQE(q, cqeResponderError, r.index, s), nil, true)
}
