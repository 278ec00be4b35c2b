package rxe

import (
	"slices"
	"testing"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/work"
)

func TestSuccessWithoutAnAnswerIsAFailure(t *testing.T) {
	const (
		ok      = work.StatusSuccess
		bad     = work.StatusBadResponse
		flushed = work.StatusFlushed
	)
	// Each case posts a fetch and two writes, of which the kernel completes the signalled ones.
	for name, c := range map[string]struct {
		op      work.Op
		flags   work.Flags
		missing uint32
		kernel  []work.Status
		want    []work.Status
	}{
		"answered":                  {work.OpRead, 0, 0, []work.Status{ok, ok, ok}, []work.Status{ok, ok, ok}},
		"half a read":               {work.OpRead, 0, 4, []work.Status{ok, flushed, flushed}, []work.Status{bad, flushed, flushed}},
		"atomic":                    {work.OpFetchAdd, 0, 8, []work.Status{ok, ok, ok}, []work.Status{bad, flushed, flushed}},
		"unsignalled":               {work.OpCompareSwap, work.Unsignaled, 8, []work.Status{ok, ok}, []work.Status{bad, flushed, flushed}},
		"unsignalled, then flushed": {work.OpRead, work.Unsignaled, 4, []work.Status{flushed, flushed}, []work.Status{bad, flushed, flushed}},
		"flushed itself":            {work.OpRead, 0, 8, []work.Status{flushed, flushed, flushed}, []work.Status{flushed, flushed, flushed}},
	} {
		device, file, pd, cq := openDetached(t)
		made, err := device.NewQP(provider.QPSpec{PD: pd, SendCQ: cq, RecvCQ: cq, Recv: provider.RecvRules{Depth: 1, MaxSGE: 1}, Send: provider.SendRules{
			Depth: 4, MaxSGE: 1, MaxMessage: 8, Ops: provider.Ops(work.OpSend, work.OpSendImm, work.OpWrite, work.OpWriteImm, work.OpRead, c.op), Service: provider.InfiniBand(0)[provider.RC],
		}})
		expect.OK(t, err)
		qp, kernel := made.(*QP), &corruptible{file: file, cq: cq}
		for range 2 { // the second time after a reset
			local, remote := []work.SGE{{Len: 8}}, work.Remote{Len: 8}
			_, err = qp.PostSend([]work.Send{
				{ID: 0, Op: c.op, Flags: c.flags, Local: local, Remote: remote},
				{ID: 1, Op: work.OpWrite, Local: local, Remote: remote},
				{ID: 2, Op: work.OpWrite, Local: local, Remote: remote},
			})
			expect.OK(t, err)
			wqe := func(i int) *abi.RxeSendWQE { return (*abi.RxeSendWQE)(qp.sendRing.slot(qp.firstIndex + uint32(i))) }
			wqe(0).DMA.Resid = c.missing
			for i, status := range c.kernel {
				kernel.push(abi.WC{WRID: wqe(i + 3 - len(c.kernel)).WR.WRID, Status: uint32(status)})
			}

			var got []work.Status
			for done := make([]work.Completion, 1); ; {
				n, err := cq.Poll(done)
				if expect.OK(t, err); n == 0 {
					break
				}
				if done[0].ID != uint64(len(got)) {
					t.Fatalf("%s: completion %d is of request %d", name, len(got), done[0].ID)
				}
				got = append(got, done[0].Status)
			}
			if !slices.Equal(got, c.want) {
				t.Errorf("%s: got %v, want %v", name, got, c.want)
			}
			qp.Reset()
		}
	}
}
