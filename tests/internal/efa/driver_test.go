package efa

import (
	"testing"
)

// The test's guest has its rings and one registered buffer at these addresses.
const (
	cqAt, receivesAt, bufferAt = 0x1000, 0x4000, 0x8000
	ramBytes                   = bufferAt + page
	testCQEs, testReceives     = 64, 4
)

// A driver plays the software of one card, which has one SRD queue pair that sends to itself.
// It calls commands directly: guests test the admin queue, with Linux's driver.
type driver struct {
	*testing.T
	*device
	ram    []byte
	q      *qp
	key    uint32
	polled int
}

func newDriver(t *testing.T, options Options) *driver {
	d := &driver{T: t, device: newFabric(options, func(uint64, uint32) {}).cards[0], ram: make([]byte, ramBytes)}
	d.function.AddRAM(0, d.ram)
	const allocUAR, allocPD, createEQ, createCQ, createQP, modifyQP, createAH, regMR = 16, 14, 18, 9, 1, 2, 5, 7
	d.command(allocUAR, nil)
	d.command(allocPD, nil)
	d.command(createEQ, map[int]uint32{4: 16 | 1<<16 | 4<<24})
	d.command(createCQ, map[int]uint32{4: 32 | 8<<8 | testCQEs<<16, 12: cqAt, 24: uint32(d.subCQs())})
	d.command(createQP, map[int]uint32{4: 2 << 16, 16: receivesAt, 40: minSends * requestBytes, 44: minSends, 48: testReceives * descriptorBytes})
	d.command(modifyQP, map[int]uint32{4: 1, 12: stateRTS})
	d.command(createAH, map[int]uint32{4: le.Uint32(d.gid[:]), 12: le.Uint32(d.gid[8:]), 16: le.Uint32(d.gid[12:])})
	d.key = le.Uint32(d.command(regMR, map[int]uint32{8: bufferAt, 40: page, 48: 12 | localWrite<<8}))
	d.q = d.qps[0]
	return d
}

// command runs a command with these words, by their offsets.
func (d *driver) command(opcode byte, words map[int]uint32) []byte {
	c := make([]byte, commandBytes)
	for offset, word := range words {
		le.PutUint32(c[offset:], word)
	}
	answer, status := commands[opcode].run(d.device, c)
	if status != done {
		d.Fatalf("%s has the status %d", commands[opcode].name, status)
	}
	return answer
}

// message returns a sound request for an empty send, on the first lap.
func message(id int) wqe { return wqe{ID: uint16(id), Control1: 0x80, Control2: 0x1c} }

func (d *driver) store(slot int, w wqe, words int) {
	for word := range words {
		d.Write(queueBAR, uint64(d.q.ringOffset()+slot*requestBytes+8*word), pack(w)[8*word:][:8])
	}
}

// The offsets of the doorbells.
const sendBell, receiveBell, cqBell = 0, 4, firstCQDoorbell

func (d *driver) ring(offset uint64, value int) { d.Write(doorbellBAR, offset, pack(uint32(value))) }

// send stores requests from a slot on, and rings once.
func (d *driver) send(slot int, requests ...wqe) {
	for i, w := range requests {
		d.store(slot+i, w, requestBytes/8)
	}
	d.ring(sendBell, slot+len(requests))
}

const firstFlag, lastFlag = 1 << 30, 1 << 31

func (d *driver) describe(slot int, flags uint32) {
	copy(d.ram[receivesAt+slot*descriptorBytes:], pack(descriptor{ID: uint16(slot), Length: 8, Key: d.key | flags}))
}

// poll returns the completions of the first lap that it has not returned yet.
func (d *driver) poll() (fresh []cqe) {
	for ; d.polled < testCQEs; d.polled++ {
		e := unpack[cqe](d.ram[cqAt+32*d.polled:])
		if e.Flags&1 == 0 {
			break
		}
		fresh = append(fresh, e)
	}
	return fresh
}
