package efa

import (
	"slices"
	"time"
)

const (
	packetBytes  = 8192 // of a read or write
	udHeader     = 40
	jitter       = time.Millisecond // the longest delay of a packet
	rnrPause     = 2 * time.Millisecond
	silencePause = 200 * time.Millisecond
)

// answer ends a request with the responder's verdict. UD has none, and always succeeds.
func (r *request) answer(result status) {
	switch {
	case !r.from.reliable:
		r.finish(success)
	case result == unreachable:
		r.after(silencePause, func() { r.finish(result) })
	default:
		r.hop(jitter/4, func() { r.finish(result) })
	}
}

// route checks a packet's local end and finds its destination. It returns nil
// if the request has ended. Keys and handles are looked up anew for each packet.
func (r *request) route() *qp {
	q, access := r.from, byte(0)
	if r.operation() == opRead {
		access = localWrite
	}
	switch {
	case r.over:
		return nil
	case r.handle == nil || r.handle.pd != q.pd:
		r.finish(badAH)
		return nil
	case r.handle.users == 0:
		r.finish(flushed)
		return nil
	case !q.allows(access, r.local...):
		r.finish(badLocalKey)
		return nil
	}
	d := r.reach(q.device, r.handle.gid)
	if d == nil {
		r.answer(unreachable)
		return nil
	}
	to := d.qps[r.QP]
	if to == nil || to.state < stateRTR || to.state == stateError || to.reliable != q.reliable || to.qkey != r.QKey {
		d.stats.packets.Dropped++
		r.answer(badDestination)
		return nil
	}
	return to
}

// take returns the destination's oldest receive. Without one, it arranges a retry or ends the request.
func (r *request) take(to *qp, retry func()) (p posted, found bool) {
	if len(to.receives) > 0 {
		p, to.receives = to.receives[0], to.receives[1:]
		return p, true
	}
	to.device.stats.packets.Dropped++
	if limit := r.from.rnrRetry; r.from.reliable && (limit == retryForever || r.retries < limit) {
		r.retries++
		r.after(rnrPause, retry)
	} else {
		r.answer(notReady)
	}
	return p, false
}

// arrive writes the destination's completion, after a delay of its own, and then answers.
func (r *request) arrive(to *qp, e cqe, result status) {
	e.SourceQP, e.Flags = r.from.number, e.Flags|r.operation()<<cqeOperationShift
	if r.hasImmediate() {
		e.Immediate, e.Flags = r.Immediate, e.Flags|cqeImmediate
	}
	e.AH = to.device.findAH(to.pd, r.from.device.gid)
	if e.AH == noAH && to.cqs[receiveQueue].withSource {
		e.Extra = r.from.device.gid
	}
	life := to.life
	r.hop(jitter/4, func() {
		if to.life == life {
			to.complete(receiveQueue, e)
		}
		r.answer(result)
	})
}

// send reads its data only now, so a buffer that is reused before its completion shows.
func (r *request) send() {
	to := r.route()
	if to == nil {
		return
	}
	p, found := r.take(to, r.send)
	if !found {
		return
	}
	skip := 0
	if !to.reliable {
		skip = udHeader
	}
	switch length := skip + int(r.length); {
	case uint64(length) > total(p.spans):
		r.arrive(to, cqe{ID: p.id, Status: badLength}, badRemoteLength)
	case length > 0 && !to.allows(localWrite, p.spans...):
		r.arrive(to, cqe{ID: p.id, Status: badLocalKey}, badResponse)
	default:
		data := r.from.device.gather(r.local...)
		if r.inline() {
			data = r.Data[:r.length]
		}
		if length > 0 {
			to.device.scatter(data, skip, p.spans...)
		}
		countPacket(r.from.device, to.device, len(data))
		to.device.stats.messages.Received++
		to.device.stats.messages.ReceivedBytes += uint64(len(data))
		r.arrive(to, cqe{ID: p.id, Length: uint16(length)}, success)
	}
}

// transfer runs a read or write. Its packets land in random order, in up to 8 bursts.
func (r *request) transfer() {
	packets := r.random.Perm(max(1, int((r.length+packetBytes-1)/packetBytes)))
	if r.Lockstep {
		slices.Sort(packets)
	}
	left, failed := len(packets), false
	for burst := range slices.Chunk(packets, (len(packets)+7)/8) {
		r.hop(jitter, func() {
			for _, i := range burst {
				failed = failed || !r.packet(uint32(i)*packetBytes)
				if failed {
					return
				}
			}
			left -= len(burst)
			if left == 0 {
				r.landed()
			}
		})
	}
}

func (r *request) packet(offset uint32) bool {
	to, access := r.route(), byte(remoteWrite)
	if r.operation() == opRead {
		access = remoteRead
	}
	switch {
	case to == nil:
	case to.device.findAH(to.pd, r.from.device.gid) == noAH:
		r.answer(unknownPeer)
	case r.hasImmediate() && to.unsolicited != r.from.unsolicited:
		r.answer(featureMismatch)
	case !to.allows(access, r.remote):
		r.answer(badRemoteKey)
	default:
		n := min(packetBytes, r.length-offset)
		from, source, into, target := r.from.device, r.local[0], to.device, r.remote
		if r.operation() == opRead {
			from, source, into, target = into, target, from, source
		}
		into.scatter(from.gather(source.part(offset, n)), 0, target.part(offset, n))
		countPacket(from, into, int(n))
		to.device.stats.rdma[r.operation()].ServedBytes += uint64(n)
		return true
	}
	return false
}

// landed follows the last packet of a read or write.
func (r *request) landed() {
	if !r.hasImmediate() {
		r.answer(success)
		return
	}
	to := r.route()
	if to == nil {
		return
	}
	e := cqe{Length: uint16(r.length)}
	le.PutUint16(e.Extra[:], uint16(r.length>>16))
	if to.unsolicited {
		e.Flags = cqeUnsolicited
	} else {
		p, found := r.take(to, r.landed)
		if !found {
			return
		}
		e.ID = p.id
	}
	r.arrive(to, e, success)
}
