package mlx5

import (
	"math/bits"
	"sync/atomic"
	"unsafe"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/work"
)

// A cqe is a completion as the device writes it: the last 64 bytes of an entry.
type cqe struct {
	_         [22]byte
	sourceLID abi.BE16
	source    abi.BE32 // 2 bits that are 0 without a header, 4 of service level, 24 of QP number
	_         [4]byte
	userIndex abi.BE32
	immediate abi.BE32 // or the invalidated key
	_         [4]byte
	length    abi.BE32
	timestamp abi.BE64 // of an error, its lowest bytes are the vendor's syndrome and the syndrome
	qpn       abi.BE32
	last      abi.BE32 // 16 bits of WQE counter, a signature byte, 4 bits of kind, and the owner in bit 0
}

const (
	cqeSize    = 64
	numberMask = 1<<24 - 1 // for QP numbers, user indices and a CQ's counter
)

// The kinds of completion.
const (
	kindSent           = 0
	kindRecvWrite      = 1
	kindRecv           = 2
	kindRecvImm        = 3
	kindRecvInvalidate = 4
	kindResized        = 5
	kindSendError      = 13
	kindRecvError      = 14
	kindUnwritten      = 15

	kindShift = 4
)

// The bits of cqe.last, as a little-endian CPU loads them.
const (
	ownerBit abi.BE32 = 0x01 << 24
	kindBits abi.BE32 = 0xf0 << 24
)

func (e *cqe) kind() uint32    { return uint32(e.last >> 28) }
func (e *cqe) counter() uint32 { return bits.ReverseBytes32(uint32(e.last)) >> 16 }

func (e *cqe) isReceived() bool { return e.last>>28-kindRecvWrite <= kindRecvInvalidate-kindRecvWrite }

func (e *cqe) describeError(c *work.Completion) {
	vendor, syndrome := e.syndromes()
	c.Status, c.Vendor = statusOf(syndrome), vendor
}

func (e *cqe) describeSource(infiniBand bool, c *work.Completion) {
	const headerShift, levelShift = 28, 24
	source := bits.ReverseBytes32(uint32(e.source))
	c.SourceQPN, c.HasHeader = source&numberMask, source>>headerShift&3 != 0
	if infiniBand { // RoCE has other uses for these fields
		c.SourceLID, c.ServiceLevel = e.sourceLID.Host(), uint8(source>>levelShift&0xf)
	}
}

// describeImmediate is for a receive of any kind but kindRecv.
func (e *cqe) describeImmediate(kind uint32, c *work.Completion) {
	if value := bits.ReverseBytes32(uint32(e.immediate)); kind == kindRecvInvalidate {
		c.Invalidated = value
	} else {
		c.Imm, c.HasImm = value, true
	}
	if kind == kindRecvWrite {
		c.Op = work.OpRecvWrite
	}
}

func (e *cqe) syndromes() (vendor, standard uint8) {
	both := e.timestamp.Host()
	return uint8(both >> 8), uint8(both)
}

const (
	syndromeAborted = 0x22
	// vendorPageFault goes with syndromeAborted.
	vendorPageFault = 0x93
)

var statuses = map[uint8]work.Status{
	0x01: work.StatusLocalLength, 0x02: work.StatusLocalOperation, 0x04: work.StatusLocalProtection,
	0x05: work.StatusFlushed, 0x06: work.StatusBind, 0x10: work.StatusBadResponse, 0x11: work.StatusLocalAccess,
	0x12: work.StatusRemoteInvalid, 0x13: work.StatusRemoteAccess, 0x14: work.StatusRemoteOperation,
	0x15: work.StatusRetryExceeded, 0x16: work.StatusRNRRetryExceeded, syndromeAborted: work.StatusRemoteAborted,
}

func statusOf(syndrome uint8) work.Status {
	if status, known := statuses[syndrome]; known {
		return status
	}
	return work.StatusGeneral
}

// A cqRing is a power of two of entries. The device marks each one that it
// writes with the parity of its lap, so there is no producer index to read.
type cqRing struct {
	first        *cqe
	stride, size uintptr // in bytes
	mask         uint32
}

// newCQRing prepares memory for the completions from number start on. Each entry
// gets the parity of the lap before, so that the owner bit alone tells it from a written one.
func newCQRing(memory []byte, entries uint32, stride uintptr, start uint32) cqRing {
	r := cqRing{first: (*cqe)(unsafe.Pointer(&memory[stride-cqeSize])), stride: stride, size: uintptr(entries) * stride, mask: entries - 1}
	for index := start; index != start+entries; index++ {
		r.at(index).last = abi.ToBE32(kindUnwritten<<kindShift) | r.owner(index-entries)
	}
	return r
}

func (r *cqRing) entry(offset uintptr) *cqe {
	return (*cqe)(unsafe.Add(unsafe.Pointer(r.first), offset))
}

func (r *cqRing) at(index uint32) *cqe {
	return (*cqe)(unsafe.Add(unsafe.Pointer(r.first), uintptr(index&r.mask)*r.stride))
}

// owner returns the owner bit of completion number index.
func (r *cqRing) owner(index uint32) abi.BE32 {
	if index&(r.mask+1) != 0 {
		return ownerBit
	}
	return 0
}

// written reports whether completion number index has arrived. Its other
// fields may be read only after acquireFromDevice.
func (r *cqRing) written(index uint32) bool {
	return abi.BE32(atomic.LoadUint32((*uint32)(&r.at(index).last)))&ownerBit == r.owner(index)
}
