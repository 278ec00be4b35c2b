//go:build system && cgo && linux

package main

import (
	"errors"
	"fmt"
	"math/bits"
	"unsafe"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/work"
)

// An rxeDevice is the kernel's end of Soft-RoCE's rings, which it sizes as Linux does.
type rxeDevice struct {
	machine                    *machine
	sendRing, recvRing, cqRing rxeRing
	// ids are the labels of the first lap's requests. Completions are written
	// ahead, so take sees to it that every lap has the same.
	ids []uint64
}

type rxeRing struct{ *abi.RxeQueueBuf }

func (r rxeRing) slot(index uint32) unsafe.Pointer {
	return unsafe.Add(unsafe.Pointer(r.RxeQueueBuf), unsafe.Sizeof(*r.RxeQueueBuf)+uintptr(index&r.IndexMask)<<r.Log2ElemSize)
}

func (r rxeRing) count() uint32 { return (r.ProducerIndex - r.ConsumerIndex) & r.IndexMask }

func (d *rxeDevice) newRing(ring *rxeRing, info *abi.MMInfo, count uint32, entrySize uintptr) error {
	mask, shift := uint32(1)<<bits.Len32(count)-1, uint32(bits.Len(uint(entrySize-1)))
	memory, offset, err := d.machine.offer(int(unsafe.Sizeof(abi.RxeQueueBuf{})) + int(mask+1)<<shift)
	if err == nil {
		ring.RxeQueueBuf = (*abi.RxeQueueBuf)(unsafe.Pointer(&memory[0]))
		ring.IndexMask, ring.Log2ElemSize, info.Offset, info.Size = mask, shift, offset, uint32(len(memory))
	}
	return err
}

func (d *rxeDevice) answer(r request) (err error) {
	const sgeSize = unsafe.Sizeof(abi.RxeSGE{})
	switch r.method() {
	case method{abi.ObjectCQ, abi.MethodCQCreate}:
		var resp abi.RxeCreateCQResp
		err = d.newRing(&d.cqRing, &resp.MI, read[uint32](r, abi.AttrCreateCQCQE), unsafe.Sizeof(abi.WC{}))
		reply(r, abi.AttrUHWOut, resp)
	case method{abi.ObjectQP, abi.MethodQPCreate}:
		var resp abi.RxeCreateQPResp
		caps := read[abi.QPCap](r, abi.AttrCreateQPCap)
		payload := max(uintptr(caps.MaxSendSGE)*sgeSize, uintptr(caps.MaxInlineData))
		err = errors.Join(
			d.newRing(&d.sendRing, &resp.SQMI, caps.MaxSendWR, unsafe.Sizeof(abi.RxeSendWQE{})+payload),
			d.newRing(&d.recvRing, &resp.RQMI, caps.MaxRecvWR, unsafe.Sizeof(abi.RxeRecvWQE{})+uintptr(caps.MaxRecvSGE)*sgeSize))
		reply(r, abi.AttrUHWOut, resp)
	}
	return err
}

func (d *rxeDevice) ringOf(w workload) rxeRing {
	if w.receives() {
		return d.recvRing
	}
	return d.sendRing
}

func (d *rxeDevice) announced(w workload) error {
	if count := d.ringOf(w).count(); count != lapRequests {
		return fmt.Errorf("the ring holds %d requests, want %d", count, lapRequests)
	}
	return nil
}

func (d *rxeDevice) take(w workload, i int) (q wqe, err error) {
	ring := d.ringOf(w)
	slot := ring.slot(ring.ConsumerIndex)
	ring.ConsumerIndex = (ring.ConsumerIndex + 1) & ring.IndexMask
	var id uint64
	if w.receives() {
		id = takeRxeRecv((*abi.RxeRecvWQE)(slot), &q)
	} else {
		id, err = takeRxeSend((*abi.RxeSendWQE)(slot), w.op, &q)
	}
	if i == len(d.ids) {
		d.ids = append(d.ids, id)
	}
	if id != d.ids[i] {
		return q, fmt.Errorf("it has the label %#x, but its completion had %#x", id, d.ids[i])
	}
	return q, err
}

var rxeOpcodes = [...]struct{ request, completion uint32 }{
	work.OpWrite: {abi.WRRDMAWrite, abi.WCRDMAWrite}, work.OpSend: {abi.WRSend, abi.WCSend}, work.OpRecv: {completion: abi.WCRecv},
}

// used is what the kernel leaves of a request's progress, which the next one must reset.
var used = abi.RxeDMAInfo{CurSGE: 1, SGEOffset: 1}

func takeRxeSend(raw *abi.RxeSendWQE, op work.Op, q *wqe) (id uint64, err error) {
	*q = wqe{op: op, signalled: raw.WR.SendFlags&abi.SendSignaled != 0}
	if op == work.OpWrite {
		q.remoteAddress, q.remoteKey = raw.WR.RDMA().RemoteAddr, raw.WR.RDMA().RKey
	}
	// With a state, the kernel would take the request for one that it has begun.
	if raw.State != 0 || raw.WR.Opcode != rxeOpcodes[op].request || raw.WR.SendFlags&^(abi.SendSignaled|abi.SendInline) != 0 ||
		op == work.OpWrite && raw.IOVA != q.remoteAddress {
		err = fmt.Errorf("it has the state %d, the opcode %d, the flags %#x and the address %#x", raw.State, raw.WR.Opcode, raw.WR.SendFlags, raw.IOVA)
	}
	q.takeData(&raw.DMA, raw.WR.SendFlags&abi.SendInline != 0)
	id, raw.State, raw.IOVA = raw.WR.WRID, 1, 0
	raw.WR.WRID, raw.WR.SendFlags, *raw.WR.RDMA() = ^id, 0, abi.RxeSendWRRDMA{}
	return id, err
}

func takeRxeRecv(raw *abi.RxeRecvWQE, q *wqe) (id uint64) {
	*q = wqe{op: work.OpRecv, signalled: true}
	q.takeData(&raw.DMA, false)
	id, raw.WRID = raw.WRID, ^raw.WRID
	return id
}

// takeData leaves the length 0 unless the kernel would start at the first byte.
func (q *wqe) takeData(dma *abi.RxeDMAInfo, inline bool) {
	payload := unsafe.Add(unsafe.Pointer(dma), unsafe.Sizeof(*dma))
	if inline {
		data := unsafe.Slice((*byte)(payload), min(dma.Length, mostInline))
		copy(q.inline[:], data)
		clear(data)
	} else {
		list := unsafe.Slice((*abi.RxeSGE)(payload), min(dma.NumSGE, mostSGEs))
		for i, sge := range list {
			q.sges[i] = work.SGE{Addr: sge.Addr, Len: sge.Length, Key: sge.LKey}
		}
		clear(list)
	}
	if dma.Resid == dma.Length && dma.CurSGE == 0 && dma.SGEOffset == 0 {
		q.length = dma.Length
	}
	*dma = used
}

func (d *rxeDevice) complete(w workload) error {
	ring := d.cqRing
	if ring.count() != 0 {
		return fmt.Errorf("%d completions were left in the ring", ring.count())
	}
	opcode := rxeOpcodes[w.op].completion
	for i, id := range d.ids {
		if !w.signalled(i) {
			continue
		}
		*(*abi.WC)(ring.slot(ring.ProducerIndex)) = abi.WC{WRID: id, Opcode: opcode, ByteLen: uint32(w.length), QPNum: queuePair}
		ring.ProducerIndex = (ring.ProducerIndex + 1) & ring.IndexMask
	}
	return nil
}
