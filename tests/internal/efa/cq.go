package efa

// An eq is an event queue. It interrupts once for each arming, if it has fresh entries.
type eq struct {
	ring
	vector       byte
	armed, fresh bool
}

func (d *device) createEQ(c []byte) ([]byte, verdict) {
	depth := le.Uint16(c[4:])
	if !powerOfTwo(uint32(depth)) || c[6] >= vectors || c[7] != 4 {
		return nil, illegal
	}
	return answerNumber(insert(d.eqs, maxEQs, &eq{ring: ring{le.Uint64(c[8:]), uint64(depth), 16, 0}, vector: c[6]}))
}

func (d *device) interruptFor(e *eq) {
	if e.armed && e.fresh {
		e.armed, e.fresh = false, false
		d.function.Interrupt(int(e.vector))
	}
}

type cq struct {
	device             *device
	number, uar        uint16
	rings              []ring
	withSource         bool
	eq                 *eq // nil without interrupts, and then there is no doorbell
	produced, consumed uint16
	armed              bool
	sequence, fired    int // of the last arming, and of the last event
}

func (d *device) createCQ(b []byte) ([]byte, verdict) {
	c := &cq{device: d, uar: le.Uint16(b[26:]), withSource: b[5]&32 != 0, fired: -1}
	base, depth, size := le.Uint64(b[12:]), uint64(le.Uint16(b[6:])), uint64(b[5]&31)*4
	interrupts := b[4]&32 != 0
	if interrupts {
		c.eq = d.eqs[le.Uint16(b[8:])]
	}
	if !powerOfTwo(uint32(depth)) || size != 16 && size != 32 || le.Uint16(b[24:]) != d.subCQs() ||
		d.uars[c.uar] == nil || interrupts && c.eq == nil {
		return nil, illegal
	}
	for i := range uint64(d.subCQs()) {
		c.rings = append(c.rings, ring{base + i*depth*size, depth, size, 0})
	}
	number, status := insert(d.cqs, maxCQs, c)
	c.number = number
	return pack(struct {
		Number, Depth uint16
		Doorbell      uint32
		HasDoorbell   bool
	}{number, uint16(depth), uint32(c.uar)*page + firstCQDoorbell + cqDoorbellBytes*uint32(number), interrupts}), status
}

func (d *device) destroyCQ(b []byte) ([]byte, verdict) {
	n := le.Uint16(b[4:])
	for _, q := range d.qps {
		if q.cqs[sendQueue].number == n || q.cqs[receiveQueue].number == n {
			return nil, busy
		}
	}
	return remove(d.cqs, n)
}

func (c *cq) doorbell(v uint32) {
	if uint16(v)-c.consumed > c.produced-c.consumed || v&0x1fff0000 != 0 {
		c.device.Misusef("%v: CQ %d: doorbell %#x, with %d entries written and %d consumed", c.device, c.number, v, c.produced, c.consumed)
		return
	}
	c.consumed = uint16(v)
	if sequence := int(v >> 29 & 3); v>>31 != 0 && sequence != c.fired {
		c.armed, c.sequence = true, sequence
		c.notify()
	}
}

func (c *cq) notify() {
	if !c.armed || c.produced == c.consumed {
		return
	}
	c.armed, c.fired = false, c.sequence
	address, phase := c.eq.next()
	c.device.publish(address, pack([4]uint32{uint32(phase), 0, uint32(c.number), 0}))
	c.eq.fresh = true
	c.device.interruptFor(c.eq)
}

// A cqe is a completion. Entries of 16 bytes end before Extra.
type cqe struct {
	ID        uint16
	Status    status
	Flags     byte
	QP        uint16
	Length    uint16
	AH        uint16
	SourceQP  uint16
	Immediate uint32
	Extra     gid // an unknown sender's GID, or the high half of a write's length
}

const (
	sendQueue, receiveQueue          = 1, 2
	cqeImmediate, cqeUnsolicited     = 1 << 3, 1 << 7
	cqeQueueShift, cqeOperationShift = 1, 4
)

func (q *qp) subCQ(queue byte) uint16 { return (q.number + uint16(queue)) % q.device.subCQs() }

func (q *qp) complete(queue byte, e cqe) {
	c := q.cqs[queue]
	r := &c.rings[q.subCQ(queue)]
	if c.eq != nil && uint64(c.produced-c.consumed) >= r.depth*uint64(len(c.rings)) {
		q.device.Misusef("%v: CQ %d overruns, or its doorbell was not rung after polling", q.device, c.number)
	}
	address, phase := r.next()
	e.QP, e.Flags = q.number, e.Flags|queue<<cqeQueueShift|phase
	q.device.Tracef("%v: completion %+v", q, e)
	q.device.publish(address, pack(e)[:r.entryBytes])
	c.produced++
	c.notify()
}
