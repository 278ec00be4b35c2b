package mlx5

import (
	"math/bits"
	"unsafe"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/internal/token"
	"github.com/pureverbs/pureverbs/work"
)

// A request in a ring is a WQE, made of segments. A send WQE starts on a block,
// and may go on at the start of the ring after any block.
const (
	segmentSize      = 16
	blockSize        = 64
	segmentsPerBlock = blockSize / segmentSize
	maxSegments      = 63 // the control segment counts them in 6 bits
	// counterMask is for the counters in WQEs and doorbell records.
	counterMask = 0xffff
	// maxRingEntries lets such a counter tell a full ring from an empty one.
	maxRingEntries = 1 << 15
)

// The segments of each kind of send WQE, without its data.
const (
	sendSegments       = 1 // control
	remoteSegments     = 2 // and remote address
	atomicSegments     = 3 // and operands
	vectorSegments     = 3 // an address vector, which on UD and DC follows the control segment
	datagramSegments   = sendSegments + vectorSegments
	invalidateSegments = 8 // control, UMR control and key context
	bindSegments       = 12
)

// A segment is built as two numbers, so that it costs two swaps and two stores.
type segment struct{ high, low abi.BE64 }

func (s *segment) set(high, low uint64) {
	s.high, s.low = abi.BE64(bits.ReverseBytes64(high)), abi.BE64(bits.ReverseBytes64(low))
}

func swap(value uint64) abi.BE64 { return abi.BE64(bits.ReverseBytes64(value)) }

// A sendWQE is the first block of one. What follows the control segment depends on the operation.
type sendWQE struct {
	// control has a firstWord, and then the flags and the immediate.
	control          segment
	remote, operands segment
	word             dataSegment // of an atomic
}

// firstWord returns the start of the WQE of so many bytes at block number head. control is one of sendRing.controls.
func firstWord(head uint32, control uint64, size uintptr) abi.BE64 {
	return abi.BE64(bits.ReverseBytes64(uint64(uint16(head))<<40 | control | uint64(size/segmentSize)))
}

func (w *sendWQE) blocks() uint32 { return blocksOf(uint32(w.control.high.Host() & maxSegments)) }

func (w *sendWQE) setImmediate(value uint32) {
	w.control.low |= abi.BE64(bits.ReverseBytes64(uint64(value)))
}

func (w *sendWQE) setRemote(remote *work.Remote) {
	w.remote = segment{abi.BE64(bits.ReverseBytes64(remote.Addr)), abi.BE64(bits.ReverseBytes32(remote.Key))}
}

func (w *sendWQE) setRoute(route *provider.Vector, dest work.Dest) {
	vector := (*addressVector)(unsafe.Pointer(&w.remote))
	*vector = *(*addressVector)(unsafe.Pointer(route))
	_, qpn, _ := token.Dest(dest).Fields()
	vector.key, vector.qpn = abi.BE64(bits.ReverseBytes64(token.Dest(dest).Key())), abi.BE32(bits.ReverseBytes32(qpn|vectorExtended))
}

// opNop is the place in opcodes of one that no request can have.
const opNop = 15

var opcodes = [16]uint8{
	work.OpSend: 0x0a, work.OpSendImm: 0x0b, work.OpSendInvalidate: 0x01,
	work.OpWrite: 0x08, work.OpWriteImm: 0x09, work.OpRead: 0x10,
	work.OpCompareSwap: 0x11, work.OpFetchAdd: 0x12,
	work.OpInvalidate: 0x25, work.OpBind: 0x25, opNop: 0x00,
}

// The flags of a control segment, as a little-endian CPU stores its second half.
const (
	controlSolicited  abi.BE64 = 0x02 << 24
	controlSignaled   abi.BE64 = 0x08 << 24
	controlSmallFence abi.BE64 = 0x20 << 24 // wait for the UMR before
	controlFence      abi.BE64 = 0x80 << 24
)

// controlFlags has two tables that a request's flags index. The one at afterWindowOp is for
// the request that follows an operation on a window, and must wait for that.
var controlFlags = func() (tables [2 * afterWindowOp]abi.BE64) {
	for flags, control := range provider.FlagTable(controlSignaled, controlFence, controlSolicited) {
		tables[flags], tables[afterWindowOp+flags] = control, control
		if control&controlFence == 0 { // which is stronger
			tables[afterWindowOp+flags] |= controlSmallFence
		}
	}
	return tables
}()

const afterWindowOp = int(provider.KnownFlags) + 1

const (
	// A length has 31 bits, with 0 for 2 GiB. The bit above marks inline data.
	lengthMask       = 1<<31 - 1
	inlineMark       = 1 << 31
	inlineHeaderSize = 4
	// endOfListKey ends a receive's list before the end of its WQE.
	endOfListKey = 0x100
)

// A dataSegment describes a range that is not empty.
type dataSegment struct {
	length, key uint32
	address     uint64
}

// set is for a range of less than 2 GiB.
func (s *dataSegment) set(sge *work.SGE) {
	s.length = bits.ReverseBytes32(sge.Len)
	s.key = bits.ReverseBytes32(sge.Key)
	s.address = bits.ReverseBytes64(sge.Addr)
}

// inlineSegments returns the room for length bytes of inline data.
func inlineSegments(length uint32) uint32 {
	return (inlineHeaderSize + length + segmentSize - 1) / segmentSize
}

func blocksOf(segments uint32) uint32 { return (segments + segmentsPerBlock - 1) / segmentsPerBlock }
