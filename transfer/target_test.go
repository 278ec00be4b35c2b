package transfer

import (
	"net/netip"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/rdmatest"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// A packet that the network has held back looks like a request that is posted late. Its target is shared, and its host keeps an AH there.
func TestALateWriteOnSRDFindsNoTarget(t *testing.T) {
	fabric := rdmatest.NewFabric(t)
	served, sending := fabric.NewEFA(netip.MustParseAddr("10.0.0.1"), rdmatest.EFAConfig{}), fabric.NewEFA(netip.MustParseAddr("10.0.0.2"), rdmatest.EFAConfig{})
	s := newStage(t, Config{Devices: []*uverbs.Device{served}})
	gids, err := served.GIDs(1)
	expect.OK(t, err)
	pd, err := sending.NewPD()
	expect.OK(t, err)
	cq, err := sending.NewCQ(uverbs.CQConfig{Size: 2})
	expect.OK(t, err)
	qp, err := pd.NewQP(uverbs.QPConfig{Transport: uverbs.SRD, SendCQ: cq, SendDepth: 1, RecvDepth: 1})
	expect.OK(t, err)
	expect.OK(t, qp.Activate())
	source, err := pd.Alloc(1, 0)
	expect.OK(t, err)

	connect := func() (target acceptMessage, release func(idle bool)) {
		_, call := s.converse(t)
		expect.OK(t, decode(call(kindConnect, &connectMessage{link: 1, to: gids[0].Addr, from: qp.Endpoint()}).result, &target))
		return target, func(idle bool) { expect.OK(t, replyErrors[call(kindRelease, &releaseMessage{1, idle}).code]) }
	}
	write := func(to acceptMessage) error {
		route, err := pd.NewAH(to.endpoint, uverbs.AHConfig{})
		expect.OK(t, err)
		_, err = qp.PostSend(work.Send{Op: work.OpWrite, Local: []work.SGE{source.Slice(0, 1)}, Remote: to.scratch, Dest: route.Dest(to.endpoint.QPN, to.endpoint.QKey)})
		expect.OK(t, err)
		var completion [1]work.Completion
		_, err = cq.Wait(t.Context(), completion[:])
		expect.OK(t, err)
		return completion[0].Err()
	}
	first, releaseFirst := connect()
	for range srdTargets - 1 {
		connect()
	}
	sharer, releaseSharer := connect()
	if sharer.endpoint != first.endpoint {
		t.Fatalf("peer %d has the target %v, want the first peer's %v", srdTargets+1, sharer.endpoint, first.endpoint)
	}
	releaseSharer(true)
	expect.OK(t, write(first))

	connect()
	releaseFirst(false)
	successor, _ := connect()
	expect.Error(t, write(first), work.StatusBadDest)
	expect.OK(t, write(successor))
}
