//go:build linux && (amd64 || arm64)

package mlx5

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"syscall"
	"testing"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

func TestCompletionFields(t *testing.T) {
	for name, test := range map[string]struct {
		kind                 uint8
		datagram, infiniBand bool
		want                 work.Completion
	}{
		"send":       {kind: 2, want: work.Completion{Op: work.OpRecv}},
		"immediate":  {kind: 3, want: work.Completion{Op: work.OpRecv, Imm: 0x0a0b0c0d, HasImm: true}},
		"write":      {kind: 1, want: work.Completion{Op: work.OpRecvWrite, Imm: 0x0a0b0c0d, HasImm: true}},
		"invalidate": {kind: 4, want: work.Completion{Op: work.OpRecv, Invalidated: 0x0a0b0c0d}},
		"RoCE":       {kind: 2, datagram: true, want: work.Completion{Op: work.OpRecv, SourceQPN: 0x123456, HasHeader: true}},
		"InfiniBand": {kind: 2, datagram: true, infiniBand: true,
			want: work.Completion{Op: work.OpRecv, SourceQPN: 0x123456, HasHeader: true, SourceLID: 0x789a, ServiceLevel: 5}},
	} {
		for _, cq := range []provider.CQSpec{{Size: 1}, {Size: 1, EntrySize: 128, Timestamps: true}} {
			r := newRig(t, func(f *fakeKernel) {
				if test.infiniBand {
					f.limits.EthMinInline = 0
				}
			})
			spec := qpSpec(1)
			if test.datagram {
				spec.Send.Service = services[provider.UD]
			}
			q := r.newQP(r.newCQ(cq), spec)
			_, err := q.PostRecv([]work.Recv{{ID: 77, Local: local}})
			r.check(err)
			e := q.cq.push(q, test.kind, 0)
			be.PutUint16(e[22:], 0x789a)
			be.PutUint32(e[24:], 0x25123456)
			be.PutUint32(e[36:], 0x0a0b0c0d)
			be.PutUint32(e[44:], 1000)
			be.PutUint64(e[48:], 1<<40+3)
			want := test.want
			if want.ID, want.QPN, want.Len = 77, q.Number(), 1000; cq.Timestamps {
				want.Timestamp = 1<<40 + 3
			}
			if got := q.cq.pollAll(); len(got) != 1 || got[0] != want {
				t.Errorf("%s: got %+v, want %+v", name, got, want)
			}
		}
	}
}

func TestErrorCompletions(t *testing.T) {
	r := newRig(t)
	q := r.newQP(r.newCQ(provider.CQSpec{Size: 2, Timestamps: true}), qpSpec(2))
	var head uint32
	for syndrome, status := range map[byte]work.Status{1: 1, 2: 2, 4: 4, 5: 5, 6: 6, 0x10: 7, 0x11: 8, 0x12: 9, 0x13: 10, 0x14: 11, 0x15: 12, 0x16: 13, 0x22: 16, 0x77: 21} {
		q.post(work.Send{ID: 1, Op: work.OpRead, Flags: work.Unsignaled, Remote: remote, Local: local})
		r.check(q.PostMarker())
		_, err := q.PostRecv([]work.Recv{{ID: 2}})
		r.check(err)
		copy(q.cq.push(q, 13, head)[54:], []byte{0x51, syndrome})
		q.cq.push(q, 13, head+1)[55] = 5
		copy(q.cq.push(q, 14, 0)[54:], []byte{0x52, syndrome})
		head += 2

		q.cq.failures = nil
		want := []work.Completion{
			{ID: 1, Op: work.OpRead, QPN: q.Number(), Status: status, Vendor: 0x51},
			{ID: 2, Op: work.OpRecv, QPN: q.Number(), Status: status, Vendor: 0x52},
		}
		got := make([]work.Completion, 2) // no room for the marker, which must not use any
		if n, err := q.cq.Poll(got); n != 2 || err != nil || !slices.Equal(got, want) || !slices.Equal(q.cq.failures, want) {
			t.Fatalf("syndrome %#x: polled %d (%v) %+v, told of %+v", syndrome, n, err, got, q.cq.failures)
		}
	}
}

func TestArmCountsEventsNotArms(t *testing.T) {
	r := newRig(t)
	q := r.newQP(r.newCQ(provider.CQSpec{Size: 4}), qpSpec(4))
	q.post(work.Send{}, work.Send{}, work.Send{})
	q.fetch()
	q.cq.pollAll()
	for events := range 6 {
		for solicited := range 2 {
			r.check(q.cq.Arm(solicited == 1))
			command := fmt.Sprintf("%d%d000003", events%4, solicited)
			wantHex(t, q.cq.words, "00000003"+command)
			wantHex(t, r.uar(firstUAR)[0x20:], fmt.Sprintf("%s%08x", command, firstCQN+q.cq.Handle()))
		}
		q.cq.EventRead()
	}
}

// An index behind ours would bring an event for an entry that we have read, and one ahead would lose it.
func TestArmNamesTheFirstUnreadEntry(t *testing.T) {
	r := newRig(t)
	q := r.newQP(r.newCQ(provider.CQSpec{Size: 7}), qpSpec(8))
	q.cq.producer = 1<<24 - 16
	q.cq.consumer = q.cq.producer
	arm := func(after string, unread uint32) {
		t.Helper()
		r.check(q.cq.Arm(false))
		want := (q.cq.producer - unread) & 0xffffff
		if record, register := be.Uint32(q.cq.words[4:]), be.Uint32(r.uar(firstUAR)[0x20:]); record != want || register != want {
			t.Fatalf("after %s the record has %#x and the register %#x, want %#x", after, record, register, want)
		}
	}
	r.onResize = func(driver abi.MLX5ResizeCQ, in abi.ResizeCQ) error {
		q.cq.push(nil, kindResized, 0)
		q.cq.entries = r.at(driver.BufAddr, (in.CQE+1)*64)
		return nil
	}
	for round := range 6 {
		q.post(make([]work.Send, 3)...)
		q.fetch()
		arm("no poll", 3)
		_, err := q.cq.Poll(make([]work.Completion, 1))
		r.check(err)
		arm("a partial poll", 2)
		r.check(q.cq.Resize(15 >> (round % 2)))
		arm("a resize", 2)
		r.check(q.PostMarker())
		q.fetch()
		q.cq.pollAll()
		arm("an entry that is not reported", 0)
	}
}

func TestConsumerCounterWraps(t *testing.T) {
	for _, start := range []uint32{1<<24 - 8, 1<<32 - 8} {
		r := newRig(t)
		q := r.newQP(r.newCQ(provider.CQSpec{Size: 3}), qpSpec(4))
		q.cq.producer = start // an even lap, as is the first
		q.cq.consumer = start
		for range 6 {
			q.post(work.Send{}, work.Send{}, work.Send{})
			q.fetch()
			if got := q.cq.pollAll(); len(got) != 3 || be.Uint32(q.cq.words) != q.cq.producer&0xffffff {
				t.Fatalf("at %#x: polled %d, record %x", q.cq.producer, len(got), q.cq.words)
			}
		}
	}
}

func TestResizeKeepsCompletions(t *testing.T) {
	for _, entrySize := range []int{64, 128} {
		r := newRig(t)
		q := r.newQP(r.newCQ(provider.CQSpec{Size: 7, EntrySize: entrySize}), qpSpec(8))
		var posted, polled uint64
		complete := func(count int) {
			for range count {
				q.post(work.Send{ID: posted})
				posted++
			}
			q.fetch()
		}
		r.onResize = func(driver abi.MLX5ResizeCQ, in abi.ResizeCQ) error {
			q.cq.push(nil, 5, 0)
			q.cq.entries = r.at(driver.BufAddr, (in.CQE+1)*uint32(driver.CQESize))
			complete(1) // before the provider has moved the others
			return nil
		}
		for i := range 40 {
			complete(i % 6)
			size := []int{16, 7, 8}[i%3]
			if r.check(q.cq.Resize(size)); q.cq.Size() < size {
				t.Fatalf("size %d, want %d", q.cq.Size(), size)
			}
			for _, c := range q.cq.pollAll() {
				if c.ID != polled {
					t.Fatalf("polled %d, want %d", c.ID, polled)
				}
				polled++
			}
			if polled != posted || be.Uint32(q.cq.words) != q.cq.producer {
				t.Fatalf("polled %d of %d, record %x", polled, posted, q.cq.words)
			}
		}
	}
}

func TestResizeFailures(t *testing.T) {
	r := newRig(t)
	q := r.newQP(r.newCQ(provider.CQSpec{Size: 7}), qpSpec(8))
	q.post(make([]work.Send, 4)...)
	q.fetch()
	if err := q.cq.Resize(3); !errors.Is(err, fault.ErrInvalid) {
		t.Errorf("below the waiting completions: %v", err)
	}
	r.onResize = func(abi.MLX5ResizeCQ, abi.ResizeCQ) error { return syscall.ENOMEM }
	if err := q.cq.Resize(64); !errors.Is(err, syscall.ENOMEM) || len(q.cq.pollAll()) != 4 {
		t.Errorf("refused by the kernel: %v", err)
	}
	r.onResize = func(abi.MLX5ResizeCQ, abi.ResizeCQ) error { return nil }
	if err := q.cq.Resize(64); !errors.Is(err, provider.ErrBroken) {
		t.Errorf("without the device's mark: %v", err)
	}
}

func TestCorruptEntries(t *testing.T) {
	for name, corrupt := range map[string]func(e []byte){
		"user index":     func(e []byte) { e[33] = 0x7f },
		"QP number":      func(e []byte) { e[59], e[63] = e[59]+1, 13<<4 },
		"kind":           func(e []byte) { e[63] = 9 << 4 },
		"retired send":   func(e []byte) { e[61] = 0 },
		"unposted send":  func(e []byte) { e[61] = 3 },
		"absent receive": func(e []byte) { e[63] = 2 << 4 },
	} {
		r := newRig(t)
		q := r.newQP(r.newCQ(provider.CQSpec{Size: 4}), qpSpec(4))
		q.post(work.Send{}, work.Send{})
		q.cq.push(q, 0, 0)
		corrupt(q.cq.push(q, 0, 1))
		if n, err := q.cq.Poll(make([]work.Completion, 4)); n != 1 || !errors.Is(err, provider.ErrBroken) {
			t.Errorf("%s: polled %d: %v", name, n, err)
		}
	}
}

func TestCompletionsOfManyQueuesInterleave(t *testing.T) {
	r := newRig(t)
	cq := r.newCQ(provider.CQSpec{Size: 15})
	qps := []*testQP{r.newQP(cq, qpSpec(16)), r.newQP(cq, qpSpec(16))}
	random := rand.New(rand.NewPCG(7, 8))
	var want []work.Completion
	for id := range uint64(2000) {
		q := qps[random.IntN(4)/3]
		c := work.Completion{ID: id, QPN: q.Number(), Len: 8}
		if random.IntN(3) > 0 {
			q.post(work.Send{ID: id, Local: local})
			q.fetch()
		} else {
			_, err := q.PostRecv([]work.Recv{{ID: id, Local: local}})
			r.check(err)
			be.PutUint32(cq.push(q, 2, 0)[44:], 8)
			c.Op = work.OpRecv
		}
		if want = append(want, c); len(want) < cq.Size() && random.IntN(8) > 0 {
			continue
		}
		dst := slices.Repeat([]work.Completion{{Imm: 1, Timestamp: 1, Status: 1}}, 1+random.IntN(20))
		n, err := cq.Poll(dst)
		if err != nil || n != min(len(dst), len(want)) || !slices.Equal(dst[:n], want[:n]) {
			t.Fatalf("polled %+v (%v) with room for %d, want %+v", dst[:n], err, len(dst), want)
		}
		want = want[n:]
	}
}
