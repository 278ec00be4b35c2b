package rxe

import (
	"bytes"
	"slices"
	"testing"
	"unsafe"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/internal/provider/providertest"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/work"
)

// A playedQP is a queue pair for which the test plays the kernel.
type playedQP struct {
	*QP
	kernel  *corruptible
	fetched uint32
}

func newPlayedQP(t *testing.T, rules provider.SendRules) *playedQP {
	device, file, pd, cq := openDetached(t)
	made, err := device.NewQP(provider.QPSpec{PD: pd, SendCQ: cq, RecvCQ: cq, Send: rules, Recv: provider.RecvRules{Depth: 1, MaxSGE: 1}})
	expect.OK(t, err)
	return &playedQP{QP: made.(*QP), kernel: &corruptible{t: t, file: file, cq: cq}}
}

// complete is a providertest.Device.
func (q *playedQP) complete(accepted []work.Send) []work.Completion {
	for _, r := range accepted {
		wqe := (*abi.RxeSendWQE)(q.sendRing.slot(q.fetched))
		q.fetched++
		payload := unsafe.Add(unsafe.Pointer(wqe), sendWQESize)
		list := slices.DeleteFunc(slices.Clone(r.Local), func(sge work.SGE) bool { return sge.Len == 0 })
		if wqe.WR.Opcode != opcodes[r.Op] || (wqe.WR.SendFlags&abi.SendInline != 0) != (len(r.Inline) > 0) ||
			!bytes.Equal(unsafe.Slice((*byte)(payload), len(r.Inline)), r.Inline) || !slices.Equal(unsafe.Slice((*work.SGE)(payload), wqe.DMA.NumSGE), list) {
			q.kernel.t.Fatalf("%+v became %+v", r, wqe)
		}
		wqe.DMA.Resid = 0
		if wqe.WR.SendFlags&abi.SendSignaled != 0 {
			q.kernel.push(abi.WC{WRID: wqe.WR.WRID, QPNum: q.number})
		}
	}
	if index := q.sendRing.header.ProducerIndex; index != q.fetched&q.sendRing.mask {
		q.kernel.t.Fatalf("after %d requests the index is %d", q.fetched, index)
	}
	done := make([]work.Completion, 8)
	n, err := q.kernel.cq.Poll(done)
	expect.OK(q.kernel.t, err)
	return done[:n]
}

func TestEncoderKeepsTheRules(t *testing.T) {
	device, _, _, _ := openDetached(t)
	providertest.CheckEncoder(t, device.Caps(), func(t *testing.T, rules provider.SendRules) (provider.QP, providertest.Device) {
		q := newPlayedQP(t, rules)
		return q.QP, q.complete
	})
}

func TestPostersAndPollerWriteSeparateCacheLines(t *testing.T) {
	q := newPlayedQP(t, provider.SendRules{Depth: 4, MaxSGE: 1, MaxMessage: 8, Ops: provider.AllOps, Service: provider.InfiniBand(0)[provider.RC]})
	sends := []work.Send{{Local: []work.SGE{{Len: 8}}}, {Flags: work.Unsignaled}}
	providertest.CheckCacheLines(t, q.QP,
		func() { _, _ = q.PostSend(sends) },
		func() { _, _ = q.PostRecv([]work.Recv{{}}) },
		func() { q.complete(sends) },
		func() { q.kernel.push(abi.WC{WRID: q.recvTag}); q.complete(nil) })
}
