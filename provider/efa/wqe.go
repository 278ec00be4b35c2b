package efa

import (
	"unsafe"

	"github.com/pureverbs/pureverbs/work"
)

const (
	wordSize   = 8
	inlineSize = 32
	sendSGEs   = 2
	// maxNumber is the largest number of a queue pair or of a request, and the largest count in a doorbell.
	maxNumber = 1<<16 - 1
	tagBits   = 16
	keyMask   = 1<<24 - 1 // for local keys
)

// A sendWQE is a request as it lies in a send queue.
type sendWQE struct {
	// header has 16 bits each of tag, control flags, peer's number, and count of inline bytes or of elements.
	header    uint64
	immediate uint32
	ah        uint32 // 16 bits
	qkey      uint64 // 32 bits
	_         uint64
	// data has inline bytes, up to two local elements, or a remote and a local one.
	data [sendSGEs]element
}

const wqeSize = unsafe.Sizeof(sendWQE{})

type element struct {
	length, key uint32
	address     uint64
}

func (e *element) set(sge *work.SGE) { e.length, e.key, e.address = sge.Len, sge.Key&keyMask, sge.Addr }

// The fields of sendWQE.header.
const (
	headerRead      = 1 << 16
	headerWrite     = 2 << 16
	headerImmediate = 1 << 20
	headerInline    = 1 << 21
	headerPhaseBit  = 24
	// headerWhole says that the descriptor is a whole request, with a completion.
	headerWhole = 1<<23 | 1<<26 | 1<<27 | 1<<28

	headerPeerShift  = 32
	headerCountShift = 48
	headerOneElement = 1 << headerCountShift
)

var headers = [...]uint64{
	work.OpSend:     headerWhole,
	work.OpSendImm:  headerWhole | headerImmediate,
	work.OpWrite:    headerWhole | headerWrite | headerOneElement,
	work.OpWriteImm: headerWhole | headerWrite | headerOneElement | headerImmediate,
	work.OpRead:     headerWhole | headerRead | headerOneElement,
}

// A descriptor is one element of a receive.
type descriptor struct {
	address     uint64
	tag, length uint16
	key         uint32 // and the two flags
}

const (
	descriptorSize  = unsafe.Sizeof(descriptor{})
	descriptorFirst = 1 << 30
	descriptorLast  = 1 << 31
	// maxDescriptorLength is more than any message has, so the rest of a longer element is never needed.
	maxDescriptorLength = 1<<16 - 1
)
