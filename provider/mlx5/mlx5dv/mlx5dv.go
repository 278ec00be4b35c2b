package mlx5dv

import (
	"fmt"
	"unsafe"

	"github.com/pureverbs/pureverbs/internal/bridge"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/provider/mlx5"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// BlockSize is the unit of the send ring. A WQE takes one or more blocks.
const BlockSize = 64

// A Queue is the send queue of a queue pair, together with its CQ. The program must not change its fields. The
// memory that they point at is shared with the device, and is big-endian.
//
// Blocks are numbered upward from First. The numbers do not start again at the end of the ring.
type Queue struct {
	// SendRing is the ring of WQEs. Its number of blocks is a power of two.
	SendRing []byte
	// First is the number of the block at which the device expects the first WQE.
	First uint32
	// SendRecord is the doorbell record. It holds the number of the block after the last WQE, modulo 65,536.
	SendRecord *uint32
	// Register is the doorbell register. If BlueFlameSize is not 0, the register has two halves of that many bytes,
	// which doorbells use in turn.
	Register      unsafe.Pointer
	BlueFlameSize int
	// NextHalf points at the offset from Register at which the next doorbell belongs. A program that writes
	// Register itself must XOR that offset with BlueFlameSize after each doorbell.
	NextHalf *uintptr

	// CQRing is the ring of completion entries, each of EntrySize bytes. Their number is a power of two.
	CQRing    []byte
	EntrySize int
	// CQRecord counts the entries that have been read, modulo 2^24.
	CQRecord *uint32

	direct *mlx5.Direct
}

// Take takes over the send queue of qp and its SendCQ, for good. From then on QP.PostSend and CQ.Wait fail, and
// CQ.Poll finds nothing. Receives work as before. QP.Drain and QP.Err know nothing of the program's WQEs. After
// QP.Reset, the blocks are numbered from 0 again.
//
// No other queue may complete on that CQ, not even the receive queue of qp. No send may be pending, and no other
// goroutine may use qp or the CQ during the call. On any device but mlx5, and for a DC queue pair, the error
// matches [uverbs.ErrUnsupported].
func Take(qp *uverbs.QP) (*Queue, error) {
	queue, _, _, err := bridge.Get[uverbs.Device, uverbs.PD, uverbs.CQ, uverbs.QP]().Queues(qp)
	if err != nil {
		return nil, err
	}
	native, ok := queue.(interface{ TakeOver() (*mlx5.Direct, error) })
	if !ok {
		return nil, fault.Unsupported("%s is not an mlx5 device, so mlx5dv cannot take over its queues; use PostSend", qp.PD().Device().Name())
	}
	d, err := native.TakeOver()
	if err != nil {
		return nil, fmt.Errorf("take over QP %d: %w", qp.Number(), err)
	}
	return &Queue{
		SendRing: d.SendRing, First: d.Head, SendRecord: d.SendRecord, Register: d.Register, BlueFlameSize: d.HalfSize,
		NextHalf: d.NextHalf, CQRing: d.CQRing, EntrySize: d.EntrySize, CQRecord: d.CQRecord, direct: d,
	}, nil
}

// Block returns the memory of the block with the given number.
func (q *Queue) Block(number uint32) *[BlockSize]byte {
	return (*[BlockSize]byte)(q.SendRing[uint(number)*BlockSize&uint(len(q.SendRing)-1):])
}

// Write checks a request as PostSend would, and writes its WQE into the ring from the given block on. It does not
// tell the device. It returns how many blocks the WQE takes. To use the WQE again in a later pass through the ring,
// put its new block number into bytes 1 and 2.
func (q *Queue) Write(block uint32, request work.Send) (blocks uint32, err error) {
	if blocks, err = q.direct.Write(block, &request); err != nil {
		return 0, fmt.Errorf("write a WQE: %w", err)
	}
	return blocks, nil
}

// Ring hands the device every WQE up to and including the one that starts at the block last. It updates SendRecord
// and writes Register, with the memory barriers that the CPU needs. If there is only one new WQE and it fits the
// register, Ring copies it straight into the device (BlueFlame).
func (q *Queue) Ring(last uint32) { q.direct.Ring(last) }

// Poll takes the next entry from CQRing and updates CQRecord, or returns false if no entry has arrived. A program
// may switch at any time between Poll and reading CQRing itself.
//
// Poll sets the Op, QPN, Status and Vendor of c. It sets ID to the number of the WQE's first block, modulo 65,536.
// The program may then change that WQE and all those before it.
func (q *Queue) Poll(c *work.Completion) bool { return q.direct.Poll(c) }
