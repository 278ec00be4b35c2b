package efa

import (
	"math"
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
	tag, control uint16
	peer         uint16
	count        uint16 // of inline bytes, or else of elements
	immediate    uint32
	ah           uint32 // 16 bits
	qkey         uint32
	_            [3]uint32
	// data has inline bytes, up to two local elements, or a remote and a local one.
	data [sendSGEs]element
}

const wqeSize = unsafe.Sizeof(sendWQE{})

type element struct {
	length, key uint32
	address     uint64
}

func localElement(sge *work.SGE) element { return element{sge.Len, sge.Key & keyMask, sge.Addr} }

// The bits of sendWQE.control.
const (
	controlRead      = 1
	controlWrite     = 2
	controlImmediate = 1 << 4
	controlInline    = 1 << 5
	controlPhase     = 1 << 8
	// controlWhole says that the descriptor is a whole request, with a completion.
	controlWhole = 1<<7 | 1<<10 | 1<<11 | 1<<12
)

// operations has each operation's control bits, and the bits of Imm that it sends.
var operations = [...]struct{ control, immediate uint32 }{
	work.OpSend:     {controlWhole, 0},
	work.OpSendImm:  {controlWhole | controlImmediate, math.MaxUint32},
	work.OpWrite:    {controlWhole | controlWrite, 0},
	work.OpWriteImm: {controlWhole | controlWrite | controlImmediate, math.MaxUint32},
	work.OpRead:     {controlWhole | controlRead, 0},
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
