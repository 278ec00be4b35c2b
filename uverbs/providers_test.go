package uverbs

import (
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/work"
)

// These tests show the parts of the provider contract that rxe and mlx5 do not use, on scatterDriver, whose adapter they play step by step.

type scatterRig struct {
	t      *testing.T
	file   *recordingFile
	device *Device
	pd     *PD
	cq     *CQ
	qp     *QP
	mr     *MR
	dest   work.Dest
}

func openScatter(t *testing.T, config CQConfig) *scatterRig {
	usual := drivers
	drivers = append(slices.Clip(drivers), scatterDriver)
	t.Cleanup(func() { drivers = usual })

	r := &scatterRig{t: t, file: new(recordingFile)}
	var err error
	r.device, err = openByName(scatterMachine{diagnosedMachine(t), r.file}, "")
	expect.OK(t, err)
	t.Cleanup(func() { expect.OK(t, r.device.Close()) })
	r.pd, err = r.device.NewPD()
	expect.OK(t, err)
	r.cq, err = r.device.NewCQ(config)
	expect.OK(t, err)
	r.qp, err = r.pd.NewQP(QPConfig{Transport: scatter, SendCQ: r.cq, SendDepth: 4})
	expect.OK(t, err)
	expect.OK(t, r.qp.Activate())
	r.mr, err = r.pd.Alloc(8192, RemoteRead|RemoteWrite)
	expect.OK(t, err)
	ah, err := r.pd.NewAH(r.qp.Endpoint(), AHConfig{})
	expect.OK(t, err)
	r.dest = ah.Dest(r.qp.Number(), DefaultQKey)
	return r
}

func (r *scatterRig) request(op work.Op, id uint64) work.Send {
	return work.Send{ID: id, Op: op, Local: []work.SGE{r.mr.Slice(0, 8000)}, Remote: r.mr.Remote(), Dest: r.dest}
}

func (r *scatterRig) write(ids ...uint64) {
	r.t.Helper()
	for _, id := range ids {
		_, err := r.qp.PostSend(r.request(work.OpWrite, id))
		expect.OK(r.t, err)
	}
}

func (r *scatterRig) adapter() *scatterQP { return r.qp.queue.(*scatterQP) }

func (r *scatterRig) wantPolled(want ...uint64) {
	r.t.Helper()
	dst := make([]work.Completion, 8)
	n, err := r.cq.Poll(dst)
	expect.OK(r.t, err)
	if !slices.EqualFunc(dst[:n], want, func(c work.Completion, id uint64) bool { return c.ID == id }) {
		r.t.Fatalf("polled %+v, want the IDs %v", dst[:n], want)
	}
}

func TestMessagesNameTheListedProviders(t *testing.T) {
	openScatter(t, CQConfig{})
	expect.Error(t, describe(kernel.Device{Driver: "cxgb4", DriverID: abi.DriverCXGB4}).Err, ErrUnsupported, "cxgb4", "rxe and scatter")
}

func TestProviderStatesItsTransportsAndOperations(t *testing.T) {
	r := openScatter(t, CQConfig{})
	if d := r.device; d.Supports(RC) || !d.Supports(scatter, work.OpRead, work.OpWrite) || d.Supports(scatter, work.OpWrite, work.OpFetchAdd) {
		t.Error("Supports does not follow the provider")
	}
	// The kernel's device has all of these.
	if f := r.device.Features(); f.Atomics || f.Windows || f.SRQ {
		t.Errorf("the features are %+v", f)
	}
	_, err := r.pd.NewQP(QPConfig{SendCQ: r.cq})
	expect.Error(t, err, ErrUnsupported, "no RC queue pairs")
	_, err = r.qp.PostSend(r.request(work.OpFetchAdd, 0))
	expect.Error(t, err, ErrUnsupported, "fetch-add")

	read := r.request(work.OpRead, 0)
	read.Local = []work.SGE{r.mr.Slice(0, 1), r.mr.Slice(1, 2)}
	_, err = r.qp.PostSend(read)
	if limit, is := errors.AsType[*LimitError](err); !is || limit.Field != "Local" || limit.Value != 2 || limit.Limit != 1 {
		t.Errorf("a read with two SGEs: %v", err)
	}
}

func TestReadsAndWritesOfAnAddressedTransportNeedADest(t *testing.T) {
	r := openScatter(t, CQConfig{})
	expect.Error(t, r.qp.Connect(r.qp.Endpoint(), ConnectConfig{}), ErrInvalid, "no connection")
	for _, op := range []work.Op{work.OpRead, work.OpWrite} {
		request := r.request(op, uint64(op)) // longer than the MTU
		_, err := r.qp.PostSend(request)
		expect.OK(t, err)
		request.Dest = work.Dest{}
		_, err = r.qp.PostSend(request)
		expect.Error(t, err, ErrInvalid, "needs a Dest")
	}
	for _, sent := range r.adapter().inFlight {
		if sent.vector != scatterVector {
			t.Errorf("the provider got the vector %v", sent.vector)
		}
	}
}

func TestUnorderedCompletionEndsOnlyItsOwnRequest(t *testing.T) {
	r := openScatter(t, CQConfig{})
	r.write(1, 2, 3, 4)
	r.adapter().finish(3)
	r.wantPolled(4)
	r.write(5)
	_, err := r.qp.PostSend(r.request(work.OpWrite, 6))
	expect.Error(t, err, ErrQueueFull)
	r.adapter().finish(3)
	r.adapter().finish(1)
	r.wantPolled(5, 2)

	for _, flag := range []work.Flags{work.Unsignaled, work.Fence} {
		request := r.request(work.OpWrite, 0)
		request.Flags = flag
		_, err = r.qp.PostSend(request)
		expect.Error(t, err, ErrUnsupported, "any order")
	}

	ended, cancel := context.WithCancel(t.Context())
	cancel()
	expect.Error(t, r.qp.Drain(ended), context.Canceled) // two requests are still the device's
	r.adapter().finish(1)
	r.adapter().finish(0)
	expect.OK(t, r.qp.Drain(ended))
	r.wantPolled(3, 1)
}

func TestLateCompletionIsNotTakenForALaterRequests(t *testing.T) {
	r := openScatter(t, CQConfig{})
	r.write(1)
	expect.OK(t, r.qp.Reset())
	expect.OK(t, r.qp.Activate())
	r.write(2, 3, 4, 5) // one of them has the slot of the first
	r.adapter().finish(0)
	r.wantPolled()
	r.adapter().finish(3)
	r.wantPolled(5)
}

func TestWaitingPollsOnADeviceWithoutInterrupts(t *testing.T) {
	for _, single := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			r := openScatter(t, CQConfig{Spin: -1, SingleGoroutine: single})
			dst := make([]work.Completion, 1)
			for id, delay := range []time.Duration{time.Second, 30 * time.Microsecond} {
				r.write(uint64(id))
				time.AfterFunc(delay, func() { r.adapter().finish(0) })
				began, polls := time.Now(), r.adapter().cq.polls.Load()
				_, err := r.cq.Wait(t.Context(), dst)
				expect.OK(t, err)
				late, polls := time.Since(began)-delay, r.adapter().cq.polls.Load()-polls
				if dst[0].ID != uint64(id) || late > min(delay, longestPollPause) || polls > 10+int64(delay/longestPollPause) {
					t.Errorf("%+v came %v late, after %d polls", dst[0], late, polls)
				}
			}

			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			_, err := r.cq.Wait(ctx, dst)
			expect.Error(t, err, context.DeadlineExceeded)
			polls := r.adapter().cq.polls.Load()
			time.Sleep(time.Minute)
			if more := r.adapter().cq.polls.Load() - polls; more > 1 {
				t.Errorf("%d polls with nobody waiting", more)
			}

			time.AfterFunc(time.Second, func() { _ = r.cq.Close() })
			_, err = r.cq.Wait(t.Context(), dst)
			expect.Error(t, err, ErrClosed)
			if slices.Contains(r.file.recorded(), recordedCommand{id: abi.CmdCreateCompChannel}) {
				t.Error("the CQ has a completion channel")
			}
		})
	}
}

func TestRegisteringAndModifyingCarryDriverData(t *testing.T) {
	r := openScatter(t, CQConfig{})
	commands := r.file.recorded()
	for _, want := range []recordedCommand{{abi.CmdRegMR, "register"}, {abi.CmdModifyQP, "modified"}} {
		if !slices.Contains(commands, want) || slices.Contains(commands, recordedCommand{id: want.id}) {
			t.Errorf("the kernel got %+v, want every command %d to carry %q", commands, want.id, want.driverData)
		}
	}
}
