package connectx

import (
	"slices"

	"github.com/pureverbs/pureverbs/tests/internal/connectx/ifc"
)

// A wqe is a copy of a send request, as long as its control segment says.
type wqe []byte

const (
	blockSize   = 64
	segmentSize = 16
)

// Send opcodes.
const (
	opNop            = 0x00
	opSendInvalidate = 0x01
	opWrite          = 0x08
	opWriteImmediate = 0x09
	opSend           = 0x0a
	opSendImmediate  = 0x0b
	opRead           = 0x10
	opCompareSwap    = 0x11
	opFetchAdd       = 0x12
	opUMR            = 0x25
)

// The control segment's flags.
const (
	flagsOffset   = 11
	flagSolicited = 0x02
	flagSignaled  = 0x08
	flagsReserved = 0x15
	fenceShift    = 5
	lastFenceMode = 4
)

// What follows the control segment, depending on the opcode.
const (
	remoteAddress  = 16
	remoteKey      = 24
	remoteReserved = 28
	remoteEnd      = 32
	atomicOperand  = 32
	atomicCompare  = 40
	atomicEnd      = 48
	vectorEnd      = 64
)

// The first word of a data segment.
const (
	inlineFlag   = 1 << 31
	inlineLength = 0x3ff
)

func (w wqe) index() uint16     { return be.Uint16(w[1:]) }
func (w wqe) opcode() byte      { return w[3] }
func (w wqe) qpn() uint64       { return uint64(be.Uint32(w[4:]) >> 8) }
func (w wqe) segments() int     { return int(w[7] & 0x3f) }
func (w wqe) signaled() bool    { return w[flagsOffset]&flagSignaled != 0 }
func (w wqe) solicited() bool   { return w[flagsOffset]&flagSolicited != 0 }
func (w wqe) immediate() uint32 { return be.Uint32(w[12:]) }
func (w wqe) blocks() uint16    { return uint16((len(w) + blockSize - 1) / blockSize) }
func (w wqe) atomic() bool      { return w.opcode() == opCompareSwap || w.opcode() == opFetchAdd }

// fetches reports whether the request brings data back.
func (w wqe) fetches() bool { return w.opcode() == opRead || w.atomic() }

// fetch copies the request at an index, which may wrap around the queue's end.
func (d *device) fetch(q *qp, index uint16) wqe {
	block := func(i uint16) []byte {
		return d.entry(q.buffer, q.receiveSize*q.receiveStride+uint64(index+i)%q.sendSize*blockSize, blockSize)
	}
	w := wqe(slices.Clone(block(0)))
	size := segmentSize * max(w.segments(), 1)
	for i := uint16(1); len(w) < size; i++ {
		w = append(w, block(i)...)
	}
	return w[:size:size]
}

// dataOffset returns where a request's data segments start, or 0 if the service lacks the opcode.
func dataOffset(s service, opcode byte) int {
	sends := opcode == opSend || opcode == opSendImmediate
	switch {
	case opcode == opNop:
		return segmentSize
	case s == serviceDCI:
		if asRC := dataOffset(serviceRC, opcode); asRC != 0 && opcode != opUMR {
			return vectorSize + asRC
		}
	case opcode == opUMR && !s.datagram():
		return umrTable
	case sends && s.datagram():
		return vectorEnd
	case (sends || opcode == opSendInvalidate) && s.connected():
		return segmentSize
	case (opcode == opWrite || opcode == opWriteImmediate) && s.connected(), opcode == opRead && s == serviceRC:
		return remoteEnd
	case (opcode == opCompareSwap || opcode == opFetchAdd) && s == serviceRC:
		return atomicEnd
	}
	return 0
}

func zero(b []byte) bool { return !slices.ContainsFunc(b, func(x byte) bool { return x != 0 }) }

// checkWQE returns what is malformed in the request at an index, or "". It leaves
// alone what libmlx5 does not write: padding, unused immediates and operands.
func (d *device) checkWQE(q *qp, index uint16, w wqe) string {
	data := dataOffset(q.service, w.opcode())
	switch {
	case w.index() != index:
		return "the control segment holds another index"
	case w.qpn() != q.number:
		return "the control segment holds another QP number"
	case w.segments() == 0:
		return "its size is zero"
	case q.service == serviceEthernet:
		return ""
	case w[0] != 0 || w[7] != byte(w.segments()) || !zero(w[8:q.reservedEnd()]) || w[flagsOffset]&flagsReserved != 0:
		return "reserved bits of the control segment are set"
	case w[flagsOffset]>>fenceShift > lastFenceMode:
		return "the fence mode is reserved"
	case data == 0:
		return "this type of QP has no such opcode"
	case len(w) < data:
		return "it is too short for its opcode"
	case w.opcode() == opNop:
		return ""
	case w.opcode() == opUMR:
		return checkUMR(w)
	case data >= vectorEnd:
		if flaw := d.checkVector(w); flaw != "" {
			return flaw
		}
		w, data = w.withoutVector(), data-vectorSize
	}
	switch {
	case data >= remoteEnd && !zero(w[remoteReserved:remoteEnd]):
		return "reserved bits of the remote address segment are set"
	case w.atomic() && len(w) != data+segmentSize:
		return "an atomic needs exactly one data segment"
	}
	return checkData(w[data:], !w.fetches())
}

// inlineSize returns the size of an inline segment, with its first word and its padding.
func inlineSize(first uint32) int {
	return (4 + int(first&inlineLength) + segmentSize - 1) &^ (segmentSize - 1)
}

func checkData(segments []byte, mayInline bool) string {
	for len(segments) > 0 {
		switch first := be.Uint32(segments); {
		case first == 0:
			return "a data segment has length zero, which means 2 GiB"
		case first&inlineFlag == 0:
			segments = segments[segmentSize:]
		case !mayInline:
			return "this opcode takes no inline data"
		case first&^(inlineFlag|inlineLength) != 0 || inlineSize(first) > len(segments):
			return "the inline data runs past its end"
		default:
			segments = segments[inlineSize(first):]
		}
	}
	return ""
}

// A pointer is a data segment that names memory.
type pointer struct {
	length, address uint64
	key             uint32
}

func parsePointer(segment []byte) pointer {
	return pointer{length: uint64(be.Uint32(segment)), key: be.Uint32(segment[4:]), address: be.Uint64(segment[8:])}
}

// gather resolves data segments that checkData has passed.
func (d *device) gather(q *qp, segments []byte, right ifc.Field) (list scatter, s syndrome) {
	for total := uint64(0); len(segments) > 0; {
		if first := be.Uint32(segments); first&inlineFlag != 0 {
			list, segments = list.add(segments[4:][:first&inlineLength]), segments[inlineSize(first):]
			continue
		}
		var ok bool
		p := parsePointer(segments)
		if total += p.length; total > 1<<logMaxMessage {
			return nil, localLength
		}
		if list, ok = d.translate(list, q.access(right), p.key, p.address, p.length); !ok {
			return nil, localProtection
		}
		segments = segments[segmentSize:]
	}
	return list, success
}
