package efa

import (
	"bytes"
	"slices"
)

// queueWrite stores part of a request in a send queue, which is the device's own memory.
func (d *device) queueWrite(offset uint64, data []byte) {
	q, at := d.qps[uint16(offset/maxRingBytes)], int(offset%maxRingBytes)
	if q != nil {
		at -= q.ringOffset()
	}
	if q == nil || at < 0 || at >= len(q.ring) || len(data) != 8 || at%8 != 0 {
		d.Misusef("%v: write of %d bytes at %#x is not an aligned word of a send queue", d, len(data), offset)
		return
	}
	slot, word := &q.written[at/requestBytes], byte(1)<<(at%requestBytes/8)
	if *slot&word != 0 {
		d.Misusef("%v: the word at %#x is written twice", q, at)
	}
	*slot |= word
	copy(q.ring[at:], data)
}

func (q *qp) sendDoorbell(v uint32) {
	if r := q.recording; r != nil {
		r.SendDoorbells = append(r.SendDoorbells, v)
	}
	end, depth := uint16(v), len(q.written)
	if n := int(end - q.sendIndex); n > maxBatch || n >= depth {
		q.device.Misusef("%v: one doorbell for %d requests", q, n)
		if n > depth {
			return
		}
	}
	for ; q.sendIndex != end; q.sendIndex++ {
		slot := int(q.sendIndex) % depth
		if q.written[slot] != 0xff {
			q.device.Misusef("%v: request %d is rung with only the words %08b written", q, q.sendIndex, q.written[slot])
		}
		q.written[slot] = 0
		raw := q.ring[slot*requestBytes:][:requestBytes]
		if r := q.recording; r != nil {
			r.Sends = append(r.Sends, bytes.Clone(raw))
		}
		w := unpack[wqe](raw)
		// libefa keeps its phase across a reset, so the check ends there.
		if !q.wasReset && w.Control2&1 != byte(int(q.sendIndex)/depth&1) {
			q.device.Misusef("%v: request %d has the wrong phase", q, q.sendIndex)
		}
		if len(q.sends) >= depth {
			q.device.Misusef("%v: more requests in flight than the send queue holds", q)
		}
		q.start(w)
	}
}

// A descriptor is one element of a receive.
type descriptor struct {
	Address    uint64
	ID, Length uint16
	Key        uint32 // and at the top, the flags first and last
}

const descriptorBytes = 16

// posted is a receive that waits for a message.
type posted struct {
	id    uint16
	spans []span
}

func (q *qp) receiveDoorbell(v uint32) {
	if r := q.recording; r != nil {
		r.ReceiveDoorbells = append(r.ReceiveDoorbells, v)
	}
	end := uint16(v)
	waiting := int(end - q.receiveIndex)
	if waiting == 0 { // libefa also rings after a request that it refused
		return
	}
	for _, p := range q.receives {
		waiting += len(p.spans)
	}
	if q.state == stateReset || waiting > int(q.receiveDepth) {
		q.device.Misusef("%v: receive doorbell for %d descriptors of %d, in state %d", q, waiting, q.receiveDepth, q.state)
		return
	}
	var p posted
	for ; q.receiveIndex != end; q.receiveIndex++ {
		raw := q.device.dma(q.receiveBase+uint64(uint32(q.receiveIndex)%q.receiveDepth)*descriptorBytes, descriptorBytes)
		if r := q.recording; r != nil {
			r.Receives = append(r.Receives, bytes.Clone(raw))
		}
		r := unpack[descriptor](raw)
		first, last := r.Key>>30&1 != 0, r.Key>>31 != 0
		if first != (p.spans == nil) || r.Key>>24&63 != 0 || len(p.spans) == maxRecvSGEs {
			q.device.Misusef("%v: bad receive descriptor %d: %+v", q, q.receiveIndex, r)
		}
		if first {
			p.id = r.ID
		}
		p.spans = append(p.spans, span{r.Address, uint32(r.Length), r.Key & keyMask})
		if last {
			q.receives, p = append(q.receives, p), posted{}
		}
	}
	if p.spans != nil {
		q.device.Misusef("%v: receive doorbell in the middle of a request", q)
	}
	if q.state == stateError {
		q.flush()
	}
}

// flush completes what the QP's state no longer allows to run.
func (q *qp) flush() {
	for _, r := range slices.Clone(q.sends) {
		r.finish(flushed)
	}
	if q.state == stateError {
		for _, p := range q.receives {
			q.complete(receiveQueue, cqe{ID: p.id, Status: flushed})
		}
		q.receives = nil
	}
}
