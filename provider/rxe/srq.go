package rxe

import (
	"errors"
	"runtime"
	"unsafe"

	"golang.org/x/sys/cpu"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/internal/spin"
	"github.com/pureverbs/pureverbs/work"
)

// An SRQ is a shared receive queue. Its requests complete in any order.
type SRQ struct {
	ring ring
	// firstIndex is where the first request would have gone, if the ring had never been resized.
	firstIndex uint32
	context    *context
	index      uint32
	handle     uint32

	_      cpu.CacheLinePad
	ledger provider.UnorderedRecvs

	_          cpu.CacheLinePad
	retireLock spin.Lock // guards the ledger's retiring against other CQs' pollers, and against Resize
}

func (c *context) NewSRQ(spec provider.SRQSpec) (provider.SRQ, error) {
	var driver abi.RxeCreateSRQResp
	in := abi.CreateSRQ{UserHandle: spec.UserHandle, PDHandle: spec.PD.Handle, MaxWR: spec.Rules.Depth, MaxSGE: spec.Rules.MaxSGE}
	resp, err := c.Kernel.CreateSRQ(in, kernel.DriverData{Out: kernel.Bytes(&driver)})
	if err != nil {
		return nil, err
	}
	s := &SRQ{context: c, handle: resp.SRQHandle}
	s.ledger.Init(spec.Rules, spec.Rules.Depth)
	s.index = c.srqs.Add(s)
	if s.ring, err = mapRing(c.Kernel.File, driver.MI, in.MaxWR, s.wqeSize()); err != nil {
		return nil, errors.Join(err, s.Destroy(), s.Free())
	}
	return s, nil
}

func (s *SRQ) wqeSize() uintptr { return recvWQESize + uintptr(s.ledger.MaxSGE)*sgeSize }

// PostRecv writes requests into the ring up to the first that is refused.
func (s *SRQ) PostRecv(reqs []work.Recv) (int, error) {
	ledger := &s.ledger
	seq := ledger.Posted
	for i := range reqs[:ledger.Fit(len(reqs))] {
		r, wqe := &reqs[i], s.ring.slot(s.firstIndex+seq)
		count, length := uint32(0), uint64(0)
		if len(r.Local) != 0 {
			if uint(len(r.Local)) > uint(ledger.MaxSGE) {
				break
			}
			count, length = putList(unsafe.Add(wqe, recvWQESize), r.Local)
		}
		if length > provider.MaxMessage {
			break
		}
		slot := ledger.Tag(seq)
		setRecv((*abi.RxeRecvWQE)(wqe), newTag(tagShared, s.index)|uint64(slot), count, length)
		ledger.Record(slot, r.ID)
		seq++
	}
	posted := int(seq - ledger.Posted)
	ledger.Publish(seq)
	s.ring.produce(s.firstIndex + seq)
	if posted < len(reqs) {
		return posted, ledger.Refusal(&reqs[posted])
	}
	return posted, nil
}

// retire frees a slot and puts its request's ID in c, or returns false if none is pending there.
func (s *SRQ) retire(number uint32, c *work.Completion) bool {
	s.retireLock.Lock()
	slot := s.ledger.Find(number)
	if slot != nil {
		c.ID = slot.ID
		s.ledger.Retire(slot)
	}
	s.retireLock.Unlock()
	return slot != nil
}

// SetLimit arms the limit event.
func (s *SRQ) SetLimit(limit int) error {
	_, err := s.modify(abi.ModifySRQ{AttrMask: abi.SRQAttrLimit, SRQLimit: uint32(limit)})
	return err
}

// Resize moves the pending requests to a ring of another size.
func (s *SRQ) Resize(depth int) error {
	if pending := s.ledger.Pending(); uint32(depth) < pending {
		return fault.Invalid("%d receives are pending, more than the new depth of %d; poll some first", pending, depth)
	}
	info, err := s.modify(abi.ModifySRQ{AttrMask: abi.SRQAttrMaxWR, MaxWR: uint32(depth)})
	if err == nil {
		err = s.ring.replace(s.context.Kernel.File, info, uint32(depth), s.wqeSize())
	}
	if err != nil {
		return err
	}
	s.firstIndex = s.ring.header.ProducerIndex - s.ledger.Posted
	s.retireLock.Lock()
	s.ledger.Resize(uint32(depth))
	s.retireLock.Unlock()
	return nil
}

// modify returns the new ring's place through a pointer, which the kernel demands even for a limit.
func (s *SRQ) modify(in abi.ModifySRQ) (abi.MMInfo, error) {
	var (
		info abi.MMInfo
		pin  runtime.Pinner
	)
	pin.Pin(&info)
	defer pin.Unpin()
	in.SRQHandle = s.handle
	driver := abi.RxeModifySRQCmd{MmapInfoAddr: kernel.Address(kernel.Bytes(&info))}
	err := s.context.Kernel.ModifySRQ(in, kernel.DriverData{In: kernel.Bytes(&driver)}, kernel.Bytes(&info))
	return info, err
}

// Handle returns the kernel's handle.
func (s *SRQ) Handle() uint32 { return s.handle }

// Destroy destroys the kernel's queue.
func (s *SRQ) Destroy() error { return s.context.Kernel.DestroySRQ(s.handle) }

// Free unmaps the ring.
func (s *SRQ) Free() error {
	s.context.srqs.Remove(s.index)
	return s.ring.unmap(s.context.Kernel.File)
}
