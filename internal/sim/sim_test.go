package sim

import (
	"bytes"
	"encoding/binary"
	"errors"
	"net/netip"
	"syscall"
	"testing"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/provider/rxe"
	"github.com/pureverbs/pureverbs/work"
)

// These tests cover what package uverbs keeps its callers from doing. The
// conformance suite covers the rest, and holds it against real kernels.

func wantErrno(t *testing.T, what string, err error, want syscall.Errno) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Errorf("%s: got %v, want %v", what, err, want)
	}
}

// A rig is a device with an RC queue pair that is connected to itself.
type rig struct {
	fabric Fabric
	device *Device
	kernel *kernel.Context
	pd     provider.PD
	cq     *rxe.CQ
	qp     *rxe.QP
}

func newRig(t *testing.T) *rig {
	r := &rig{}
	var err error
	r.device, err = r.fabric.NewDevice(netip.MustParseAddr("10.0.0.1"))
	expect.OK(t, err)
	listed, err := r.device.Devices()
	expect.OK(t, err)
	r.kernel, err = kernel.Open(r.device, listed[0])
	expect.OK(t, err)
	context, err := rxe.Driver.Open(r.kernel)
	expect.OK(t, err)
	r.pd, err = context.AllocPD()
	expect.OK(t, err)
	cq, err := context.NewCQ(provider.CQSpec{Size: 8, Channel: -1, Failed: func(work.Completion) {}})
	expect.OK(t, err)
	qp, err := context.NewQP(provider.QPSpec{
		PD: r.pd, SendCQ: cq, RecvCQ: cq, Recv: provider.RecvRules{Depth: 4, MaxSGE: 1},
		Send: provider.SendRules{Depth: 4, MaxSGE: 1, MaxInline: 64, MaxMessage: maxMessage, Ops: provider.AllOps, Service: context.Caps().Services[provider.RC]},
	})
	expect.OK(t, err)
	r.cq, r.qp = cq.(*rxe.CQ), qp.(*rxe.QP)
	in := abi.ModifyQP{
		QPHandle: qp.Handle(), PortNum: portNumber, QPAccessFlags: abi.AccessRemoteWrite, PathMTU: abi.MTU1024, DestQPNum: qp.Number(),
		Dest: abi.QPDest{DGID: r.device.Addr().As16(), SGIDIndex: 1, IsGlobal: 1, PortNum: portNumber},
	}
	for _, state := range []uint8{abi.QPStateInit, abi.QPStateRTR, abi.QPStateRTS} {
		in.QPState, in.AttrMask = state, abi.QPAttrState
		wantErrno(t, "transition without its attributes", r.kernel.ModifyQP(in, kernel.DriverData{}), syscall.EINVAL)
		in.AttrMask |= transitions[[2]uint8{state - 1, state}].required.rc
		expect.OK(t, r.kernel.ModifyQP(in, kernel.DriverData{}))
	}
	return r
}

// write writes data to the start of memory, and returns the status.
func (r *rig) write(t *testing.T, memory, data []byte) work.Status {
	mr, err := r.kernel.RegMR(r.pd.Handle, memory, kernel.Address(memory), abi.AccessLocalWrite|abi.AccessRemoteWrite, kernel.DriverData{})
	expect.OK(t, err)
	remote := work.Remote{Addr: kernel.Address(memory), Len: uint64(len(data)), Key: mr.RKey}
	_, err = r.qp.PostSend([]work.Send{{Op: work.OpWrite, Inline: data, Remote: remote}})
	expect.OK(t, err)
	var done [2]work.Completion
	if n, err := r.cq.Poll(done[:]); n != 1 || err != nil {
		t.Fatalf("%d completions after the doorbell, error %v", n, err)
	}
	return done[0].Status
}

func TestWriteStaysInBounds(t *testing.T) {
	r, memory, data := newRig(t), make([]byte, 32), []byte("twenty-four bytes, exact")
	if status := r.write(t, memory[:24], data); status != work.StatusSuccess || !bytes.Equal(memory[:24], data) {
		t.Fatalf("status %v, memory %q", status, memory)
	}
	if status := r.write(t, memory[9:], data); status != work.StatusRemoteAccess || !bytes.Equal(memory[:24], data) {
		t.Fatalf("one byte too many: status %v, memory %q", status, memory)
	}
}

func TestParentsOutliveChildren(t *testing.T) {
	r := newRig(t)
	wantErrno(t, "destroy the PD", r.kernel.DeallocPD(r.pd.Handle), syscall.EBUSY)
	wantErrno(t, "destroy the CQ", r.cq.Destroy(), syscall.EBUSY)
	wantErrno(t, "destroy the CQ as a PD", r.kernel.DeallocPD(r.cq.Handle()), syscall.EINVAL)
	if got, want := r.fabric.Usage(), (Usage{Objects: 3, Mappings: 3, Descriptors: 2}); got != want {
		t.Errorf("open: usage %+v, want %+v", got, want)
	}
	expect.OK(t, r.kernel.Close())
	if got, want := r.fabric.Usage(), (Usage{Mappings: 3}); got != want {
		t.Errorf("closed: usage %+v, want %+v", got, want)
	}
}

func TestUnplugLeavesOnlyDestroys(t *testing.T) {
	r := newRig(t)
	r.device.Unplug()
	var event abi.AsyncEventDesc
	expect.OK(t, binary.Read(r.kernel.Async, binary.NativeEndian, &event))
	if event.EventType != abi.EventDeviceFatal {
		t.Errorf("event %d, want DEVICE_FATAL", event.EventType)
	}
	_, err := r.kernel.QueryQP(r.qp.Handle(), kernel.EveryQPAttr)
	wantErrno(t, "query", err, syscall.EIO)
	expect.OK(t, errors.Join(r.qp.Destroy(), r.qp.Free(), r.cq.Destroy(), r.cq.Free(), r.kernel.DeallocPD(r.pd.Handle), r.kernel.Close()))
	if usage := r.fabric.Usage(); usage != (Usage{}) {
		t.Errorf("left over: %+v", usage)
	}
}

func TestRNRDelay(t *testing.T) {
	for code, want := range map[uint8]int64{0: 655360, 1: 10, 2: 20, 3: 30, 4: 40, 5: 60, 12: 640, 13: 960, 31: 491520} {
		if got := rnrDelay(code).Microseconds(); got != want {
			t.Errorf("code %d: %d µs, want %d", code, got, want)
		}
	}
}
