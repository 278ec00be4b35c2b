//go:build linux && (amd64 || arm64)

package mlx5

import (
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

const endHex = "00000000 00000100 0000000000000000"

func TestReceiveLists(t *testing.T) {
	r := newRig(t)
	spec := qpSpec(4)
	spec.Recv.MaxSGE = 3
	q := r.newQP(r.newCQ(provider.CQSpec{Size: 4}), spec)
	sge := local[0]
	n, err := q.PostRecv([]work.Recv{{Local: local}, {Local: []work.SGE{{}}}, {Local: []work.SGE{sge, {}, sge}}, {Local: []work.SGE{sge, sge, sge}}})
	if n != 4 || err != nil {
		t.Fatal(n, err)
	}
	for i, want := range []string{localHex + endHex, endHex, localHex + localHex + endHex, localHex + localHex + localHex + endHex} {
		wantHex(t, q.recvMemory[i*64:], want)
	}
	if _, err := q.PostRecv([]work.Recv{{Local: local}}); !errors.Is(err, fault.ErrQueueFull) {
		t.Errorf("a fifth receive: %v", err)
	}
}

func TestReceivesBeforeARefusedOneArePosted(t *testing.T) {
	for name, bad := range map[string][]work.SGE{
		"too short": {{Len: 7}}, "too long": {{Len: provider.BadSliceLen}}, "too many": {local[0], local[0]},
	} {
		r := newRig(t)
		spec := qpSpec(4)
		spec.Recv.MinLen = 8
		q := r.newQP(r.newCQ(provider.CQSpec{Size: 4}), spec)
		if n, err := q.PostRecv([]work.Recv{{Local: local}, {Local: bad}}); n != 1 || !errors.Is(err, fault.ErrInvalid) {
			t.Errorf("%s: posted %d: %v", name, n, err)
		}
		wantHex(t, q.words, "00000001")
	}
}

// The bit that 2 GiB would need marks inline data, so that length is written as 0.
func TestTheLongestRange(t *testing.T) {
	const want = "00000000 00000007 0000000000000009"
	longest, tooLong := []work.SGE{{Addr: 9, Len: 1 << 31, Key: 7}}, []work.SGE{{Len: 1<<31 + 1}}
	r := newRig(t)
	spec := qpSpec(4)
	spec.Send.MaxMessage = provider.MaxMessage
	q := r.newQP(r.newCQ(provider.CQSpec{Size: 4}), spec)
	q.post(work.Send{Local: longest})
	wantHex(t, q.sendMemory[segmentSize:], want)

	s, _ := r.newSRQ(3)
	for name, queue := range map[string]struct {
		post func([]work.Recv) (int, error)
		list []byte
	}{"own": {q.PostRecv, q.recvMemory}, "shared": {s.PostRecv, s.wqes[segmentSize:]}} {
		if n, err := queue.post([]work.Recv{{Local: longest}, {Local: tooLong}}); n != 1 || !errors.Is(err, fault.ErrInvalid) {
			t.Errorf("the %s queue took %d: %v", name, n, err)
		}
		wantHex(t, queue.list, want)
	}
}

func TestReceivesStopAtAFullQueue(t *testing.T) {
	r := newRig(t)
	q := r.newQP(r.newCQ(provider.CQSpec{Size: 4}), qpSpec(3))
	s, _ := r.newSRQ(3)
	for name, post := range map[string]func([]work.Recv) (int, error){"own": q.PostRecv, "shared": s.PostRecv} {
		for _, step := range []struct {
			count, posted int
			err           error
		}{{0, 0, nil}, {1, 1, nil}, {3, 2, fault.ErrQueueFull}, {1, 0, fault.ErrQueueFull}, {0, 0, nil}} {
			if n, err := post(make([]work.Recv, step.count)); n != step.posted || !errors.Is(err, step.err) {
				t.Errorf("the %s queue took %d, with %v; want %+v", name, n, err, step)
			}
		}
	}
	wantHex(t, q.words, "00000003")
	wantHex(t, s.words, "00000003")
}

func TestReceiveCounterWraps(t *testing.T) {
	r := newRig(t)
	q := r.newQP(r.newCQ(provider.CQSpec{Size: 2}), qpSpec(3))
	for i := range uint32(1<<16 + 8) {
		_, err := q.PostRecv([]work.Recv{{ID: uint64(i), Local: []work.SGE{{Len: 1, Key: i}}}})
		r.check(err)
		if be.Uint32(q.words) != (i+1)&0xffff || be.Uint32(q.recvMemory[i%4*16+4:]) != i {
			t.Fatalf("receive %d: record %x, ring %x", i, q.words, q.recvMemory)
		}
		q.cq.push(q, 2, i)
		if got := q.cq.pollAll(); len(got) != 1 || got[0].ID != uint64(i) {
			t.Fatalf("receive %d: polled %+v", i, got)
		}
	}
}

// A testSRQ is an SRQ with the device's view of it.
type testSRQ struct {
	*SRQ
	wqes, words []byte
	next, taken uint16
}

func (r *rig) newSRQ(depth uint32) (*testSRQ, *testQP) {
	srq, err := r.NewSRQ(provider.SRQSpec{Rules: provider.RecvRules{Depth: depth, MaxSGE: 1, Shared: true}, PostLock: new(sync.Mutex)})
	r.check(err)
	r.t.Cleanup(func() { r.close(srq) })
	in := decode[abi.MLX5CreateSRQ](r.driverIn)
	spec := qpSpec(2)
	spec.SRQ = srq
	return &testSRQ{SRQ: srq.(*SRQ), wqes: r.at(in.BufAddr, provider.RingSize(depth+1)*32), words: r.at(in.DBAddr, 4)},
		r.newQP(r.newCQ(provider.CQSpec{Size: 8}), spec)
}

// consume follows the list, and returns a slot with the key of its buffer.
func (s *testSRQ) consume() (slot, key uint32, ok bool) {
	if uint32(s.taken) == be.Uint32(s.words) {
		return 0, 0, false
	}
	slot = uint32(s.next)
	wqe := s.wqes[slot*32:]
	s.next, s.taken = be.Uint16(wqe[2:]), s.taken+1
	return slot, be.Uint32(wqe[20:]), true
}

func TestSharedReceivesCompleteInAnyOrder(t *testing.T) {
	const depth = 7 // which leaves only the one spare WQE
	r := newRig(t)
	s, q := r.newSRQ(depth)
	random := rand.New(rand.NewPCG(3, 4))
	var taken [][2]uint32
	for id := uint32(1); id < 1<<16+64; {
		for {
			if _, err := s.PostRecv([]work.Recv{{ID: uint64(id), Local: []work.SGE{{Len: 1, Key: id}}}}); errors.Is(err, fault.ErrQueueFull) {
				break
			}
			id++
		}
		for slot, key, ok := s.consume(); ok; slot, key, ok = s.consume() {
			taken = append(taken, [2]uint32{slot, key})
		}
		if len(taken) != depth {
			t.Fatalf("the device holds %d receives of a full queue", len(taken))
		}
		for range 1 + random.IntN(depth) {
			i := random.IntN(len(taken))
			q.cq.push(q, 2, taken[i][0])
			if got := q.cq.pollAll(); len(got) != 1 || got[0].ID != uint64(taken[i][1]) {
				t.Fatalf("buffer %d completed as %+v", taken[i][1], got)
			}
			taken = slices.Delete(taken, i, i+1)
		}
	}
}

func TestSharedReceiveIsPostedAgainAfterAPageFault(t *testing.T) {
	r := newRig(t)
	s, q := r.newSRQ(1)
	_, err := s.PostRecv([]work.Recv{{ID: 5, Local: local}})
	r.check(err)
	slot, _, _ := s.consume()
	copy(q.cq.push(q, 14, slot)[54:], []byte{0x93, 0x22})
	if got := q.cq.pollAll(); len(got) != 0 || len(q.cq.failures) != 0 {
		t.Fatalf("the fault was reported: %+v", got)
	}
	again, key, ok := s.consume()
	if !ok || again == slot || key != local[0].Key {
		t.Fatalf("slot %d has key %#x, posted: %v", again, key, ok)
	}
	q.cq.push(q, 2, again)
	if got := q.cq.pollAll(); len(got) != 1 || got[0].ID != 5 {
		t.Fatalf("polled %+v", got)
	}
}
