//go:build linux && (amd64 || arm64)

package mlx5

import (
	"bytes"
	"errors"
	"strings"
	"syscall"
	"testing"
	"unsafe"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// oldSystem opens a device as Linux did before it had the ioctl interface, or the fields of our first request.
type oldSystem struct {
	kernel.System
	kernel.File
}

func (s oldSystem) Open(kernel.Device) (kernel.File, error) { return s, nil }
func (oldSystem) Call(*kernel.Method) error                 { return syscall.ENOTTY }
func (oldSystem) Write(*kernel.Command) error               { return syscall.EOPNOTSUPP }

func TestOldKernelsAndDevicesAreRefused(t *testing.T) {
	want := func(err error, text string) {
		if t.Helper(); !errors.Is(err, fault.ErrUnsupported) || !strings.Contains(err.Error(), text) {
			t.Errorf("got %v, want ErrUnsupported with %q", err, text)
		}
	}
	for text, change := range map[string]func(*fakeKernel){
		"Linux 5.7":      func(f *fakeKernel) { f.limits.TotBFRegs = 16 },
		"newer firmware": func(f *fakeKernel) { f.limits.CQEVersion = 0 },
	} {
		f := newFakeKernel()
		change(f)
		_, err := f.open()
		if want(err, text); len(f.mapped) != 0 {
			t.Errorf("%s: %d mappings are left", text, len(f.mapped))
		}
	}
	k, err := kernel.Open(oldSystem{}, kernel.Device{DriverABI: 1})
	if err == nil {
		_, err = Driver.Open(k)
	}
	want(err, "Linux 5.7")
}

func TestCQNamesAnyUAR(t *testing.T) {
	for _, test := range []struct {
		uar    uint32
		narrow bool
	}{{1<<16 - 1, true}, {1 << 16, false}, {1<<24 - 32, false}} {
		r := newRig(t, func(f *fakeKernel) { f.uarBase, f.narrowUARs = test.uar, test.narrow })
		if q := r.newQP(r.newCQ(provider.CQSpec{Size: 1}), qpSpec(1)); r.cqUAR != test.uar || q.in.BFRegIndex != test.uar+1 {
			t.Errorf("from UAR %#x on, the CQ has %#x and the QP %#x", test.uar, r.cqUAR, q.in.BFRegIndex)
		}
	}
	r := newRig(t, func(f *fakeKernel) { f.uarBase, f.narrowUARs = 1<<16, true })
	if _, err := r.NewCQ(provider.CQSpec{Size: 1}); !errors.Is(err, fault.ErrUnsupported) || !strings.Contains(err.Error(), "Linux 6.11") {
		t.Errorf("on an older kernel: %v", err)
	}
}

func TestCapsFollowKernelAndDevice(t *testing.T) {
	paging := func(f *fakeKernel) { f.device.ODPCaps.GeneralCaps = abi.ODPSupport }
	if got := newRig(t, paging).Caps(); got.MaxInline != 940 || !got.Timestamps || !got.DMABuf {
		t.Errorf("got %+v", got)
	}
	if newRig(t).Caps().DMABuf {
		t.Error("dma-bufs without on-demand paging")
	}
	r := newRig(t, paging, func(f *fakeKernel) {
		f.limits.ClockInfoVersions, f.limits.MaxSQDescSz = 0, 512
		f.refuse[[2]uint16{abi.ObjectMR, abi.MethodRegDMABufMR}] = syscall.EPROTONOSUPPORT
	})
	if got := r.Caps(); got.MaxInline != 444 || got.Timestamps || got.DMABuf {
		t.Errorf("got %+v", got)
	}
}

func TestQueuePairsGetRegistersOfTheirOwnUpToABound(t *testing.T) {
	for name, test := range map[string]struct {
		pageSize    int
		uarsPerPage uint32
		pages, own  int // own counts the QPs with a register: a page's are all used
	}{
		"4 KiB pages": {4096, 1, 9, 16}, "64 KiB pages": {65536, 1, 9, 16}, "64 KiB pages of 4 KiB UARs": {65536, 16, 2, 32},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, func(f *fakeKernel) { f.pageSize, f.limits.NumUARsPerPage = test.pageSize, test.uarsPerPage })
			cq := r.newCQ(provider.CQSpec{Size: 64})
			registers := map[[2]uint32]bool{}
			for i := range 40 {
				q := r.newQP(cq, qpSpec(2))
				clear(q.page)
				q.post(work.Send{Local: local})
				wqe := q.fetch()[0]
				offset := bytes.Index(q.page, wqe)
				switch register := [2]uint32{q.in.BFRegIndex, uint32(offset)}; {
				case i >= test.own:
					if q.in.BFRegIndex != firstUAR || offset >= 0 || !bytes.HasPrefix(q.page[0x800:], wqe[:8]) {
						t.Fatalf("QP %d does not ring the plain doorbell", i)
					}
				case registers[register] || offset != 0x800 && offset != 0xa00:
					t.Fatalf("QP %d wrote to offset %#x of UAR %d", i, offset, q.in.BFRegIndex)
				default:
					registers[register] = true
				}
			}
			if len(r.uarPages) != test.pages {
				t.Errorf("%d pages of UARs, want %d", len(r.uarPages), test.pages)
			}
		})
	}
}

func TestRegisterIsReusedAtItsNextHalf(t *testing.T) {
	r := newRig(t)
	cq := r.newCQ(provider.CQSpec{Size: 4})
	first := r.newQP(cq, qpSpec(2))
	first.post(work.Send{Local: local})
	r.close(first)
	second := r.newQP(cq, qpSpec(2))
	wantHex(t, second.words, "00000000 00000000")
	second.post(work.Send{Local: local})
	if second.in.DBAddr != first.in.DBAddr || bytes.Index(first.page, second.fetch()[0]) != 0x900 {
		t.Error("the second QP did not take up where the first left off")
	}
}

func TestWithoutFreeUARsTheDoorbellIsPlain(t *testing.T) {
	r := newRig(t)
	r.refuse[[2]uint16{abi.MLX5ObjectUAR, abi.MLX5MethodUARObjAlloc}] = syscall.ENOMEM
	if q := r.newQP(r.newCQ(provider.CQSpec{Size: 1}), qpSpec(1)); q.in.BFRegIndex != firstUAR {
		t.Errorf("the QP has UAR %d", q.in.BFRegIndex)
	}
}

func TestRecordOfAQueueThatWouldNotDieIsNotReused(t *testing.T) {
	r := newRig(t)
	cq := r.newCQ(provider.CQSpec{Size: 1})
	stuck := r.newQP(cq, qpSpec(1))
	r.refuse[[2]uint16{abi.ObjectQP, abi.MethodQPDestroy}] = syscall.EBUSY
	if err := stuck.Destroy(); !errors.Is(err, syscall.EBUSY) {
		t.Fatal(err)
	}
	r.check(stuck.Free())
	clear(r.refuse)
	if r.newQP(cq, qpSpec(1)).in.DBAddr == stuck.in.DBAddr {
		t.Error("two queue pairs share a doorbell record")
	}
}

func TestManySmallQueuePairsLockOnePageEach(t *testing.T) {
	const count = 2000
	r := newRig(t)
	spec := qpSpec(32)
	spec.Send.MaxInline, spec.Send.Ops = 28, 1<<work.OpSendInvalidate-1
	spec.SendCQ = r.newCQ(provider.CQSpec{Size: 1}).CQ
	spec.RecvCQ = spec.SendCQ
	for range count {
		qp, err := r.NewQP(spec)
		r.check(err)
		defer r.close(qp)
	}
	var pages int
	for _, memory := range r.mapped {
		pages += len(memory) / 4096
	}
	if locked := pages - len(r.uarPages) - 1; locked > 8<<20/4096 {
		t.Errorf("%d pages exceed a limit of 8 MiB", locked)
	}
}

func TestSendRingIsNeverSmallerThanLibmlx5s(t *testing.T) {
	r := newRig(t)
	spec := qpSpec(1)
	spec.Send.MaxInline, spec.Send.Ops = 0, provider.Ops(work.OpSend)
	if q := r.newQP(r.newCQ(provider.CQSpec{Size: 1}), spec); q.in.SQWQECount != 4 {
		t.Errorf("the ring has %d blocks", q.in.SQWQECount)
	}
}

func TestRefusedQueuesLeaveNothingBehind(t *testing.T) {
	r := newRig(t)
	cq := r.newCQ(provider.CQSpec{Size: 1})
	newQP := func(change func(*provider.QPSpec)) error {
		spec := qpSpec(1)
		spec.SendCQ, spec.RecvCQ = cq.CQ, cq.CQ
		change(&spec)
		_, err := r.NewQP(spec)
		return err
	}
	_, entryErr := r.NewCQ(provider.CQSpec{Size: 1, EntrySize: 32})
	_, srqErr := r.NewSRQ(provider.SRQSpec{Rules: provider.RecvRules{Depth: 1 << 15}})
	for name, err := range map[string]error{
		"entry size": entryErr, "SRQ depth": srqErr,
		"send depth": newQP(func(s *provider.QPSpec) { s.Send.Depth = 1<<13 + 1 }),
		"inline":     newQP(func(s *provider.QPSpec) { s.Send.MaxInline = 973 }),
		"recv depth": newQP(func(s *provider.QPSpec) { s.Recv.Depth = 1<<15 + 1 }),
		"recv SGEs":  newQP(func(s *provider.QPSpec) { s.Recv.MaxSGE = 33 }),
	} {
		if !errors.Is(err, fault.ErrInvalid) {
			t.Errorf("%s: %v", name, err)
		}
	}
	r.refuse[[2]uint16{abi.ObjectQP, abi.MethodQPCreate}] = syscall.ENOMEM
	r.refuse[[2]uint16{abi.ObjectCQ, abi.MethodCQCreate}] = syscall.ENOMEM
	r.refuse[[2]uint16{abi.ObjectSRQ, abi.MethodSRQCreate}] = syscall.ENOMEM
	_, cqErr := r.NewCQ(provider.CQSpec{Size: 1})
	_, srqErr = r.NewSRQ(provider.SRQSpec{Rules: provider.RecvRules{Depth: 1}})
	for _, err := range []error{cqErr, srqErr, newQP(func(*provider.QPSpec) {})} {
		if !errors.Is(err, syscall.ENOMEM) {
			t.Errorf("got %v, want the kernel's error", err)
		}
	}
}

func TestTime(t *testing.T) {
	const base, mask = int64(1_700_000_000e9), 1<<41 - 1
	for _, pageSize := range []int{4096, 65536} {
		r := newRig(t, func(f *fakeKernel) { f.pageSize = pageSize })
		// 6.5 ns for each tick, from half a nanosecond after base.
		info := abi.MLX5ClockInfo{Sign: 2, Nsec: uint64(base), Cycles: mask - 9, Frac: 1 << 22, Mult: 13 << 22, Shift: 23, Mask: mask}
		copy(r.clock, kernel.Bytes(&info))
		for ticks, want := range map[int64]int64{0: 0, 1: 7, 20: 130, -1: -6, -2: -13, 1 << 39: 13 << 38, -1 << 39: -13 << 38} {
			got, err := r.Time(info.Cycles + uint64(ticks))
			if err != nil || got.UnixNano()-base != want {
				t.Errorf("%d ticks are %d ns (%v), want %d", ticks, got.UnixNano()-base, err, want)
			}
		}
		r.clock[0]++
		if _, err := r.Time(0); err == nil {
			t.Error("read the clock in the middle of an update")
		}
	}
}

func TestLayouts(t *testing.T) {
	if unsafe.Sizeof(cqe{}) != cqeSize || unsafe.Sizeof(addressVector{}) != unsafe.Sizeof(provider.Vector{}) {
		t.Error("a struct has not the size of the device's")
	}
}
