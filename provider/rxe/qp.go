package rxe

import (
	"errors"
	"math"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/cpu"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/provider"
)

// A QP is a queue pair.
type QP struct {
	sends provider.OrderedSends

	// tag is what sendTag and recvTag have in common until the queue pair is freed, and then a value that no tag has.
	tag      atomic.Uint64
	sendRing ring
	sendTag  uint64
	doorbell kernel.Trigger
	// firstIndex and firstRecvIndex are where the first requests since the last reset went.
	firstIndex, firstRecvIndex uint32
	// hasFetched is set ahead of the first read or atomic. From then on, the poller looks for unanswered ones.
	hasFetched atomic.Bool
	recvRing   ring
	recvTag    uint64
	context    *context
	userHandle uint64
	index      uint32
	handle     uint32
	number     uint32

	_     cpu.CacheLinePad
	recvs provider.OrderedRecvs

	_ cpu.CacheLinePad
	// misanswered is the poller's: since a request was left unanswered, no success counts.
	misanswered bool
}

var _ interface {
	provider.Pauser
	provider.Resetter
	provider.ReceiveFlusher
	provider.FailureFinder
} = (*QP)(nil)

// noQP matches no completion.
var noQP = func() *QP {
	q := new(QP)
	q.tag.Store(math.MaxUint64)
	return q
}()

const (
	sgeSize     = unsafe.Sizeof(abi.RxeSGE{})
	sendWQESize = unsafe.Sizeof(abi.RxeSendWQE{})
	recvWQESize = unsafe.Sizeof(abi.RxeRecvWQE{})
)

func (c *context) NewQP(spec provider.QPSpec) (provider.QP, error) {
	in := spec.Command()
	in.MaxSendWR += spareSlots
	if spec.SRQ == nil {
		in.MaxRecvWR += spareSlots
	}
	var rings abi.RxeCreateQPResp
	resp, err := c.Kernel.CreateQP(in, kernel.DriverData{Out: kernel.Bytes(&rings)})
	if err != nil {
		return nil, err
	}
	q := &QP{context: c, userHandle: spec.UserHandle, handle: resp.QPHandle, number: resp.QPN, doorbell: c.Kernel.PrepareDoorbell(resp.QPHandle)}
	q.index = c.qps.Add(q)
	q.sendTag, q.recvTag = newTag(tagSend, q.index), newTag(tagRecv, q.index)
	q.tag.Store(q.sendTag >> tagSharedShift)

	payload := max(uintptr(in.MaxSendSGE)*sgeSize, uintptr(in.MaxInlineData), provider.WordSize)
	q.sendRing, err = mapRing(c.Kernel.File, rings.SQMI, in.MaxSendWR, sendWQESize+payload)
	if err == nil && spec.SRQ == nil {
		q.recvRing, err = mapRing(c.Kernel.File, rings.RQMI, in.MaxRecvWR, recvWQESize+uintptr(in.MaxRecvSGE)*sgeSize)
	}
	if err != nil {
		return nil, errors.Join(err, q.Destroy(), q.Free())
	}
	q.sends.Init(spec.Send, spec.Send.Depth)
	q.recvs.Init(spec.Recv)
	return q, nil
}

// Handle returns the kernel's handle.
func (q *QP) Handle() uint32 { return q.handle }

// Number returns the queue pair's number on the wire.
func (q *QP) Number() uint32 { return q.number }

// Sends returns the ledger of the send queue.
func (q *QP) Sends() *provider.Sends { return &q.sends.Sends }

// Recvs returns the ledger of the receive queue.
func (q *QP) Recvs() *provider.Recvs { return &q.recvs.Recvs }

// BeforeReset takes the kernel's queue pair to where a reset leaves it fit to be used again or destroyed.
func (q *QP) BeforeReset(paused bool) error {
	if paused { // while requests are still running, it leaves that state only for the error state
		if err := q.moveTo(abi.QPStateErr); err != nil {
			return err
		}
	}
	if q.context.hasRacyReset() { // the responder may still be acknowledging the message that the program has just polled
		kernel.AwaitPacketHandlers()
	}
	// Linux 6.12 rewinds its requester before it empties the send ring, and would go on to
	// send the cleared slots as writes. The second reset rewinds it to the right place. It also frees
	// a packet that was queued during the first, for which the queue pair's destruction would wait 50 s.
	return q.moveTo(abi.QPStateReset)
}

// FlushReceives tells the kernel again to enter the error state, which is when it flushes.
func (q *QP) FlushReceives() error { return q.moveTo(abi.QPStateErr) }

func (q *QP) moveTo(state uint8) error {
	return q.context.ModifyQP(q, abi.ModifyQP{QPHandle: q.handle, QPState: state, AttrMask: abi.QPAttrState})
}

// Reset forgets every request. The kernel has consumed them, and the rings' indices carry on.
func (q *QP) Reset() {
	q.firstIndex += q.sends.Posted
	q.firstRecvIndex += q.recvs.Posted
	q.sends.Reset()
	q.recvs.Reset()
	q.misanswered = false
}

// Destroy destroys the kernel's queue pair.
func (q *QP) Destroy() error { return q.context.Kernel.DestroyQP(q.handle) }

// Free unmaps the rings.
func (q *QP) Free() error {
	q.tag.Store(math.MaxUint64)
	q.context.qps.Remove(q.index)
	file := q.context.Kernel.File
	return errors.Join(q.sendRing.unmap(file), q.recvRing.unmap(file))
}
