package mlx5

import (
	"errors"
	"math/bits"
	"sync"
	"unsafe"

	"golang.org/x/sys/cpu"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/memorder"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/internal/spin"
	"github.com/pureverbs/pureverbs/work"
)

// An SRQ is a shared receive queue. Its requests complete in any order, so its
// WQEs form a list: the first segment of each names the next, and the device
// follows as many links as the record counts. A posted WQE's link must already
// be final, so the list always ends in a spare one.
type SRQ struct {
	object
	ring     recvRing
	postLock sync.Locker

	_      cpu.CacheLinePad
	ledger provider.UnorderedRecvs // its tags are the numbers of WQEs, and its free list has the order of theirs

	_          cpu.CacheLinePad
	retireLock spin.Lock // guards tail and the ledger's retiring against other CQs' pollers
	tail       uint32    // the last free WQE
}

func (c *context) NewSRQ(spec provider.SRQSpec) (provider.SRQ, error) {
	rules := spec.Rules
	err := errors.Join(
		checkLimit("Depth", rules.Depth, min(c.limits.MaxSRQRecvWR, maxRingEntries)-1),
		checkLimit("MaxSGE", rules.MaxSGE, c.maxRecvSegments()-1))
	if err != nil {
		return nil, err
	}
	entries, stride := provider.RingSize(rules.Depth+1), provider.RingSize(max(rules.MaxSGE, 1)+1)*segmentSize
	object, err := c.newObject(int(entries * stride))
	if err != nil {
		return nil, err
	}
	s := &SRQ{object: object, postLock: spec.PostLock}
	s.ring = recvRing{start: unsafe.Pointer(&s.memory[0]), mask: entries - 1, stride: uintptr(stride)}
	s.ledger.Init(rules, entries)
	for number := uint32(1); number < entries; number++ {
		s.link(number)
	}

	// The kernel derives the ring's shape from these two numbers.
	in := abi.CreateSRQ{UserHandle: spec.UserHandle, PDHandle: spec.PD.Handle, MaxWR: entries - 1, MaxSGE: stride/segmentSize - 1}
	driver := abi.MLX5CreateSRQ{BufAddr: kernel.Address(s.memory), DBAddr: s.record.address()}
	resp, err := c.Kernel.CreateSRQ(in, kernel.DriverData{In: kernel.Bytes(&driver), Out: kernel.Bytes(&abi.MLX5CreateSRQResp{})})
	if err != nil {
		return nil, errors.Join(err, s.Free())
	}
	s.handle, s.live = resp.SRQHandle, true
	return s, nil
}

// link appends a free WQE to the list.
func (s *SRQ) link(number uint32) {
	*(*uint32)(unsafe.Add(s.ring.start, uintptr(s.tail)*s.ring.stride)) = bits.ReverseBytes32(number)
	s.tail = number
}

// PostRecv writes requests into the list up to the first that is refused.
//
// It shares lister with QP.PostRecv, but not the tests around it: a shared function would return a flag that every request must test.
func (s *SRQ) PostRecv(reqs []work.Recv) (int, error) {
	ledger, ring := &s.ledger, &s.ring
	seq := ledger.Posted
	end := seq + ledger.Fit(len(reqs))
	if seq == end {
		return 0, ledger.RefusalOfFirst(reqs[:len(reqs):len(reqs)])
	}
	r := unsafe.SliceData(reqs)
posting:
	for ; ; r = provider.Next(r) {
		number := ledger.Tag(seq)
		wqe, size := unsafe.Add(ring.start, uintptr(number)*ring.stride), uintptr(segmentSize)
		switch {
		case len(r.Local) == 1 && int32(r.Local[0].Len) > 0:
			size = 2 * segmentSize
			(*dataSegment)(unsafe.Add(wqe, segmentSize)).set(&r.Local[0])
		case uint(len(r.Local)-1) < uint(ledger.MaxSGE):
			var length uint64
			size, length = lister()(wqe, size, r.Local)
			if length > lengthMask {
				if length > provider.MaxMessage {
					break posting
				}
				trimLength(wqe, size)
			}
		case len(r.Local) != 0:
			break posting
		}
		if size != ring.stride {
			*(*segment)(unsafe.Add(wqe, size)) = endOfList()
		}
		ledger.Record(number, r.ID)
		seq++
		if seq == end {
			if uint(seq-ledger.Posted) != uint(len(reqs)) {
				r = provider.Next(r)
				break
			}
			s.publish(seq)
			return len(reqs), nil
		}
	}
	return s.stop(r, seq)
}

func (s *SRQ) publish(seq uint32) {
	memorder.StoreRelease(&s.ledger.Posted, seq)
	releaseToDevice(&s.record[recordRecv], abi.BE32(bits.ReverseBytes32(seq&counterMask)))
}

// stop is QP.stopRecvs for a shared queue.
func (s *SRQ) stop(r *work.Recv, seq uint32) (int, error) {
	posted := int(seq - s.ledger.Posted)
	s.publish(seq)
	return posted, s.ledger.Refusal(r)
}

// retire frees a WQE and puts its request's ID in c, or returns false if none is pending there.
func (s *SRQ) retire(number uint32, c *work.Completion) bool {
	s.retireLock.Lock()
	slot := s.ledger.Find(number)
	if slot != nil {
		c.ID = slot.ID
		s.link(number) // ahead of the room, which lets the poster take the WQE before it
		s.ledger.Retire(slot)
	}
	s.retireLock.Unlock()
	return slot != nil
}

// repost posts the request in a WQE again, after the device gave it up over a
// page fault in an on-demand region. The kernel still reads the old WQE to
// resolve the fault, and as the last of the list it is the last to be reused.
func (s *SRQ) repost(number uint32) bool {
	s.postLock.Lock()
	defer s.postLock.Unlock()
	var old work.Completion
	if !s.retire(number, &old) {
		return false
	}
	list := func(number uint32) []byte {
		return unsafe.Slice((*byte)(s.ring.at(number)), s.ring.stride)[segmentSize:]
	}
	next := s.ledger.Tag(s.ledger.Posted)
	copy(list(next), list(number))
	s.ledger.Record(next, old.ID)
	s.publish(s.ledger.Posted + 1)
	return true
}

// SetLimit arms the limit event.
func (s *SRQ) SetLimit(limit int) error {
	in := abi.ModifySRQ{SRQHandle: s.handle, AttrMask: abi.SRQAttrLimit, SRQLimit: uint32(limit)}
	return s.context.Kernel.ModifySRQ(in, kernel.DriverData{}, nil)
}

// Resize fails, as the driver has no such command.
func (*SRQ) Resize(int) error {
	return fault.Unsupported("mlx5 cannot resize a shared receive queue; create a larger one")
}

// Destroy destroys the kernel's queue.
func (s *SRQ) Destroy() error { return s.destroy(s.context.Kernel.DestroySRQ) }
