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

// identity is that of the queue pair that e is for.
func (e *cqe) identity() uint64 { return uint64(e.userIndex)<<32 | uint64(e.qpn>>8) }

func (e *cqe) describeError(c *work.Completion) {
	vendor, syndrome := e.syndromes()
	c.Status, c.Vendor = statusOf(syndrome), vendor
}

func (e *cqe) describeSource(qp *QP, c *work.Completion) {
	const headerBits, levelBits = 0x30, 0x0f // of the first byte
	c.SourceQPN = bits.ReverseBytes32(uint32(e.source)) & numberMask
	c.HasHeader = e.source&headerBits != 0
	if qp.infiniBand { // RoCE has other uses for these fields
		c.SourceLID, c.ServiceLevel = bits.ReverseBytes16(uint16(e.sourceLID)), uint8(e.source&levelBits)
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
	// lapScale moves the bit of an index that counts laps to the place of ownerBit.
	lapScale uint32
}

// newCQRing prepares memory for the completions from number start on. Each entry
// gets the parity of the lap before, so that the owner bit alone tells it from a written one.
func newCQRing(memory []byte, entries uint32, stride uintptr, start uint32) cqRing {
	r := cqRing{first: (*cqe)(unsafe.Pointer(&memory[stride-cqeSize])), stride: stride, size: uintptr(entries) * stride, mask: entries - 1}
	r.lapScale = uint32(ownerBit) / entries
	for index := start; index != start+entries; index++ {
		r.at(index).last = abi.ToBE32(kindUnwritten<<kindShift) | r.owner(index-entries)
	}
	return r
}

func (r *cqRing) at(index uint32) *cqe {
	return (*cqe)(unsafe.Add(unsafe.Pointer(r.first), uintptr(index&r.mask)*r.stride))
}

// owner returns the owner bit of completion number index.
func (r *cqRing) owner(index uint32) abi.BE32 { return abi.BE32(index*r.lapScale) & ownerBit }

// arrived counts the entries that have arrived from e on, which is completion number index, up to most and up to the end of the ring.
func (r *cqRing) arrived(e *cqe, index uint32, most int) (count int) {
	if most == 0 {
		return 0
	}
	owner := index * r.lapScale
	most = min(most, int(^index&r.mask)+1)
	for word := unsafe.Pointer(&e.last); (atomic.LoadUint32((*uint32)(word))^owner)&uint32(ownerBit) == 0; word = unsafe.Add(word, r.stride) {
		count++
		if count == most {
			break
		}
	}
	return count
}

// written reports whether completion number index has arrived. Its other
// fields may be read only after acquireFromDevice.
func (r *cqRing) written(index uint32) bool {
	return abi.BE32(atomic.LoadUint32((*uint32)(&r.at(index).last)))&ownerBit == r.owner(index)
}
