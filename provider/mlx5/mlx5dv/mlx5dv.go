// Package mlx5dv gives a program the send ring, doorbell and CQ ring of a queue
// pair on an mlx5 device. It can then write WQEs ahead of time, and for each
// message only patch a few bytes and ring.
//
// Nothing here is checked or locked. The program must keep the rings from
// overflowing, signal at least one WQE in each lap, use a Queue from one
// goroutine at a time, and not touch it once the queue pair or its CQ is closed.
// A mistake can crash the process or corrupt registered memory. docs/mlx5.md
// describes the bytes of a WQE and of a CQ entry.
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

// A Queue is the send queue of a queue pair, with its CQ. Its fields are for
// reading; what they point at is shared with the device, and is big-endian.
//
// Blocks are numbered on from First, without regard to the end of the ring.
type Queue struct {
	// SendRing is a power of two of blocks.
	SendRing []byte
	// First is the number of the block at which the device expects the first WQE.
	First uint32
	// SendRecord is the doorbell record: the number of the block after the last WQE, modulo 65,536.
	SendRecord *uint32
	// Register is the doorbell register. If BlueFlameSize is not 0 it has two
	// halves of that many bytes, which doorbells use in turn.
	Register      unsafe.Pointer
	BlueFlameSize int
	// NextHalf is the offset from Register at which the next doorbell belongs. A
	// program that writes Register itself must XOR it with BlueFlameSize each time.
	NextHalf *uintptr

	// CQRing is a power of two of entries, each of EntrySize bytes.
	CQRing    []byte
	EntrySize int
	// CQRecord counts the entries that have been read, modulo 2^24.
	CQRecord *uint32

	direct *mlx5.Direct
}

// Take takes over the send queue of qp and its SendCQ, for good: PostSend and Wait
// then fail, and Poll finds nothing. Receives work as before. Drain and Err know
// nothing of the program's WQEs, and after Reset the blocks count from 0 again.
//
// No other queue may complete on that CQ, not even qp's receive queue. No send may
// be pending, and no other goroutine may use qp or the CQ during the call. On any
// device but mlx5 the error is uverbs.ErrUnsupported.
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

// Block returns the block with the given number.
func (q *Queue) Block(number uint32) *[BlockSize]byte {
	return (*[BlockSize]byte)(q.SendRing[uint(number)*BlockSize&uint(len(q.SendRing)-1):])
}

// Write checks a request as PostSend would, and writes its WQE from the given
// block on, without telling the device. It returns how many blocks it took.
// To use the WQE in a later lap, put its new block number into bytes 1 and 2.
func (q *Queue) Write(block uint32, request work.Send) (blocks uint32, err error) {
	if blocks, err = q.direct.Write(block, &request); err != nil {
		return 0, fmt.Errorf("write a WQE: %w", err)
	}
	return blocks, nil
}

// Ring hands the device every WQE up to and including the one that starts at
// block last. It updates SendRecord and writes Register, with the barriers that
// the CPU needs. A lone WQE that fits goes by BlueFlame.
func (q *Queue) Ring(last uint32) { q.direct.Ring(last) }

// Poll takes the next entry from CQRing, if there is one, and updates CQRecord.
// A program that reads CQRing itself may switch between that and Poll at will.
// It sets Op, QPN, Status and Vendor, and as ID the number of the WQE's first
// block, modulo 65,536. That WQE and all before it may then be changed.
func (q *Queue) Poll(c *work.Completion) bool { return q.direct.Poll(c) }
