package provider

import (
	"sync"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/work"
)

// An Object is a queue with rings. Destroy comes first, then the last polls
// that can mention the object, then Free, which is called even if Destroy failed.
type Object interface {
	// Handle returns the kernel's handle.
	Handle() uint32
	// Destroy destroys the kernel's object.
	Destroy() error
	// Free releases the rings.
	Free() error
}

// CQSpec describes a completion queue to create.
type CQSpec struct {
	Size       int
	UserHandle uint64 // names the queue in events
	Channel    int    // descriptor of its completion channel, or NoChannel
	Vector     int
	Timestamps bool
	EntrySize  int // 0, 64 or 128; only for providers whose rings hardware writes
	// Failed is told of each completion without success, during Poll.
	Failed func(work.Completion)
}

// NoChannel is CQSpec.Channel with Caps.NoInterrupts.
const NoChannel = -1

// A CQ is a completion queue. Arm, EventRead and Resize hold the poll lock.
type CQ interface {
	Object
	// Poll moves completions to dst, which is lent. A count below len(dst) means that the ring
	// is empty. The completions before a corrupt entry come together with an error.
	Poll(dst []work.Completion) (int, error)
	// Size returns how many completions fit.
	Size() int
	// Arm asks for one event, at the next completion or the next solicited one.
	// Neither it nor EventRead is called with Caps.NoInterrupts.
	Arm(solicitedOnly bool) error
	// EventRead notes that one event was read from the completion channel.
	EventRead()
	// Resize changes the size and keeps the completions. ErrBroken means that the queue must not
	// be polled again; after other errors it is as it was. It is not called with Caps.FixedCQs.
	Resize(size int) error
}

// QPSpec describes a queue pair to create.
type QPSpec struct {
	PD             PD
	SendCQ, RecvCQ CQ
	SRQ            SRQ    // or nil
	UserHandle     uint64 // never 0
	Send           SendRules
	Recv           RecvRules
	// DCKey is the key that requests to a Service.Target must carry.
	DCKey uint64
	// PlainDoorbell rules out writing requests straight to the device.
	PlainDoorbell bool
}

// Command returns the provider-independent part of the command that creates the queue pair.
func (s *QPSpec) Command() abi.CreateQP {
	in := abi.CreateQP{
		UserHandle: s.UserHandle, PDHandle: s.PD.Handle, SendCQHandle: s.SendCQ.Handle(), RecvCQHandle: s.RecvCQ.Handle(),
		QPType: s.Send.Service.QPType, MaxSendWR: s.Send.Depth, MaxSendSGE: s.Send.MaxSGE, MaxInlineData: s.Send.MaxInline,
	}
	if s.SRQ != nil {
		in.IsSRQ, in.SRQHandle = 1, s.SRQ.Handle()
	} else {
		in.MaxRecvWR, in.MaxRecvSGE = s.Recv.Depth, s.Recv.MaxSGE
	}
	return in
}

// A QP is a queue pair. Before Reset and Free, uverbs polls both of its CQs
// empty, so a provider never has to take entries out of the middle of a ring.
type QP interface {
	Object
	// PostSend and PostRecv post requests up to the first that is refused. reqs is lent.
	PostSend(reqs []work.Send) (posted int, err error)
	PostRecv(reqs []work.Recv) (posted int, err error)
	// Number may be unknown for a Service.Target until it is ready to receive.
	Number() uint32
	// Sends and Recvs return the common part of the two queues' ledgers.
	Sends() *Sends
	Recvs() *Recvs
	// PostMarker posts a request with OpMarker, under the send lock. It is called only
	// in the error state, after an unsignalled request, and with room in the queue.
	PostMarker() error
	// Reset empties the queues after the kernel has reset the queue pair, under both locks.
	Reset()
}

// A Pauser is a QP whose driver needs help around a pause. Both methods hold the send lock.
type Pauser interface {
	// BeforePause comes ahead of the transition to SQD, and AfterResume follows the one back.
	BeforePause()
	AfterResume() error
}

// A Resetter is a QP whose driver needs further transitions ahead of a reset.
type Resetter interface {
	BeforeReset(paused bool) error
}

// A ReceiveFlusher is a QP whose device does not flush receives that are posted in the error state.
type ReceiveFlusher interface {
	// FlushReceives flushes them. It is called in that state, between other transitions.
	FlushReceives() error
}

// A FailureFinder is a QP whose provider can fail a request that the device took for a success.
type FailureFinder interface {
	// FoundFailure reports whether c is such a completion. The device must then be put in the error state.
	FoundFailure(c *work.Completion) bool
}

// SRQSpec describes a shared receive queue to create.
type SRQSpec struct {
	PD         PD
	UserHandle uint64
	Rules      RecvRules
	// PostLock is the lock that uverbs holds for posting. A poller may take it, to post a request again.
	PostLock sync.Locker
}

// An SRQ is a shared receive queue. The pollers of several CQs can retire its requests at once.
type SRQ interface {
	Object
	// PostRecv is as for a QP.
	PostRecv(reqs []work.Recv) (posted int, err error)
	// SetLimit arms the limit event.
	SetLimit(limit int) error
	// Resize is called only with Caps.SRQResize, under the post lock. Its errors are those of CQ.Resize.
	Resize(depth int) error
}
