package mlx5

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"math/bits"
	"sync/atomic"
	"syscall"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/memorder"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// A CQ is a completion queue.
type CQ struct {
	ring       cqRing
	consumer   uint32 // completions read
	timestamps bool
	// sender and receiver are the queue pairs of the last completion of each kind, which
	// saves the next a chain of loads through qps. They may have been freed.
	sender, receiver *QP
	qps              *provider.Table[QP]
	object
	failed func(work.Completion)
	number uint32
	size   uint32
	events uint32       // read so far
	users  atomic.Int32 // queues that complete here
	direct bool         // the program reads the ring itself
}

func (c *context) NewCQ(spec provider.CQSpec) (provider.CQ, error) {
	stride := cmp.Or(spec.EntrySize, cqeSize)
	if stride != cqeSize && stride != 2*cqeSize {
		return nil, fault.Invalid("a completion entry has 64 or 128 bytes, not %d", spec.EntrySize)
	}
	entries := provider.RingSize(uint32(spec.Size) + 1)
	object, err := c.newObject(int(entries) * stride)
	if err != nil {
		return nil, err
	}
	q := &CQ{qps: &c.qps, sender: noQP, receiver: noQP, object: object, ring: newCQRing(object.memory, entries, uintptr(stride), 0), size: entries - 1, failed: spec.Failed}

	// The kernel adds one to the size and rounds it up to a power of two.
	in := abi.ExCreateCQ{UserHandle: spec.UserHandle, CQE: entries - 1, CompVector: uint32(spec.Vector), CompChannel: int32(spec.Channel)}
	if spec.Timestamps {
		in.Flags, q.timestamps = abi.CQFlagsTimestampCompletion, true
	}
	driver := abi.MLX5CreateCQ{BufAddr: kernel.Address(q.memory), DBAddr: q.record.address(), CQESize: uint32(stride)}
	commands := *c.Kernel
	if uar := c.registers.plain.uar; uar <= math.MaxUint16 {
		driver.Flags, driver.UARPageIndex = abi.MLX5CreateCQFlagsUARPageIndex, uint16(uar)
	} else {
		commands.File = wideUARFile{commands.File, uar}
	}
	var driverResp abi.MLX5CreateCQResp
	resp, err := commands.CreateCQ(in, kernel.DriverData{In: kernel.Bytes(&driver), Out: kernel.Bytes(&driverResp)})
	if err != nil {
		return nil, errors.Join(err, q.Free())
	}
	q.handle, q.live, q.number = resp.CQHandle, true, driverResp.CQN
	return q, nil
}

// A wideUARFile adds to a CQ's creation the number of a UAR that the driver data has too few bits for.
type wideUARFile struct {
	kernel.File
	uar uint32
}

func (f wideUARFile) Call(m *kernel.Method) error {
	m.Attrs = append(m.Attrs, kernel.In(abi.MLX5AttrCreateCQUARIndex, &f.uar))
	err := f.File.Call(m)
	if errors.Is(err, syscall.EPROTONOSUPPORT) { // not wrapped, or the older command would be tried
		return fault.Unsupported("the device gave out doorbell page %d, and before Linux 6.11 a CQ can name only the first 65536; "+
			"upgrade the kernel, or close other programs that use the device and open it again", f.uar)
	}
	return err
}

// Size returns how many completions fit. The last entry is for the mark of a resize.
func (q *CQ) Size() int { return int(q.size) }

// consume gives the entries before completion number index back to the device.
func (q *CQ) consume(index uint32) {
	q.consumer = index
	memorder.StoreRelease((*uint32)(&q.record[recordConsumer]), bits.ReverseBytes32(index&numberMask))
}

// Arm asks for one event. It comes at once if a completion that we have not read has arrived since the last event.
func (q *CQ) Arm(solicitedOnly bool) error {
	const sequenceShift, sequenceMask, solicitedBit = 28, 3, 1 << 24
	if q.direct {
		return errDirect
	}
	command := q.events&sequenceMask<<sequenceShift | q.consumer&numberMask
	if solicitedOnly {
		command |= solicitedBit
	}
	ringArm(&q.record[recordArm], q.context.registers.arm, abi.ToBE64(uint64(command)<<32|uint64(q.number)))
	return nil
}

// EventRead advances the sequence number, by which the device tells a new
// request for an event from one that it has answered.
func (q *CQ) EventRead() { q.events++ }

// Resize has the device go on in a new ring, and moves the completions there.
func (q *CQ) Resize(size int) error {
	if q.direct {
		return errDirect
	}
	entries := provider.RingSize(uint32(size) + 1)
	if entries-1 == q.size {
		return nil
	}
	if waiting := q.waiting(); waiting >= entries {
		return fault.Invalid("%d completions are waiting, more than the new size of %d; poll some first", waiting, size)
	}
	memory, err := q.context.mapRing(int(entries) * int(q.ring.stride))
	if err != nil {
		return err
	}
	file, next := q.context.Kernel.File, newCQRing(memory, entries, q.ring.stride, q.consumer+1)
	driver := abi.MLX5ResizeCQ{BufAddr: kernel.Address(memory), CQESize: uint16(next.stride)}
	if _, err := q.context.Kernel.ResizeCQ(q.handle, entries-1, kernel.DriverData{In: kernel.Bytes(&driver)}); err != nil {
		return errors.Join(err, file.Unmap(memory))
	}
	err = q.moveTo(&next)
	old := q.memory
	q.ring, q.memory, q.size = next, memory, next.mask
	if unmapErr := file.Unmap(old); unmapErr != nil {
		err = errors.Join(err, fmt.Errorf("%w: unmap the old ring: %w", provider.ErrBroken, unmapErr))
	}
	return err
}

// waiting counts the completions that have arrived. It ends within one lap,
// since an entry cannot have the parity of two.
func (q *CQ) waiting() (count uint32) {
	for q.ring.written(q.consumer + count) {
		count++
	}
	return count
}

// moveTo copies the completions before the device's mark, which ends the old
// ring. Each moves up by one, so that they close the gap that the mark leaves.
func (q *CQ) moveTo(next *cqRing) error {
	count := q.waiting()
	acquireFromDevice()
	if count == 0 || q.ring.at(q.consumer+count-1).kind() != kindResized {
		return provider.Corrupt("the device left no mark of the resize", uint64(count))
	}
	if count > next.mask+1 {
		return fmt.Errorf("%w: %w: %d completions arrived while it was being shrunk", provider.ErrBroken, fault.ErrOverrun, count-1)
	}
	for index := q.consumer; index != q.consumer+count-1; index++ {
		e := *q.ring.at(index)
		e.last = e.last&^ownerBit | next.owner(index+1)
		*next.at(index + 1) = e
	}
	q.consume(q.consumer + 1)
	return nil
}

// Destroy destroys the kernel's queue.
func (q *CQ) Destroy() error { return q.destroy(q.context.Kernel.DestroyCQ) }
