//go:build kernel && mlx5

package mlx5

import (
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/tests/internal/connectx/control"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

func TestErrorCompletionsKeepTheirSyndromes(t *testing.T) {
	l := defaultLoop(t)
	for syndrome, status := range map[uint8]work.Status{
		0x01: work.StatusLocalLength, 0x02: work.StatusLocalOperation, 0x04: work.StatusLocalProtection, 0x06: work.StatusBind,
		0x10: work.StatusBadResponse, 0x11: work.StatusLocalAccess, 0x12: work.StatusRemoteInvalid, 0x13: work.StatusRemoteAccess,
		0x14: work.StatusRemoteOperation, 0x15: work.StatusRetryExceeded, 0x16: work.StatusRNRRetryExceeded,
		0x22: work.StatusRemoteAborted, 0x7e: work.StatusGeneral,
	} {
		_, err := l.qp.PostRecv(work.Recv{ID: 3})
		expect.OK(t, err)
		expect.OK(t, control.InjectError(l.qp.Number(), syndrome, 0xa7))
		unsignalled := l.write(1)
		unsignalled.Flags = work.Unsignaled
		l.post(unsignalled, l.write(2))

		got := append(l.await(l.sendCQ, 2), l.await(l.recvCQ, 1)...)
		if want := (work.Completion{ID: 1, Op: work.OpWrite, QPN: l.qp.Number(), Status: status, Vendor: 0xa7}); got[0] != want {
			t.Errorf("syndrome %#x: got %+v, want %+v", syndrome, got[0], want)
		}
		for i, c := range got[1:] {
			if c.ID != uint64(i+2) || c.Status != work.StatusFlushed {
				t.Errorf("syndrome %#x: got %+v, want request %d flushed", syndrome, c, i+2)
			}
		}
		if err := l.qp.Err(); !errors.Is(err, status) || !strings.Contains(err.Error(), "vendor syndrome 0xa7") {
			t.Errorf("syndrome %#x: the queue pair's error is %v", syndrome, err)
		}
		expect.OK(t, l.qp.Reset())
		expect.OK(t, l.qp.Connect(l.qp.Endpoint(), uverbs.ConnectConfig{}))
	}
}

func TestLostDeviceWakesEveryWaiter(t *testing.T) {
	for name, test := range map[string]struct{ lose, restore func(*testing.T) }{
		"unload": {
			lose:    func(t *testing.T) { run(t, "rmmod", "mlx5_ib") },
			restore: func(*testing.T) {},
		},
		"fatal error": {
			lose:    func(t *testing.T) { expect.OK(t, control.Fatal()) },
			restore: func(t *testing.T) { expect.OK(t, control.AwaitRestart(testbed.Context(t))) },
		},
	} {
		t.Run(name, func(t *testing.T) {
			if testing.Short() && name != "unload" {
				t.Skip("the driver takes seconds to notice and to recover")
			}
			device := testbed.One(t).Device
			waiters := startWaiters(t, device)
			test.lose(t)
			for what, err := range waiters() {
				if !errors.Is(err, uverbs.ErrDeviceLost) || !strings.Contains(err.Error(), "close it") {
					t.Errorf("%s ended with %v", what, err)
				}
			}
			expect.OK(t, device.Close())

			test.restore(t)
			run(t, "mlx5-up")
			l := defaultLoop(t)
			l.post(l.write(1))
			l.succeed(l.sendCQ, 1)
		})
	}
}

// startWaiters returns once traffic flows. The result waits for the error of each kind of waiter.
func startWaiters(t *testing.T, device *uverbs.Device) func() map[string]error {
	var (
		ctx        = testbed.Context(t)
		busy, idle = newLoop(t, device, uverbs.CQConfig{}, uverbs.QPConfig{}), newLoop(t, device, uverbs.CQConfig{}, uverbs.QPConfig{})
		messages   atomic.Int64
		group      sync.WaitGroup
		mu         sync.Mutex
		errs       = map[string]error{}
	)
	for what, wait := range map[string]func(dst []work.Completion) (int, error){
		"traffic": func(dst []work.Completion) (int, error) {
			for ; ; messages.Add(1) {
				if posted, err := busy.qp.PostSend(busy.write(0)); err != nil {
					return posted, err
				}
				if _, err := busy.sendCQ.Wait(ctx, dst); err != nil {
					return 0, err
				}
			}
		},
		"Wait":          func(dst []work.Completion) (int, error) { return idle.recvCQ.Wait(ctx, dst) },
		"a second Wait": func(dst []work.Completion) (int, error) { return idle.recvCQ.Wait(ctx, dst) },
		"WaitSolicited": func(dst []work.Completion) (int, error) { return idle.sendCQ.WaitSolicited(ctx, dst) },
		"WaitAny":       func([]work.Completion) (int, error) { return uverbs.WaitAny(ctx, idle.sendCQ, busy.recvCQ) },
	} {
		group.Go(func() {
			_, err := wait(make([]work.Completion, 1))
			mu.Lock()
			defer mu.Unlock()
			errs[what] = err
		})
	}
	testbed.Await(t, "traffic", func() bool { return messages.Load() >= 20 })
	return func() map[string]error {
		group.Wait()
		return errs
	}
}
