package sequences

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// region returns an open region of a PD, with all rights, and makes one if need be. It returns nil if that fails.
func (r *run) region(p *pd) *mr {
	fits := func(m *mr) bool { return !m.closed() && m.pd == p && m.access == fullAccess }
	if !slices.ContainsFunc(r.mrs, fits) {
		r.newMR()
	}
	return choose(r, r.mrs, fits)
}

func (m *mr) slot(number, length int) work.SGE {
	return m.real.Slice(number*slotSize, number*slotSize+length)
}

// judgePost checks a post whose first accepted requests are sound, and whose next, if any, has the refusals.
func (r *run) judgePost(call string, posted int, err error, accepted int, refusals []refusal) {
	r.t.Helper()
	if r.judge(call, err, refusals...); posted != accepted {
		r.fatalf("it posted %d requests, not %d", posted, accepted)
	}
}

func (r *run) postReceives() {
	if q := pick(r, r.qps); q != nil {
		r.postReceivesFor(q)
	}
}

func (r *run) postReceivesFor(q *qp) {
	region := r.region(q.pd)
	if region == nil {
		return
	}
	post, owner, queue := q.real.PostRecv, q.object, &q.own
	state := []refusal{q.notIn(uverbs.StateInit, uverbs.StateReadyToSend, uverbs.StateError), invalid(q.srq != nil)}
	if q.srq != nil && !r.oneIn(8) {
		post, owner, queue, state = q.srq.real.PostRecv, q.srq.object, &q.srq.receives, nil
	}
	var (
		requests []work.Recv
		refusals []refusal
		accepted int
	)
	for range 1 + r.IntN(depth) {
		id := r.newID()
		slot := firstRecvSlot + int(id%depth)
		request := work.Recv{ID: id, Local: []work.SGE{region.slot(slot, slotSize)}}
		if r.oneIn(20) {
			request.Local = slices.Repeat(request.Local, maxSGE+1)
		}
		if requests = append(requests, request); refused(refusals) {
			continue
		}
		if refusals = append([]refusal{closed(owner), full(len(*queue) == depth), invalid(len(request.Local) > maxSGE)}, state...); !refused(refusals) {
			*queue = append(*queue, receive{id, region, slot * slotSize})
			accepted++
		}
	}
	posted, err := post(requests...)
	if r.judgePost(fmt.Sprintf("%v.PostRecv of %d in %v", owner, len(requests), region), posted, err, accepted, refusals); q.state == uverbs.StateError && !q.closed() {
		q.fail()
	}
}

// A batch is the requests of one post. Until one is refused, it applies each to the model.
type batch struct {
	*run
	q        *qp
	requests []work.Send
	refusals []refusal
	accepted int
	// unsignaled counts the accepted requests since the last signalled one.
	unsignaled int
}

// add appends a request, and reports whether the device is to get it.
func (b *batch) add(request work.Send, own ...refusal) bool {
	if b.requests = append(b.requests, request); refused(b.refusals) {
		return false
	}
	silent := request.Flags&work.Unsignaled != 0
	b.refusals = append([]refusal{
		closed(b.q.object), b.q.notIn(uverbs.StateReadyToSend, uverbs.StateError),
		full(b.accepted == depth), {silent && b.unsignaled == depth-1, uverbs.ErrUnsignaled},
	}, own...)
	if refused(b.refusals) {
		return false
	}
	if b.accepted, b.unsignaled = b.accepted+1, b.unsignaled+1; !silent {
		b.unsignaled = 0
	}
	return true
}

func (b *batch) post() {
	b.t.Helper()
	call := b.q.name + ".PostSend"
	for _, request := range b.requests {
		call += fmt.Sprintf(" [%d %v %v %x %d]", request.ID, request.Op, request.Local, request.Flags, len(request.Inline))
	}
	posted, err := b.q.real.PostSend(b.requests...)
	b.judgePost(call, posted, err, b.accepted, b.refusals)
}

func (b *batch) succeeds(request work.Send, length int) {
	if request.Flags&work.Unsignaled == 0 {
		b.q.completes(work.Completion{ID: request.ID, Op: request.Op, Len: uint32(length)})
	}
}

// nextReceive reports whether a message to q would find room.
func (q *qp) nextReceive() bool {
	queue := *q.receives()
	return len(queue) > 0 && !queue[0].region.closed()
}

// take uses up q's next receive for a request, and returns its memory.
func (q *qp) take(request work.Send, length int) (model, actual []byte) {
	queue := q.receives()
	rcv := (*queue)[0]
	*queue = (*queue)[1:]
	c := work.Completion{ID: rcv.id, Op: work.OpRecv, Len: uint32(length)}
	if request.Op == work.OpWriteImm {
		c.Op = work.OpRecvWrite
	}
	if request.Op == work.OpSendImm || request.Op == work.OpWriteImm {
		c.Imm, c.HasImm = request.Imm, true
	}
	q.completes(c)
	return rcv.region.bytes[rcv.offset:], rcv.region.real.Bytes()[rcv.offset:]
}

// postBatch posts requests that succeed or are refused, to a peer that answers.
func (r *run) postBatch() {
	q := choose(r, r.qps, (*qp).answered)
	if q == nil {
		r.connect()
		return
	}
	local, remote := r.region(q.pd), r.region(q.peer.pd)
	if local == nil || remote == nil {
		return
	}
	b := &batch{run: r, q: q}
	flags := oneOf(r, []work.Flags{0}, []work.Flags{0, work.Unsignaled, work.Solicited}, []work.Flags{work.Unsignaled})
	for i := range 1 + r.IntN(longestBatch) {
		if r.oneIn(15) {
			b.addMalformed(local, remote)
		} else {
			op := oneOf(r, work.OpSend, work.OpSendImm, work.OpWriteImm, work.OpWrite, work.OpRead, work.OpFetchAdd, work.OpCompareSwap)
			b.addTransfer(op, local, remote, firstSendSlot+i, oneOf(r, flags...))
		}
	}
	if b.post(); b.unsignaled == 0 {
		return
	}
	// Only a later completion shows that unsignalled requests are over.
	r.settleSends(q)
	r.postAlone(q, work.Send{Op: work.OpWrite})
}

// postAlone posts a sound request without Local, and waits for its success.
func (r *run) postAlone(q *qp, request work.Send) {
	b := &batch{run: r, q: q}
	request.ID = r.newID()
	b.add(request)
	b.succeeds(request, len(request.Inline))
	b.post()
	r.settleSends(q)
}

// settleSends makes room in q's send queue.
func (r *run) settleSends(q *qp) {
	for slices.ContainsFunc(q.sendCQ.due, func(c work.Completion) bool { return !c.Op.IsRecv() }) {
		r.await(q.sendCQ)
	}
}

func (b *batch) addTransfer(op work.Op, local, remote *mr, slot int, flags work.Flags) {
	peer, length, at := b.q.peer, oneOf(b.run, 0, 1, maxInline, 100, slotSize), slot*slotSize
	if !peer.nextReceive() && (op == work.OpSend || op == work.OpSendImm || op == work.OpWriteImm) {
		op = work.OpWrite
	}
	request := work.Send{ID: b.newID(), Op: op, Flags: flags, Imm: b.Uint32(), Remote: remote.real.Remote().Slice(at, at+slotSize)}
	data := local.bytes[:length]
	switch request.Local = []work.SGE{local.slot(sourceSlot, length)}; {
	case op == work.OpRead:
		request.Local[0], request.Remote = local.slot(slot, length), remote.real.Remote()
	case op == work.OpFetchAdd, op == work.OpCompareSwap:
		length = 8
		request.Local[0], request.Remote = local.slot(slot, length), remote.real.Remote().Slice(wordSlot*slotSize, regionSize)
		request.Add, request.Swap = b.Uint64(), b.Uint64()
		request.Compare = oneOf(b.run, 0, binary.NativeEndian.Uint64(remote.bytes[wordSlot*slotSize:]))
	case length <= maxInline && b.oneIn(2):
		request.Local, request.Inline = nil, data
	case length > 1 && b.oneIn(2):
		request.Local = []work.SGE{local.real.Slice(0, 1), local.real.Slice(1, length)}
	}
	if op == work.OpSend || op == work.OpSendImm {
		request.Remote = work.Remote{}
	}
	if !b.add(request) {
		return
	}
	b.succeeds(request, length)
	switch word := remote.bytes[wordSlot*slotSize:][:8]; op {
	case work.OpSend, work.OpSendImm:
		room, _ := peer.take(request, length)
		copy(room, data)
	case work.OpWriteImm:
		peer.take(request, length)
		copy(remote.bytes[at:], data)
	case work.OpWrite:
		copy(remote.bytes[at:], data)
	case work.OpRead:
		copy(local.bytes[at:], remote.bytes[:length])
	default:
		old := binary.NativeEndian.Uint64(word)
		if copy(local.bytes[at:], word); op == work.OpFetchAdd {
			binary.NativeEndian.PutUint64(word, old+request.Add)
		} else if old == request.Compare {
			binary.NativeEndian.PutUint64(word, request.Swap)
		}
	}
}

func (b *batch) addMalformed(local, remote *mr) {
	word, all := []work.SGE{local.slot(sourceSlot, 8)}, remote.real.Remote()
	request := oneOf(b.run,
		work.Send{Op: work.OpWrite, Remote: all, Local: slices.Repeat(word, maxSGE+1)},
		work.Send{Op: work.OpWrite, Remote: all, Inline: make([]byte, maxInline+1)},
		work.Send{Op: work.OpWrite, Remote: all, Local: word, Inline: []byte{1}},
		work.Send{Op: work.OpWrite, Remote: all.Slice(0, 7), Local: word},
		work.Send{Op: work.OpRead, Remote: all, Local: []work.SGE{local.real.Slice(0, regionSize+1)}},
		work.Send{Op: work.OpFetchAdd, Remote: all.Slice(4, 12), Local: word},
		work.Send{Op: work.OpSend, Flags: 0x80},
		work.Send{Op: work.OpRecv},
		work.Send{Op: work.OpInvalidate})
	if request.Op == work.OpInvalidate && b.q.windows {
		request.Op = work.OpBind // that no window made
	}
	b.add(request, invalid(request.Op != work.OpInvalidate), unsupported(request.Op == work.OpInvalidate))
}

// postDoomed posts a request that fails, for one of several causes.
func (r *run) postDoomed() {
	q := choose(r, r.qps, (*qp).answered)
	if q == nil {
		return
	}
	local, remote := r.region(q.pd), r.region(q.peer.pd)
	foreign := choose(r, r.mrs, func(m *mr) bool { return !m.closed() && m.pd != q.pd })
	forbidden := choose(r, r.mrs, func(m *mr) bool { return !m.closed() && (m.pd != q.peer.pd || m.access&uverbs.RemoteWrite == 0) })
	switch {
	case local != nil && remote != nil && r.oneIn(2):
		wrongKey, outside := local.slot(sourceSlot, 8), local.slot(sourceSlot, 8)
		wrongKey.Key, outside.Addr = wrongKey.Key^0x55, outside.Addr+regionSize-7
		bad := []work.SGE{wrongKey, outside}
		if foreign != nil {
			bad = append(bad, foreign.slot(sourceSlot, 8))
		}
		r.doom(q, work.Send{Op: work.OpWrite, Local: []work.SGE{oneOf(r, bad...)}, Remote: remote.real.Remote()}, work.StatusLocalProtection)
	case forbidden != nil:
		r.doom(q, work.Send{Op: work.OpWrite, Inline: []byte{1}, Remote: forbidden.real.Remote()}, work.StatusRemoteAccess)
	case len(*q.peer.receives()) == 0:
		r.doom(q, work.Send{Inline: []byte{1}}, work.StatusRNRRetryExceeded)
	}
}

// doom posts a request that ends with status, and some that must then be flushed without effect.
func (r *run) doom(q *qp, request work.Send, status work.Status) {
	local := r.region(q.pd)
	b := &batch{run: r, q: q}
	request.ID = r.newID()
	b.add(request)
	q.completes(work.Completion{ID: request.ID, Op: request.Op, Status: status})
	if local != nil {
		b.addFlushed(local)
	}
	b.post()
	q.fail()
	if status == work.StatusRemoteAccess {
		q.peer.fail()
	}
	r.settleSends(q)
	r.drain(q.peer)
}

// addFlushed adds writes that must never run. The last is signalled, or the run of unsignalled ones would outlast the step.
func (b *batch) addFlushed(region *mr) {
	for left := b.IntN(depth - 1); left >= 0; left-- {
		request := work.Send{ID: b.newID(), Op: work.OpWrite, Inline: []byte("never"), Remote: region.real.Remote()}
		if left > 0 && b.oneIn(2) {
			request.Flags = work.Unsignaled
		}
		if b.add(request, unsupported(b.q.transport == uverbs.UD)) {
			b.q.completes(work.Completion{ID: request.ID, Op: request.Op, Status: work.StatusFlushed})
		}
	}
}

// postUnconnected posts to a queue pair that is closed, not ready yet, or has failed.
func (r *run) postUnconnected() {
	q := choose(r, r.qps, func(q *qp) bool { return q.closed() || q.state != uverbs.StateReadyToSend })
	if region := pick(r, r.mrs); q != nil && region != nil {
		b := &batch{run: r, q: q}
		b.addFlushed(region)
		b.post()
	}
}

// postUnreliable posts on UC. Only a receive shows that messages have arrived, so the last takes one.
func (r *run) postUnreliable() {
	q := choose(r, r.qps, func(q *qp) bool { return q.transport == uverbs.UC && q.linked() })
	if q == nil {
		r.connectSome(uverbs.UC)
		return
	}
	r.postReceivesFor(q.peer)
	local, remote := r.region(q.pd), r.region(q.peer.pd)
	if local == nil || remote == nil || !q.peer.nextReceive() {
		return
	}
	b := &batch{run: r, q: q}
	if r.oneIn(2) {
		b.addTransfer(work.OpWrite, local, remote, firstSendSlot, oneOf(r, 0, work.Unsignaled))
	}
	b.addTransfer(oneOf(r, work.OpSend, work.OpSendImm, work.OpWriteImm), local, remote, firstSendSlot+1, 0)
	if r.oneIn(3) {
		b.add(work.Send{Op: oneOf(r, work.OpRead, work.OpFetchAdd), Local: []work.SGE{local.slot(wordSlot, 8)}, Remote: remote.real.Remote()}, unsupported(true))
	}
	b.post()
	r.seen["messages on UC"]++
}

// postDatagram has a queue pair send to itself.
func (r *run) postDatagram() {
	q := choose(r, r.qps, func(q *qp) bool {
		return q.transport == uverbs.UD && q.state == uverbs.StateReadyToSend && q.nextReceive()
	})
	handle := pick(r, r.ahs)
	if q == nil || handle == nil {
		return
	}
	request := work.Send{ID: r.newID(), Inline: binary.BigEndian.AppendUint64(nil, r.Uint64()), Dest: handle.real.Dest(q.real.Number(), uverbs.DefaultQKey)}
	b := &batch{run: r, q: q}
	accepted := b.add(request, invalid(handle.closed() || handle.pd != q.pd))
	if b.post(); !accepted {
		return
	}
	b.succeeds(request, len(request.Inline))
	model, actual := q.take(request, uverbs.DatagramHeaderSize+len(request.Inline))
	r.collect()
	copy(model, actual[:uverbs.DatagramHeaderSize]) // devices fill the header differently
	copy(model[uverbs.DatagramHeaderSize:], request.Inline)
}
