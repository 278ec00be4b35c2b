package sim

import (
	"math/bits"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/kernel"
)

type efaCQ struct {
	parent
	efaPages
	channel    *stream // or nil
	userHandle uint64

	rings              [][]efaCQE
	written            []uint32 // for each ring
	produced, consumed uint16
	armed              bool
}

// An efaCQE is a completion.
type efaCQE struct {
	head uint32 // a request's id, a byte of status and one of flags
	efaCQEBody
}

type efaCQEBody struct {
	qp, length, ah, sourceQP uint16
	immediate                uint32
	extra                    [16]byte // an unknown sender's GID, or the upper half of a write's length
}

// The flags of a completion.
const (
	efaSendQueue      = 1 << 1
	efaRecvQueue      = 2 << 1
	efaHasImmediate   = 1 << 3
	efaOperationShift = 4
)

func (f *file) createEFACQ(in abi.ExCreateCQ, c *kernel.Command) (resp abi.ExCreateCQResp, err error) {
	a, driver := f.device.efa, decode[abi.EFACreateCQ](c.Driver.In)
	q := &efaCQ{efaPages: efaPages{file: f}, channel: f.streams[uint32(in.CompChannel)], userHandle: in.UserHandle}
	interrupts := driver.Flags&abi.EFACreateCQWithChannel != 0
	if bits.OnesCount32(in.CQE) != 1 || in.CQE > efaMaxCQEs || driver.NumSubCQs != a.subCQs() || driver.CQEntrySize != sizeOf[efaCQE]() ||
		interrupts && (a.NoInterrupts || q.channel == nil) {
		return resp, syscall.EINVAL
	}
	var offered abi.EFACreateCQResp
	count := in.CQE * uint32(a.subCQs())
	memory, key := q.offer(count * sizeOf[efaCQE]())
	for entries := unsafe.Slice((*efaCQE)(memory), count); len(entries) > 0; entries = entries[in.CQE:] {
		q.rings, q.written = append(q.rings, entries[:in.CQE]), append(q.written, 0)
	}
	offered.QMmapKey = key
	if interrupts {
		offered.CompMask, offered.DBMmapKey = abi.EFACreateCQRespDBOff, q.offerDoorbell(q.rung)
	}
	encode(c.Driver.Out, offered)
	return abi.ExCreateCQResp{Base: abi.CreateCQResp{CQHandle: f.add(q), CQE: in.CQE}, ResponseLength: sizeOf[abi.ExCreateCQResp]()}, nil
}

func (q *efaCQ) rung(value uint32) {
	q.consumed, q.armed = uint16(value), q.armed || value>>31 != 0
	q.notify()
}

func (q *efaCQ) notify() {
	if q.armed && q.produced != q.consumed {
		q.armed = false
		q.channel.push(q, abi.AsyncEventDesc{Element: q.userHandle})
	}
}

// post adds a completion to the ring of its queue. Like the hardware, it does not look whether there is room.
func (q *efaCQ) post(id uint16, result efaStatus, flags uint8, body efaCQEBody) {
	which := (int(body.qp) + int(flags&efaRecvQueue)/efaRecvQueue) % len(q.rings)
	ring, count := q.rings[which], q.written[which]
	entry, phase := &ring[count%uint32(len(ring))], uint8(count/uint32(len(ring))&1^1)
	entry.efaCQEBody = body
	atomic.StoreUint32(&entry.head, uint32(id)|result<<16|uint32(flags|phase)<<24)
	q.written[which]++
	q.produced++
	q.notify()
}

func (q *efaCQ) release() {
	q.channel.discard(q)
	q.withdraw()
}
