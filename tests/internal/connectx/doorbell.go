package connectx

import (
	"bytes"
	"fmt"
	"time"

	"github.com/pureverbs/pureverbs/tests/internal/connectx/control"
)

// A UAR page.
const (
	uarArmCQ     = 0x20
	uarArmEQ     = 0x40
	uarUpdateEQ  = 0x48
	uarRegisters = 0x800

	registerSize = 512 // two halves, which BlueFlame uses in turn
	halfSize     = registerSize / 2
	doorbellSize = 8
)

// A uar is a page of doorbells.
type uar struct {
	registers [(pageSize - uarRegisters) / registerSize]register
	retired   map[queueName]bool
}

type queueName struct {
	kind   objectKind
	number uint64
}

// A register remembers its last doorbell, whose WQE a BlueFlame copy has to match.
type register struct {
	used     bool
	half     uint64
	sameHalf bool // as the doorbell before
	qp       *qp
	wqe      wqe // nil if the doorbell was not accepted
	copied   int
}

func (d *device) allocUAR(c *command) status {
	if d.maxUARs > 0 && len(d.uars) >= d.maxUARs {
		return statusOverLimit
	}
	_, result := install(d, kindUAR, d.uars, &uar{retired: map[queueName]bool{}}, c)
	return result
}

func (d *device) deallocUAR(c *command) status { return remove(d, kindUAR, d.uars, c) }

// retire notes that a queue is gone. When the driver is unloaded, the kernel
// destroys a program's queues first and takes its UARs away later, so a correct
// program can ring for a queue that no longer exists.
func (d *device) retire(page uint64, name queueName) {
	if u := d.uars[page]; u != nil {
		u.retired[name] = true
	}
}

func (d *device) strayDoorbell(page uint64, name queueName) {
	switch {
	case d.uars[page].retired[name]:
		d.counts.LateDoorbells++
	case name.kind == kindCQ:
		d.Misusef("CQ %#x is armed on UAR %d, which has no such CQ", name.number, page)
	default:
		d.Misusef("QP %#x is rung on UAR %d, which has no such send queue", name.number, page)
	}
}

func (d *device) uarWrite(page, offset uint64, data []byte) {
	switch u := d.uars[page]; {
	case u == nil:
		d.Misusef("write to UAR %d, which is not allocated", page)
	case offset == uarArmCQ && len(data) == doorbellSize:
		d.armCQ(page, be.Uint32(data), uint64(be.Uint32(data[4:])))
	case (offset == uarArmEQ || offset == uarUpdateEQ) && len(data) == 4:
		d.updateEQ(be.Uint32(data), offset == uarArmEQ)
	case offset >= uarRegisters && len(data) == doorbellSize:
		r, half := &u.registers[(offset-uarRegisters)/registerSize], offset/halfSize%2
		if offset%halfSize == 0 {
			d.ring(page, r, half, data)
		} else {
			d.continueCopy(r, half, int(offset%halfSize), data)
		}
	default:
		d.Misusef("UAR %d takes no write of %d bytes at %#x", page, len(data), offset)
	}
}

// ring handles a doorbell: the first 8 bytes of the last WQE posted.
func (d *device) ring(page uint64, r *register, half uint64, doorbell wqe) {
	if r.wqe != nil && r.copied > doorbellSize && r.copied < int(r.wqe.blocks())*blockSize {
		d.Misusef("QP %#x: a BlueFlame copy stopped after %d bytes, short of a whole block", r.qp.number, r.copied)
	}
	q := d.qps[doorbell.qpn()]
	*r = register{used: true, half: half, sameHalf: r.used && r.half == half, qp: q, copied: doorbellSize}
	switch {
	case q == nil || q.uar != page || q.sendSize == 0:
		d.strayDoorbell(page, queueName{kindQP, doorbell.qpn()})
	case q.state() == stateReset && q.hasSent: // the kernel resets a QP on its way to destroying it
		d.counts.LateDoorbells++
	case q.state() < stateReadyToSend:
		d.Misusef("QP %#x is rung before it is ready to send", q.number)
	default:
		r.wqe = d.announce(q, doorbell)
	}
}

// announce queues the requests up to the doorbell's, and returns that one.
func (d *device) announce(q *qp, doorbell wqe) wqe {
	end := uint16(d.record(q.record + 4))
	want := doorbell.index() + uint16(max(1, (doorbell.segments()*segmentSize+blockSize-1)/blockSize))
	switch {
	case end != want:
		d.Misusef("QP %#x: the doorbell's WQE ends at block %d, and the doorbell record says %d", q.number, want, end)
		return nil
	case end == q.announced:
		d.Misusef("QP %#x: a doorbell announces nothing new at block %d", q.number, end)
		return nil
	case uint64(end-q.announced)+uint64(q.announced-q.completed) > q.sendSize:
		d.Misusef("QP %#x: the send queue overflows: it has %d blocks, completions have freed them up to %d, and it is rung up to %d",
			q.number, q.sendSize, q.completed, end)
		return nil
	}
	var due time.Time
	if d.delay && q.service != serviceUMR && q.service != serviceEthernet {
		due = time.Now().Add(executionDelay)
	}
	var last *request
	for q.announced != end {
		last = &request{index: q.announced, wqe: d.fetch(q, q.announced), due: due}
		last.end = last.index + min(last.wqe.blocks(), end-last.index)
		d.enqueue(q, last)
	}
	d.tally(q, func(c *control.Counts) { c.Doorbells++ })
	d.rung = append(d.rung, q)
	if !bytes.HasPrefix(last.wqe, doorbell) {
		d.Misusef("QP %#x: the doorbell %x is not the start of the last WQE, %x", q.number, []byte(doorbell), []byte(last.wqe[:doorbellSize]))
		return nil
	}
	return last.wqe
}

func (d *device) enqueue(q *qp, r *request) {
	if flaw := d.checkWQE(q, r.index, r.wqe); flaw != "" {
		d.Misusef("QP %#x: WQE %d is malformed: %s: %x", q.number, r.index, flaw, []byte(r.wqe[:min(len(r.wqe), 2*blockSize)]))
		r.malformed = true
	}
	d.recorder.send(q.number, r.wqe)
	d.tally(q, func(c *control.Counts) { c.Requests++ })
	q.requests, q.announced = append(q.requests, r), r.end
}

// continueCopy takes 8 more bytes of a BlueFlame copy. The request runs from the
// queue, so the copy is only checked.
func (d *device) continueCopy(r *register, half uint64, offset int, data []byte) {
	if !r.used {
		d.Misusef("a BlueFlame copy starts at byte %d", offset)
	}
	if r.wqe == nil {
		return
	}
	if offset == doorbellSize {
		d.tally(r.qp, func(c *control.Counts) { c.BlueFlames++ })
	}
	r.copied += doorbellSize
	if flaw := d.checkCopy(r, half, offset, data); flaw != "" {
		d.Misusef("QP %#x: the BlueFlame copy of WQE %d %s", r.qp.number, r.wqe.index(), flaw)
		r.wqe = nil
	}
}

func (d *device) checkCopy(r *register, half uint64, offset int, data []byte) string {
	switch {
	case d.options.NoBlueFlame:
		return "goes to a device without BlueFlame"
	case half != r.half || offset+doorbellSize != r.copied:
		return "is not written in order"
	case len(r.wqe) > halfSize || r.copied > int(r.wqe.blocks())*blockSize:
		return "is too long"
	case r.sameHalf:
		return "uses the same half of the register as the doorbell before"
	case offset >= len(r.wqe) || bytes.HasPrefix(r.wqe[offset:], data):
	case r.wqe.opcode() == opNop && offset == doorbellSize && data[flagsOffset-offset]&flagSignaled != 0:
		// The kernel tests write combining with NOPs whose copy, and only that, asks for a completion.
		d.completeSend(r.qp, &request{index: r.wqe.index(), end: r.wqe.index() + 1, wqe: r.wqe}, outcome{})
	default:
		return fmt.Sprintf("differs from the queue at byte %d", offset)
	}
	return ""
}

// settle does the work that doorbells have announced.
func (d *device) settle() {
	for _, q := range d.rung {
		d.run(q)
	}
	d.rung = d.rung[:0]
}
