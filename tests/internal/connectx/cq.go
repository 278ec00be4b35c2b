package connectx

import "github.com/pureverbs/pureverbs/tests/internal/connectx/ifc"

// A cqe is the 64 bytes that end every completion entry.
type cqe [64]byte

// Offsets in a cqe.
const (
	cqeSourceLID = 22
	cqeSource    = 24
	cqeHasTag    = 29 // in the lowest bit
	cqeTag       = 30
	cqeUserIndex = 32
	cqeImmediate = 36
	cqeByteCount = 44
	cqeTimestamp = 48
	cqeVendor    = 54 // in place of the timestamp, after an error
	cqeSyndrome  = 55
	cqeQPN       = 56 // the top byte is a request's opcode
	cqeCounter   = 60
	cqeOwnership = 63 // also the kind and the flags
)

// The kinds of completion, and the flags beside them.
const (
	cqeRequester      = 0x00
	cqeWriteImmediate = 0x10
	cqeSend           = 0x20
	cqeSendImmediate  = 0x30
	cqeSendInvalidate = 0x40
	cqeResize         = 0x50
	cqeRequesterError = 0xd0
	cqeResponderError = 0xe0

	cqeSolicited = 0x02
	cqeInline32  = 0x04
	cqeInline64  = 0x08
)

// A cqRing is the part of a CQ that resizing replaces.
type cqRing struct {
	buffer
	logSize, stride uint64
}

type cq struct {
	cqRing
	number, eq, uar, record uint64
	ignoresOverrun, overrun bool

	produced      uint32
	lastSolicited uint32 // what produced was after the last solicited entry
	lastNotified  uint32 // what produced was at the last event
	// Software steps over the marks of resizing without updating its record.
	marks, recordAtMark uint32

	armed, onlySolicited bool
	events               uint32 // fired so far; an arm carries the low two bits
}

func newCQRing(context []byte, pages []uint64) (r cqRing, ok bool) {
	r.logSize, r.stride = ifc.CQCLogCQSize.Get(context), 64<<min(ifc.CQCCQESz.Get(context), 1)
	r.buffer, ok = newBuffer(pages, ifc.CQCLogPageSize.Get(context), ifc.CQCPageOffset.Get(context), r.stride<<r.logSize)
	return r, ok && r.logSize <= logMaxEntries
}

func (d *device) createCQ(c *command) (result status) {
	context := ifc.CreateCQInCQContext.From(c.in)
	ring, ok := newCQRing(context, c.addresses(ifc.CreateCQInPAs))
	q := &cq{
		cqRing: ring, eq: ifc.CQCCEQNOrApuElement.Get(context), uar: ifc.CQCUARPage.Get(context),
		record: ifc.CQCDbrAddr.Get(context), ignoresOverrun: ifc.CQCOi.Get(context) != 0,
	}
	if !ok || d.eqs[q.eq] == nil || d.uars[q.uar] == nil {
		return statusBadParam
	}
	q.number, result = install(d, kindCQ, d.cqs, q, c)
	return result
}

func (d *device) destroyCQ(c *command) status {
	if q := d.cqs[c.object()]; q != nil {
		d.retire(q.uar, queueName{kindCQ, q.number})
	}
	return remove(d, kindCQ, d.cqs, c)
}

// modifyCQ resizes. Moderation is accepted and has no effect.
func (d *device) modifyCQ(c *command) status {
	const resize = 1
	q := d.cqs[c.object()]
	if q == nil {
		return statusBadResource
	} else if c.modifier() != resize {
		return statusOK
	}
	ring, ok := newCQRing(ifc.ModifyCQInCQContext.From(c.in), c.addresses(ifc.ModifyCQInPAs))
	if !ok || q.overrun {
		return statusBadParam
	}
	if d.unpolled(q) >= 1<<min(q.logSize, ring.logSize) {
		return statusCQTooSmall
	}
	// A mark ends the old ring. Software moves the entries before it to the new
	// ring, each one place further on, where the device carries on after them.
	d.writeCQE(q, &cqe{cqeOwnership: cqeResize}, nil)
	q.cqRing = ring
	q.marks++
	q.lastSolicited++
	q.lastNotified++
	return statusOK
}

// unpolled returns the number of entries that software has yet to consume.
func (d *device) unpolled(q *cq) uint32 {
	record := d.record(q.record)
	if record != q.recordAtMark {
		q.marks, q.recordAtMark = 0, record
	}
	n := (q.produced - record - q.marks) & counterMask
	if record > counterMask || n > 1<<logMaxEntries {
		d.Misusef("CQ %#x: the consumer index %#x in its record is ahead of the %#x entries written", q.number, record, q.produced)
		return 0
	}
	return n
}

// complete adds an entry, with payload if that travels inside it, and reports whether there was room.
func (d *device) complete(q *cq, e *cqe, payload []byte, solicited bool) bool {
	if !q.overrun && !q.ignoresOverrun && d.unpolled(q) >= 1<<q.logSize {
		const syndromeOverrun = 1
		q.overrun = true
		data := [12]byte{11: syndromeOverrun}
		be.PutUint32(data[:], uint32(q.number))
		d.postEvent(d.listener(eventCQError), eventCQError, data[:])
	}
	if q.overrun {
		return false
	}
	d.writeCQE(q, e, payload)
	if solicited {
		q.lastSolicited = q.produced
	}
	if q.armed && (solicited || !q.onlySolicited) {
		d.fire(q)
	}
	return true
}

func (d *device) writeCQE(q *cq, e *cqe, payload []byte) {
	slot := d.entry(q.buffer, uint64(q.produced)%(1<<q.logSize)*q.stride, q.stride)
	if len(payload) > 32 {
		copy(slot, payload)
		e[cqeOwnership] |= cqeInline64
	} else if len(payload) > 0 {
		copy(e[:], payload)
		e[cqeOwnership] |= cqeInline32
	}
	e[cqeOwnership] |= byte(q.produced >> q.logSize & 1)
	publish(slot[len(slot)-len(e):], e[:])
	q.produced++
}

func (d *device) fire(q *cq) {
	q.armed, q.lastNotified = false, q.produced
	q.events++
	d.postEvent(d.eqs[q.eq], eventCompletion, about(q.number))
}

// The first word of a CQ's doorbell, which is also the second of its record.
const (
	armSequenceShift = 28
	armSolicited     = 1 << 24
	armReserved      = 0xce000000
)

func (d *device) armCQ(page uint64, arm uint32, number uint64) {
	q := d.cqs[number]
	if q == nil || q.uar != page {
		d.strayDoorbell(page, queueName{kindCQ, number})
		return
	}
	sequence, unseen := arm>>armSequenceShift&3, (q.produced-arm)&counterMask
	switch record := d.record(q.record + 4); {
	case arm&armReserved != 0:
		d.Misusef("CQ %#x: the arm %#08x sets reserved bits", number, arm)
	case record != arm && !overtakes(record, arm):
		d.Misusef("CQ %#x: armed with %#08x while its record holds %#08x", number, arm, record)
	case unseen > 1<<logMaxEntries:
		d.Misusef("CQ %#x: armed at index %#x, ahead of the %#x entries written", number, arm&counterMask, q.produced)
	case sequence == (q.events-1)&3 && q.events > 0:
		d.counts.StaleArms++ // the last event is still on its way to software
	case sequence != q.events&3:
		d.Misusef("CQ %#x: armed with sequence number %d after %d events", number, sequence, q.events)
	default:
		q.onlySolicited = arm&armSolicited != 0 && (!q.armed || q.onlySolicited)
		q.armed = true
		// The ConnectX manual promises an event only for unread entries that came after the last event.
		news := min(unseen, q.produced-q.lastNotified)
		if news > 0 && (!q.onlySolicited || q.produced-q.lastSolicited < news) {
			d.fire(q)
		}
	}
}

// overtakes reports whether record is a later arm than this one. Arming takes no
// lock, so another thread may write the record between an arm's two steps.
func overtakes(record, arm uint32) bool {
	entries, events := (record-arm)&counterMask, (record>>armSequenceShift-arm>>armSequenceShift)&3
	return record != 0 && entries <= 1<<logMaxEntries && events <= 1 && (entries > 0 || events > 0)
}
