package rxe

import (
	"errors"
	"unsafe"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// A CQ is a completion queue.
type CQ struct {
	ring ring
	// recent is the queue pair of the last completion, which saves the next a
	// chain of loads through the table. It is never nil, but may have been freed.
	recent  *QP
	context *context
	failed  func(work.Completion)

	handle               uint32
	armAll, armSolicited kernel.Trigger
}

const cqeSize = unsafe.Sizeof(abi.WC{})

func (c *context) NewCQ(spec provider.CQSpec) (provider.CQ, error) {
	var driver abi.RxeCreateCQResp
	in := abi.ExCreateCQ{UserHandle: spec.UserHandle, CQE: uint32(spec.Size), CompVector: uint32(spec.Vector), CompChannel: int32(spec.Channel)}
	resp, err := c.Kernel.CreateCQ(in, kernel.DriverData{Out: kernel.Bytes(&driver)})
	if err != nil {
		return nil, err
	}
	q := &CQ{
		recent: noQP, context: c, failed: spec.Failed, handle: resp.CQHandle,
		armAll: c.Kernel.PrepareArm(resp.CQHandle, false), armSolicited: c.Kernel.PrepareArm(resp.CQHandle, true),
	}
	if q.ring, err = mapRing(c.Kernel.File, driver.MI, in.CQE, cqeSize); err != nil {
		return nil, errors.Join(err, q.Destroy())
	}
	return q, nil
}

// Size returns how many completions fit.
func (q *CQ) Size() int { return int(q.ring.mask) }

// Arm asks for one event.
func (q *CQ) Arm(solicitedOnly bool) error {
	if solicitedOnly {
		return q.armSolicited.Fire(true)
	}
	return q.armAll.Fire(true)
}

// EventRead does nothing: the kernel keeps no count that we must follow.
func (*CQ) EventRead() {}

// Resize has the kernel move the completions to the start of a new ring.
func (q *CQ) Resize(size int) error {
	var driver abi.RxeResizeCQResp
	if _, err := q.context.Kernel.ResizeCQ(q.handle, uint32(size), kernel.DriverData{Out: kernel.Bytes(&driver)}); err != nil {
		return err
	}
	return q.ring.replace(q.context.Kernel.File, driver.MI, uint32(size), cqeSize)
}

// Handle returns the kernel's handle.
func (q *CQ) Handle() uint32 { return q.handle }

// Destroy destroys the kernel's queue.
func (q *CQ) Destroy() error { return q.context.Kernel.DestroyCQ(q.handle) }

// Free unmaps the ring.
func (q *CQ) Free() error { return q.ring.unmap(q.context.Kernel.File) }
