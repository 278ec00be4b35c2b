package rxe

import (
	"bytes"
	"encoding/binary"
	"net/netip"
	"slices"
	"testing"
	"unsafe"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/internal/sim"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/work"
)

const ringHeaderSize = int(unsafe.Sizeof(abi.RxeQueueBuf{}))

func FuzzRingHeader(f *testing.F) {
	f.Add(uint32(7), uint32(7), uint16(ringHeaderSize+1024), uint32(4), uint8(48))
	f.Add(uint32(7), uint32(7), uint16(ringHeaderSize+1023), uint32(4), uint8(48))
	f.Add(uint32(1<<32-1), uint32(0), uint16(4096), uint32(4), uint8(1))
	f.Add(uint32(3), uint32(64), uint16(4096), uint32(1), uint8(48))
	f.Add(uint32(5), uint32(6), uint16(8), uint32(1), uint8(48))
	f.Fuzz(func(t *testing.T, mask, shift uint32, size uint16, count uint32, entrySize uint8) {
		memory := make([]byte, max(int(size), ringHeaderSize))
		header := (*abi.RxeQueueBuf)(unsafe.Pointer(&memory[0]))
		header.IndexMask, header.Log2ElemSize = mask, shift
		r, err := newRing(memory[:size], count, uintptr(entrySize))
		if err != nil {
			expect.Error(t, err, provider.ErrBroken)
			return
		}
		header.IndexMask, header.Log2ElemSize = ^mask, ^shift // it is not read again
		// The entries that were asked for, and the empty slot, lie apart and within the memory.
		free := uintptr(ringHeaderSize)
		for index := range count + 1 {
			at := uintptr(r.slot(index)) - uintptr(unsafe.Pointer(header))
			if at < free || at+uintptr(entrySize) > uintptr(size) {
				t.Fatalf("slot %d is at byte %d of %d", index, at, size)
			}
			free = at + uintptr(entrySize)
		}
		if last := uintptr(r.slot(1<<32-1)) - uintptr(unsafe.Pointer(header)); last+uintptr(entrySize) > uintptr(size) {
			t.Fatalf("the last slot is at byte %d of %d", last, size)
		}
	})
}

// A detachedFile maps copies of the kernel's rings, each between two guards, and has
// no doorbell. So the test alone plays the kernel's part in them.
type detachedFile struct {
	kernel.File
	guarded [][]byte
}

var guard = bytes.Repeat([]byte{0xa5}, 1024)

func (f *detachedFile) Map(offset uint64, size int, writable bool) ([]byte, error) {
	memory, err := f.File.Map(offset, size, writable)
	f.guarded = append(f.guarded, slices.Concat(guard, memory, guard))
	return f.ring(len(f.guarded) - 1), err
}

func (f *detachedFile) ring(i int) []byte {
	return slices.Clip(f.guarded[i][len(guard) : len(f.guarded[i])-len(guard)])
}

func (f *detachedFile) Prepare(*kernel.Command) kernel.Trigger { return f }
func (*detachedFile) Fire(bool) error                          { return nil }

// A queue is one that takes requests, with what it has accepted.
type queue struct {
	ring    []byte
	post    func(id uint64, variant byte) (int, error)
	isRecv  bool
	shared  bool
	posted  uint32
	tags    []uint64 // as the kernel read them, of the requests that it has not completed
	pending []uint64 // IDs of the requests that are not retired
}

// A corruptible is a CQ with two queue pairs, of which one has an SRQ.
type corruptible struct {
	t      *testing.T
	file   *detachedFile
	cq     *CQ
	queues []*queue
	lastID uint64
	// sound holds until something is written that no kernel would write.
	sound  bool
	pushed uint32
	polled uint32
}

const fuzzDepth = 3

// openDetached returns a device on a detachedFile, with a PD and a CQ, whose ring is the file's first.
func openDetached(t *testing.T) (device provider.Context, file *detachedFile, pd provider.PD, cq *CQ) {
	machine, err := new(sim.Fabric).NewDevice(netip.MustParseAddr("10.0.0.1"))
	expect.OK(t, err)
	listed, err := machine.Devices()
	expect.OK(t, err)
	k, err := kernel.Open(machine, listed[0])
	expect.OK(t, err)
	file = &detachedFile{File: k.File}
	k.File = file
	device, err = Driver.Open(k)
	expect.OK(t, err)
	pd, err = device.AllocPD()
	expect.OK(t, err)
	made, err := device.NewCQ(provider.CQSpec{Size: 4 * fuzzDepth, Channel: -1, Failed: func(work.Completion) {}})
	expect.OK(t, err)
	return device, file, pd, made.(*CQ)
}

func newCorruptible(t *testing.T) *corruptible {
	device, file, pd, cq := openDetached(t)
	c := &corruptible{t: t, file: file, cq: cq, sound: true}
	local := func(variant byte) []work.SGE { return slices.Repeat([]work.SGE{{Len: 8}}, int(variant%3)) }
	receiver := func(post func([]work.Recv) (int, error), shared bool) *queue {
		return &queue{isRecv: true, shared: shared, post: func(id uint64, variant byte) (int, error) {
			return post([]work.Recv{{ID: id, Local: local(variant)}})
		}}
	}
	rules := provider.RecvRules{Depth: fuzzDepth, MaxSGE: 2}
	srq, err := device.NewSRQ(provider.SRQSpec{PD: pd, Rules: rules})
	expect.OK(t, err)
	c.queues = append(c.queues, receiver(srq.(*SRQ).PostRecv, true))
	for _, shared := range []provider.SRQ{nil, srq} {
		made, err := device.NewQP(provider.QPSpec{PD: pd, SendCQ: cq, RecvCQ: cq, SRQ: shared, Recv: rules, Send: provider.SendRules{
			Depth: fuzzDepth, MaxSGE: 2, MaxInline: 48, MaxMessage: 100, Ops: provider.Ops(work.OpSend, work.OpSendImm), Service: provider.InfiniBand(0)[provider.RC],
		}})
		expect.OK(t, err)
		qp := made.(*QP)
		c.queues = append(c.queues, &queue{post: func(id uint64, variant byte) (int, error) {
			req := work.Send{ID: id, Local: local(variant)}
			if len(req.Local) == 0 {
				req.Inline = make([]byte, variant%49)
			}
			return qp.PostSend([]work.Send{req})
		}})
		if shared == nil {
			c.queues = append(c.queues, receiver(qp.PostRecv, false))
		}
	}
	for i, q := range c.queues {
		q.ring = c.file.ring(1 + i)
	}
	return c
}

// slotOf is how the kernel finds a slot: by sizes of its own, whatever the header says.
func slotOf(ring []byte, slots, index uint32) []byte {
	return ring[ringHeaderSize+int(index%slots)*((len(ring)-ringHeaderSize)/int(slots)):]
}

func headerOf(ring []byte) *abi.RxeQueueBuf { return (*abi.RxeQueueBuf)(unsafe.Pointer(&ring[0])) }

// post checks that room depends on polled completions alone, and not on the ring.
func (c *corruptible) post(q *queue, variant byte) {
	c.lastID++
	posted, err := q.post(c.lastID, variant)
	if len(q.pending) == fuzzDepth {
		expect.Error(c.t, err, fault.ErrQueueFull)
		return
	}
	slots := provider.RingSize(fuzzDepth + spareSlots + 1)
	if q.shared {
		slots = provider.RingSize(fuzzDepth + 1)
	}
	q.tags = append(q.tags, binary.NativeEndian.Uint64(slotOf(q.ring, slots, q.posted)))
	q.pending, q.posted = append(q.pending, c.lastID), q.posted+1
	if index := headerOf(q.ring).ProducerIndex; posted != 1 || err != nil || index != q.posted%slots {
		c.t.Fatalf("request %d: posted %d with the error %v, and left the index at %d", q.posted, posted, err, index)
	}
}

func (c *corruptible) push(wc abi.WC) {
	ring, slots := c.file.ring(0), uint32(c.cq.Size()+1)
	copy(slotOf(ring, slots, c.pushed), kernel.Bytes(&wc))
	c.pushed++
	headerOf(ring).ProducerIndex = c.pushed % slots
}

// poll checks that each completion retires a pending request, and reports whether the CQ still works.
func (c *corruptible) poll(room int) bool {
	done := make([]work.Completion, room+1)
	done[room].ID = 1<<64 - 1
	n, err := c.cq.Poll(done[:room])
	if c.sound && (err != nil || n != min(room, int(c.pushed-c.polled))) || done[room] != (work.Completion{ID: 1<<64 - 1}) {
		c.t.Fatalf("polled %+v and %v, with %d waiting and room for %d", done, err, c.pushed-c.polled, room)
	}
	if index := headerOf(c.file.ring(0)).ProducerIndex; uint64(index) > uint64(c.cq.Size()) && room > 0 && (n > 0 || err == nil) {
		c.t.Fatalf("polled %d completions and %v, up to the impossible index %d", n, err, index)
	}
	c.polled += uint32(n)
	for _, got := range done[:n] {
		owner := slices.IndexFunc(c.queues, func(q *queue) bool { return slices.Contains(q.pending, got.ID) })
		if owner < 0 || c.queues[owner].isRecv != got.Op.IsRecv() {
			c.t.Fatalf("%+v is of no pending request", got)
		}
		q := c.queues[owner]
		at := slices.Index(q.pending, got.ID)
		switch {
		case at > 0 && (c.sound || q.isRecv && !q.shared):
			c.t.Fatalf("%+v overtook request %d", got, q.pending[0])
		case q.shared:
			q.pending = slices.Delete(q.pending, at, at+1)
		default:
			q.pending = q.pending[at+1:]
		}
	}
	if err != nil {
		expect.Error(c.t, err, provider.ErrBroken)
	}
	return err == nil
}

// The steps of a script. Each takes four bytes: the step, a queue or ring, and two more.
const (
	stepPost = iota
	stepComplete
	stepPoll
	stepForge     // a completion with a tag that is near a real one
	stepScribble  // over a byte of any ring
	stepMoveIndex // of any ring, or its mask or slot size
	numberOfSteps
)

func (c *corruptible) take(step, which, x, y byte) bool {
	q, ring := c.queues[int(which)%len(c.queues)], c.file.ring(int(which)%len(c.file.guarded))
	switch step %= numberOfSteps; step {
	case stepPost:
		c.post(q, x)
	case stepComplete:
		if len(q.tags) > 0 {
			c.push(abi.WC{WRID: q.tags[0], Status: uint32(x % 8), WCFlags: uint32(y), SrcQP: uint32(y >> 7)})
			q.tags = q.tags[1:]
		}
	case stepPoll:
		return c.poll(int(x % 20))
	case stepForge:
		c.push(abi.WC{WRID: uint64(which%16)<<tagKindShift | uint64(x%8) | uint64(x>>3)<<(y>>2), Status: uint32(y % 2 * abi.WCStatusWRFlushErr)})
	case stepScribble:
		ring[(int(x)<<4+int(which>>4))%len(ring)] = y
	case stepMoveIndex:
		h := headerOf(ring)
		*[...]*uint32{&h.ProducerIndex, &h.ConsumerIndex, &h.IndexMask, &h.Log2ElemSize}[which>>6] = uint32(x) << (y % 32)
	}
	c.sound = c.sound && step < stepForge
	return true
}

func FuzzCorruptRings(f *testing.F) {
	var lap []byte
	for q := range byte(4) {
		lap = append(lap, stepPost, q, 1, 0, stepPost, q, q, 0, stepComplete, q, 0, 0, stepComplete, q, q, 2)
	}
	lap = append(lap, stepPoll, 0, 3, 0, stepPoll, 0, 19, 0)
	f.Add(bytes.Repeat(lap, 5))
	for _, damage := range [][]byte{
		{stepForge, 0, 0, 0}, {stepForge, 1, 0, 0}, {stepForge, 2, 7, 1}, {stepForge, 3, 0, 0}, {stepForge, 15, 0xff, 0xff},
		{stepMoveIndex, 0, 16, 0}, {stepMoveIndex, 0, 7, 0}, {stepMoveIndex, 0, 1, 31}, {stepMoveIndex, 0x42, 9, 9}, {stepMoveIndex, 0x83, 0xff, 24},
		{stepScribble, 0, 24, 0xff},
	} {
		f.Add(slices.Concat(lap, damage, lap[len(lap)-4:], lap))
		f.Add(slices.Concat(lap[:len(lap)-8], damage, lap))
	}
	f.Fuzz(func(t *testing.T, script []byte) {
		c := newCorruptible(t)
		for len(script) >= 4 && c.take(script[0], script[1], script[2], script[3]) {
			script = script[4:]
		}
		for i, memory := range c.file.guarded {
			if !bytes.HasPrefix(memory, guard) || !bytes.HasSuffix(memory, guard) {
				t.Errorf("memory beside ring %d was overwritten", i)
			}
		}
	})
}
