package efa

import (
	"fmt"
	"sync/atomic"
	"unsafe"

	"github.com/pureverbs/pureverbs/tests/internal/pci"
)

// The three BARs: registers with the MSI-X table, send queues, and one doorbell page for each UAR.
const (
	registerBAR, registerBytes = 0, 16 << 10
	queueBAR, queueBytes       = 2, maxQPs * maxRingBytes
	doorbellBAR, doorbellBytes = 4, maxUARs * page

	page      = 4096
	msixTable = 0x2000
	vectors   = 1 + maxEQs
)

// Registers.
const (
	regVersion    = 0x00
	regController = 0x04
	regCaps       = 0x08
	regCommands   = 0x10 // address, and at +8 depth and entry size
	regAnswers    = 0x20 // address, and at +8 depth, entry size and vector
	regDoorbell   = 0x2c
	regMask       = 0x4c
	regControl    = 0x54
	regStatus     = 0x58
	regRead       = 0x5c
	regReadAnswer = 0x60
	regArmEQ      = 0x68
	regEnd        = 0x80

	statusReady, statusResetting = 1, 8
)

type gid = [16]byte

// A device is one card.
type device struct {
	*fabric
	index      int
	gid        gid
	function   *pci.Function
	registers  [regEnd]byte
	blocked    bool
	corruption pci.Corruption
	objects
}

func newDevice(f *fabric, index int, signal pci.Signal) *device {
	const amazon, firstGeneration, secondGeneration, ethernet = 0x1d0f, 0xefa0, 0xefa1, 0x0200
	id := pci.Identity{
		Vendor: amazon, Device: firstGeneration, Class: ethernet, Vectors: vectors, TableOffset: msixTable,
		BARs: [6]uint32{registerBAR: registerBytes, queueBAR: queueBytes, doorbellBAR: doorbellBytes},
	}
	if f.writes() {
		id.Device = secondGeneration
	}
	id.Subsystem = id.Device
	d := &device{fabric: f, index: index, function: pci.NewFunction(id, signal)}
	d.gid = gid{0xfe, 0x80, 8: 0x08, 0xef, 0xa0, 0xff, 0xfe, 0, 0, byte(index + 1)}
	d.Reset()
	return d
}

func (d *device) String() string { return fmt.Sprint("efa_", d.index) }

func (d *device) Function() *pci.Function { return d.function }

// Settle has nothing to do: timers run the requests, or in lockstep Write has.
func (*device) Settle() {}

func (d *device) Halt() { d.Reset() }

func (d *device) Reset() {
	const addressBits, resetTenths = 48, 10
	for _, q := range d.qps {
		q.forget()
	}
	d.objects = newObjects()
	clear(d.registers[:])
	le.PutUint32(d.registers[regVersion:], 1)
	le.PutUint32(d.registers[regController:], 1)
	le.PutUint32(d.registers[regCaps:], addressBits<<8|resetTenths<<1)
	le.PutUint32(d.registers[regStatus:], statusReady)
}

func (d *device) Read(bar int, offset, size uint64) uint64 {
	if bar != registerBAR {
		d.Misusef("%v: read from BAR %d at %#x, which is only for writing", d, bar, offset)
		return 1<<64 - 1
	}
	return pci.Load(d.registers[:], offset, size)
}

func (d *device) Write(bar int, offset uint64, data []byte) {
	switch word := len(data) == 4 && offset%4 == 0; {
	case bar == queueBAR:
		d.queueWrite(offset, data)
	case bar == doorbellBAR && word:
		d.doorbell(offset, le.Uint32(data))
	case bar == registerBAR && word && offset < regEnd:
		d.registerWrite(offset, le.Uint32(data))
	default:
		d.Misusef("%v: write of %d bytes to BAR %d at %#x", d, len(data), bar, offset)
	}
}

func (d *device) registerWrite(offset uint64, v uint32) {
	le.PutUint32(d.registers[offset:], v)
	switch offset {
	case regRead: // The driver never reads a register. It has it sent by DMA, and waits only 50 ms.
		value := uint32(pci.Load(d.registers[:], uint64(v>>16), 4))
		d.publish(le.Uint64(d.registers[regReadAnswer:]), pack([2]uint32{v, value}))
	case regControl:
		d.registers[regStatus] = statusReady
		if v&1 != 0 {
			d.Reset()
			d.registers[regStatus] |= statusResetting
		}
	case regDoorbell:
		d.runCommands(uint16(v))
	case regArmEQ:
		if e := d.eqs[uint16(v)]; e != nil {
			e.armed = v>>31 != 0
			d.interruptFor(e)
		}
	}
}

// A UAR's page holds the send and receive doorbells of every QP, and then those of every CQ.
const qpDoorbellBytes, cqDoorbellBytes, firstCQDoorbell = 8, 4, 8 * maxQPs

func (d *device) doorbell(offset uint64, v uint32) {
	uar, at := uint16(offset/page), uint16(offset%page)
	q, c := d.qps[at/qpDoorbellBytes], d.cqs[(at-firstCQDoorbell)/cqDoorbellBytes]
	switch {
	case q != nil && q.uar == uar && at%qpDoorbellBytes == 0:
		q.sendDoorbell(v)
	case q != nil && q.uar == uar:
		q.receiveDoorbell(v)
	case c != nil && c.uar == uar && c.eq != nil:
		c.doorbell(v)
	default:
		d.Misusef("%v: the doorbell at %#x of UAR %d belongs to no queue of that UAR", d, at, uar)
	}
}

// dma returns guest memory, which is valid while the lock is held. Outside RAM it returns a scratch buffer.
func (d *device) dma(address, size uint64) []byte {
	if memory := d.function.DMA(address, size); memory != nil {
		return memory
	}
	d.Misusef("%v: DMA outside RAM: %#x+%d", d, address, size)
	return make([]byte, size)
}

// publish stores an entry. Its first word holds the phase bit, and goes last.
func (d *device) publish(address uint64, entry []byte) {
	to := d.dma(address, uint64(len(entry)))
	copy(to[4:], entry[4:])
	atomic.StoreUint32((*uint32)(unsafe.Pointer(&to[0])), le.Uint32(entry))
}

// A ring is filled by the device. The phase is 1 on the first lap.
type ring struct{ base, depth, entryBytes, produced uint64 }

func (r *ring) next() (address uint64, phase byte) {
	n := r.produced
	r.produced++
	return r.base + n%r.depth*r.entryBytes, byte(n/r.depth&1 ^ 1)
}
