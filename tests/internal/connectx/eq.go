package connectx

import "github.com/pureverbs/pureverbs/tests/internal/connectx/ifc"

type eventType byte

const (
	eventCompletion     eventType = 0x00
	eventEstablished    eventType = 0x02
	eventCQError        eventType = 0x04
	eventQPFatal        eventType = 0x05
	eventPortChange     eventType = 0x09
	eventCommand        eventType = 0x0a
	eventInvalidRequest eventType = 0x10
	eventAccessError    eventType = 0x11
	eventLastWQE        eventType = 0x13
	eventSRQLimit       eventType = 0x14
	eventDrained        eventType = 0x1c // of a DC target
)

const (
	eqeSize     = 64
	eqeData     = 32
	counterMask = 1<<24 - 1 // the indices of CQs and EQs, and PSNs, have 24 bits
)

// An eq is an event queue.
type eq struct {
	buffer
	logSize, vector    uint64
	events             uint64 // a bit for each type that it receives
	produced, consumed uint32
	armed              bool
	backlog            [][eqeSize]byte // waiting for room, since the model far outruns an emulated CPU
}

func (d *device) createEQ(c *command) status {
	context := ifc.CreateEQInEQContextEntry.From(c.in)
	e := &eq{
		logSize: ifc.EQCLogEQSize.Get(context), vector: ifc.EQCIntr.Get(context),
		events: be.Uint64(ifc.CreateEQInEventBitmask.From(c.in)),
	}
	var fits bool
	e.buffer, fits = newBuffer(c.addresses(ifc.CreateEQInPAs),
		ifc.EQCLogPageSize.Get(context), ifc.EQCPageOffset.Get(context), eqeSize<<e.logSize)
	if !fits || e.logSize > logMaxEntries || e.vector >= msixVectors {
		return statusBadParam
	}
	_, result := install(d, kindEQ, d.eqs, e, c)
	return result
}

func (d *device) destroyEQ(c *command) status { return remove(d, kindEQ, d.eqs, c) }

// listener returns the EQ that takes a type of event, or nil.
func (d *device) listener(event eventType) *eq {
	for _, e := range d.eqs {
		if e.events>>event&1 != 0 {
			return e
		}
	}
	return nil
}

func (d *device) postEvent(e *eq, event eventType, data []byte) {
	entry := [eqeSize]byte{1: byte(event)}
	copy(entry[eqeData:], data)
	d.postEntry(e, entry)
}

func (d *device) postEntry(e *eq, entry [eqeSize]byte) {
	if e == nil {
		return
	}
	e.backlog = append(e.backlog, entry)
	d.serveEQ(e)
}

// about is the data of an event that names a CQ, a QP or an SRQ.
func about(number uint64) []byte { return be.AppendUint32(make([]byte, 24), uint32(number)) }

func (d *device) raise(event eventType, number uint64) {
	d.postEvent(d.listener(event), event, about(number))
}

// serveEQ writes the events that there is room for, and interrupts if asked to.
func (d *device) serveEQ(e *eq) {
	for len(e.backlog) > 0 && (e.produced-e.consumed)&counterMask < 1<<e.logSize {
		entry := e.backlog[0]
		entry[eqeSize-1] = byte(e.produced >> e.logSize & 1)
		publish(d.entry(e.buffer, uint64(e.produced)%(1<<e.logSize)*eqeSize, eqeSize), entry[:])
		e.backlog = e.backlog[1:]
		e.produced++
	}
	if e.armed && e.produced&counterMask != e.consumed {
		e.armed = false
		d.pci.Interrupt(int(e.vector))
	}
}

func (d *device) updateEQ(doorbell uint32, arm bool) {
	// The driver's interrupt handler may still update an EQ that it is destroying.
	if e := d.eqs[uint64(doorbell>>24)]; e != nil {
		e.consumed, e.armed = doorbell&counterMask, e.armed || arm
		d.serveEQ(e)
	}
}
