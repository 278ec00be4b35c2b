package uverbs

import (
	"testing"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/work"
)

// resetWatcher notes whether uverbs has asked its provider for a reset.
type resetWatcher struct {
	provider.Context
	wasAsked bool
}

func (w *resetWatcher) ModifyQP(qp provider.QP, m abi.ModifyQP) error {
	w.wasAsked = w.wasAsked || m.QPState == abi.QPStateReset
	return w.Context.ModifyQP(qp, m)
}

func TestCloseAvoidsARacyResetAndStillDropsCompletions(t *testing.T) {
	for _, racy := range []bool{false, true} {
		device, pd, cq := openWithCQ(t)
		watcher := &resetWatcher{Context: device.provider}
		device.provider, device.caps.RacyReset = watcher, racy
		qp, err := pd.NewQP(QPConfig{SendCQ: cq})
		expect.OK(t, err)
		_, err = qp.PostRecv(work.Recv{ID: 7})
		expect.OK(t, err)
		expect.OK(t, qp.Drain(t.Context()))

		expect.OK(t, qp.Close())
		left, err := cq.Poll(make([]work.Completion, 1))
		expect.OK(t, err)
		if watcher.wasAsked == racy || left != 0 {
			t.Errorf("with RacyReset %v, Close asked for a reset: %v, and left %d completions", racy, watcher.wasAsked, left)
		}
	}
}
