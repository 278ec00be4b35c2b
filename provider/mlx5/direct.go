package mlx5

import (
	"unsafe"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/work"
)

var errDirect = fault.Explain(fault.ErrState, "mlx5dv has taken over this queue; post and poll through it, or use another queue")

// Direct is a send queue and its CQ in the hands of package mlx5dv.
type Direct struct {
	SendRing, CQRing     []byte
	SendRecord, CQRecord *uint32
	Register             unsafe.Pointer
	NextHalf             *uintptr
	HalfSize, EntrySize  int
	Head                 uint32 // of the send ring, at the take-over

	qp        *QP
	cq        CQ     // a copy that still has the ring
	maxBlocks uint32 // of a request within the rules
	// encoder writes into the ring as qp would have, but nobody reads its ledger, or the record and register in unread.
	encoder QP
	unread  struct {
		record   abi.BE32
		register uint64
	}
}

// TakeOver ends posting sends to q and polling its send CQ.
func (q *QP) TakeOver() (*Direct, error) {
	cq := q.sendCQ
	switch {
	case q.direct:
		return nil, errDirect
	case q.sends.Service.Target || q.sends.Service.SendOnly:
		return nil, fault.Unsupported("the queues of DC cannot be taken over; use PostSend")
	case cq.users.Load() != 1:
		return nil, fault.Invalid("other queues complete on the send CQ, and nothing could poll for them; give the queue pair a SendCQ that is not its RecvCQ, nor another's")
	case q.sends.Pending() != 0:
		return nil, fault.Explain(fault.ErrState, "%d sends are pending; poll their completions first", q.sends.Pending())
	}
	ring := &q.sendRing
	d := &Direct{
		SendRing: ring.bytes(), SendRecord: (*uint32)(ring.counter), Head: ring.head,
		Register: ring.register.base, NextHalf: &ring.register.offset, HalfSize: int(ring.register.halfSize),
		CQRing: cq.memory[:cq.ring.size], CQRecord: (*uint32)(&cq.record[recordConsumer]),
		EntrySize: int(cq.ring.stride),
		qp:        q, cq: CQ{ring: cq.ring, consumer: cq.consumer, object: cq.object},
	}
	d.maxBlocks = blocksOf(largestWQE(&q.sends.SendRules))
	d.encoder.sendRing = *ring
	d.encoder.sendRing.counter, d.encoder.sendRing.register = &d.unread.record, register{base: unsafe.Pointer(&d.unread.register)}
	d.encoder.sendRing.flags, d.encoder.datagram = 0, q.datagram
	d.encoder.sends.Init(q.sends.SendRules, 1)
	d.encoder.sends.Depth = 2 // so that one request may be unsignalled
	// A queue of one is never roomy, so PostSend looks at direct only where it looks closer anyway.
	q.direct, cq.direct, q.sends.Depth = true, true, 1
	// Poll gets a ring that stays empty, and so needs no check of its own.
	cq.ring = newCQRing(make([]byte, cqeSize), 1, cqeSize, cq.consumer)
	return d, nil
}

// Write checks r and writes its WQE at block number head. It returns the WQE's blocks.
func (d *Direct) Write(head uint32, r *work.Send) (uint32, error) {
	if r.Op == work.OpBind || r.Op == work.OpInvalidate {
		return 0, fault.Unsupported("%v changes a window, so it cannot be a template; post it to another queue pair", r.Op)
	}
	if rules := d.encoder.sends.SendRules; rules.MaxMessage != d.qp.sends.MaxMessage { // it was connected since
		rules.MaxMessage = d.qp.sends.MaxMessage
		d.encoder.sends.SetRules(rules)
	}
	// The encoder would find the same fault, but only after it had overwritten a part of the old WQE.
	if _, err := d.encoder.sends.Check(r); err != nil {
		return 0, err
	}
	d.encoder.sends.Reset()
	d.encoder.sendRing.head = head
	_, err := d.encoder.PostSend(unsafe.Slice(r, 1))
	return d.encoder.sendRing.head - head, err
}

// Ring hands over the WQEs up to the one at block number last.
func (d *Direct) Ring(last uint32) {
	ring := &d.qp.sendRing
	alone := ring.counter.Host() == last&counterMask
	blocks := ring.wqe(last).blocks()
	ring.head = last + blocks
	// BlueFlame copies from behind the ring, which the program may not have written. It may even exceed the rules.
	alone = alone && blocks <= d.maxBlocks
	if alone && blocks > 1 {
		copy(ring.overhang(last, blocks))
	}
	ringSend(ring, ring.wqe(last), alone)
}

// Poll takes one completion, whose ID is the 16-bit number of its WQE's first block.
func (d *Direct) Poll(c *work.Completion) bool {
	cq := &d.cq
	// The program may have read entries itself. The record has enough bits to tell the lap.
	cq.consumer = cq.record[recordConsumer].Host()
	if !cq.ring.written(cq.consumer) {
		return false
	}
	acquireFromDevice()
	e := cq.ring.at(cq.consumer)
	*c = work.Completion{ID: uint64(e.counter()), QPN: d.qp.number, Op: e.sentOp()}
	if e.kind() != kindSent {
		e.describeError(c)
	}
	cq.consume(cq.consumer + 1)
	return true
}

// sentOp returns the operation whose opcode a send queue's completion repeats.
func (e *cqe) sentOp() work.Op {
	for op, opcode := range opcodes[:work.OpBind] {
		if uint32(opcode) == e.qpn.Host()>>24 {
			return work.Op(op)
		}
	}
	return work.OpSend
}
