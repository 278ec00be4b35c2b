package provider

import (
	"math/bits"
	"sync/atomic"

	"golang.org/x/sys/cpu"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/memorder"
	"github.com/pureverbs/pureverbs/work"
)

// A ledger is the record of a queue's pending requests. On every device, only a polled
// completion makes room in it, because that is how hardware behaves. This file has what
// the ordered and the unordered kind share.

// counters count the requests of a queue. The poster and the poller hold different
// locks, and often run on different CPUs, so each has its counter on a cache line of its own.
type counters struct {
	Posted  uint32 // requests that the device may have seen
	_       cpu.CacheLinePad
	Retired uint32 // requests that a polled completion has ended
	_       cpu.CacheLinePad
}

// Pending returns the number of requests that are posted and not retired.
func (c *counters) Pending() uint32 {
	retired := memorder.LoadAcquire(&c.Retired)
	return memorder.LoadAcquire(&c.Posted) - retired
}

// Publish makes the records of the first posted requests visible to the
// poller. It must come before the device can see them.
func (c *counters) Publish(posted uint32) { memorder.StoreRelease(&c.Posted, posted) }

// Sends is the common part of a send queue's ledgers. It begins with what the poster
// writes, so a provider's own state for posting belongs just before it.
type Sends struct {
	// Unsignaled counts the requests since the last signalled one.
	Unsignaled uint32
	counters
	SendRules
	// Bounds has, for each operation, one more than the most bytes that it may move, or 0 if it is not allowed.
	Bounds [16]uint64
}

// SetRules replaces the rules, under the send lock.
func (s *Sends) SetRules(rules SendRules) {
	s.SendRules, s.Bounds = rules, [len(s.Bounds)]uint64{}
	for op := range work.OpRecv {
		most := rules.MaxMessage
		if limits, limited := rules.Service.Limits[op]; limited {
			most = min(most, limits.MaxLen)
		}
		if rules.Ops.Has(op) {
			s.Bounds[op] = uint64(most) + 1
		}
	}
}

// Roomy reports whether count is at least 1, and so many further requests fit whatever their flags. If not, Fit tells more.
func (s *Sends) Roomy(count int) bool {
	return uint(count-1) < uint(s.Depth-max(s.Posted-atomic.LoadUint32(&s.Retired), s.Unsignaled+1))
}

// Fit returns how many of reqs the queue can take, and an error unless that is all of them.
func (s *Sends) Fit(reqs []work.Send) (int, error) {
	room, run := s.Depth-s.Pending(), s.Unsignaled
	for i := range reqs {
		run++
		if reqs[i].Flags&work.Unsignaled == 0 {
			run = 0
		}
		if uint32(i) == room {
			return i, errSendQueueFull
		}
		if run >= s.Depth {
			return i, fault.Explain(fault.ErrUnsignaled,
				"%d unsignalled requests in a row would fill the send queue for ever, since only a completion makes room; signal at least one in every %[1]d", s.Depth)
		}
	}
	return len(reqs), nil
}

// Commit publishes the records of one post, after which there are seq requests. last is the
// last of its requests, which are adjacent. It must come before the device can see them.
func (s *Sends) Commit(last *work.Send, seq uint32) {
	run := uint32(0)
	for ; last.Flags&work.Unsignaled != 0; last = Previous(last) {
		run++
		if run == seq-s.Posted {
			run += s.Unsignaled
			break
		}
	}
	s.Unsignaled = run
	memorder.StoreRelease(&s.Posted, seq)
}

// Recvs is the common part of a receive queue's ledgers.
type Recvs struct {
	counters
	RecvRules
}

// Fit returns how many of count further requests the queue has room for.
func (s *Recvs) Fit(count int) uint32 {
	return uint32(min(uint(count), uint(s.Depth-s.Posted+atomic.LoadUint32(&s.Retired))))
}

// Refusal returns why r cannot follow the published requests. It is for an encoder that has stopped at r.
func (s *Recvs) Refusal(r *work.Recv) error {
	_, err := s.Check(r)
	switch {
	case err != nil:
		return err
	case s.Shared:
		return errSRQFull
	}
	return errRecvQueueFull
}

// RefusalOfFirst is for a post of which nothing fits. It returns nil if that is empty.
func (s *Recvs) RefusalOfFirst(reqs []work.Recv) error {
	if len(reqs) == 0 {
		return nil
	}
	return s.Refusal(&reqs[0])
}

// RingSize returns the smallest power of two that is at least n, and at least 1.
func RingSize(n uint32) uint32 { return 1 << bits.Len32(max(n, 1)-1) }
