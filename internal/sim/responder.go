package sim

import (
	"encoding/binary"

	"github.com/pureverbs/pureverbs/abi"
)

// respond executes a message that was cut into packets of senderMTU bytes. It
// returns the requester's status, which is pending if no receive is posted.
func (q *queuePair) respond(m *message, senderMTU uint32) status {
	access := m.access
	if m.wr.Opcode == abi.WRFlush && m.wr.Flush().Type&abi.FlushPersistent != 0 {
		access = abi.AccessFlushPersistent
	}
	// A write takes its receive with the last packet, and shows its key in the first.
	keyFirst := access != 0 && m.length > senderMTU
	starved := m.consumes && q.recvs.ring.count() == 0
	switch {
	case q.attr.QPAccessFlags&access != access,
		(m.fetches || m.wr.Opcode == abi.WRAtomicWrite) && q.attr.MaxDestRdAtomic == 0 && q.transport != dcTarget,
		m.carries && senderMTU != q.mtu() && m.length > min(senderMTU, q.mtu()):
		return q.refuse(abi.WCStatusRemInvReqErr)
	case starved && !keyFirst:
		return pending
	case access == 0:
		return q.receive(m)
	}

	var target []byte
	// A transfer of nothing needs no key.
	if m.length > 0 || m.wr.Opcode == abi.WRFlush {
		var ok bool
		target, ok = q.remoteMemory(m.remoteKey(), access, m.iova, uint64(m.length))
		if !ok {
			if m.consumes && !keyFirst && q.transport == abi.QPTRC {
				q.completeRecv(abi.WC{Status: abi.WCStatusRemAccessErr}, m)
			}
			return q.refuse(abi.WCStatusRemAccessErr)
		}
	}
	if starved {
		return pending
	}
	if (access == abi.AccessRemoteAtomic || m.wr.Opcode == abi.WRAtomicWrite) && !isWord(target) {
		return q.refuse(abi.WCStatusRemInvReqErr)
	}
	q.operate(m, target)
	return success
}

func (m *message) remoteKey() uint32 {
	switch {
	case m.wr.Opcode == abi.WRFlush:
		return m.wr.Flush().RKey
	case m.access == abi.AccessRemoteAtomic:
		return m.wr.Atomic().RKey
	}
	return m.wr.RDMA().RKey
}

// refuse ends a reliable connection. An unreliable one just loses the message.
func (q *queuePair) refuse(reason status) status {
	if q.transport == abi.QPTRC {
		q.fault()
	}
	return reason
}

// operate applies a one-sided operation to target.
func (q *queuePair) operate(m *message, target []byte) {
	fabric := q.device.fabric
	switch {
	case m.carries:
		store(target, m.data)
		if m.consumes {
			q.completeRecv(abi.WC{Opcode: abi.WCRecvRDMAWithImm, ByteLen: m.length}, m)
		}
	case m.fetches:
		if isWord(target) {
			binary.NativeEndian.PutUint64(fabric.word[:], fetchWord(target, m.wr))
			target = fabric.word[:]
		}
		fabric.remote[0] = target
		m.data = fabric.remote[:1]
	}
}

// receive puts a send into the oldest receive, which must exist.
func (q *queuePair) receive(m *message) status {
	wqe, sges := split[abi.RxeRecvWQE](q.recvs.ring.head())
	length := uint32(len(m.header)) + m.length
	var buffer buffers
	ok := wqe.DMA.NumSGE <= q.recvs.maxSGE
	if ok {
		buffer, ok = q.recvs.domain.resolve(&q.device.fabric.remote, &wqe.DMA, sges, abi.AccessLocalWrite, length)
	}
	if !ok {
		q.completeRecv(abi.WC{Status: abi.WCStatusLocQPOpErr}, m)
		q.fault()
		return abi.WCStatusRemOpErr
	}
	buffer.write(m.header)
	buffer.fill(m.data)

	wc := abi.WC{Opcode: abi.WCRecv, ByteLen: length, SrcQP: m.sourceQPN}
	if m.wr.Opcode == abi.WRSendWithInv {
		wc.WCFlags, wc.ImmData = abi.WCWithInv, m.wr.ImmData
		if !q.device.invalidate(*m.wr.InvalidateRKey()) { // rxe tells only the receiver
			wc = abi.WC{Status: abi.WCStatusRemInvReqErr}
			q.fault()
		}
	}
	q.completeRecv(wc, m)
	return success
}

// completeRecv retires the oldest receive.
func (q *queuePair) completeRecv(wc abi.WC, m *message) {
	wqe, _ := split[abi.RxeRecvWQE](q.recvs.ring.head())
	wc.WRID, wc.QPNum = wqe.WRID, q.number
	if wc.Status == success {
		q.device.counters[completedRecvs]++
		wc.WCFlags, wc.PortNum = wc.WCFlags|abi.WCGRH, portNumber
		if m.immediate {
			wc.WCFlags, wc.ImmData = wc.WCFlags|abi.WCWithImm, m.wr.ImmData
		}
	}
	q.recvs.ring.pop()
	if q.shared != nil {
		q.shared.checkLimit()
	}
	if !q.recvCQ.post(&wc, m.wr.SendFlags&abi.SendSolicited != 0) {
		q.fault()
	}
}
