//go:build kernel && mlx5

package mlx5

import (
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/uverbs"
)

// The connection manager passes Deny on when it moves a queue pair to another port or partition.
func TestNewQueuePairDeniesOnlyWhatItWasToldTo(t *testing.T) {
	l := defaultLoop(t)
	qp, err := l.pd.NewQP(uverbs.QPConfig{SendCQ: l.sendCQ})
	expect.OK(t, err)
	for _, deny := range []uverbs.Access{0, uverbs.RemoteAtomic} {
		expect.OK(t, qp.Init(uverbs.InitAttr{Deny: deny}))
		if attr, err := qp.Query(); err != nil || attr.Deny != deny {
			t.Errorf("Deny is %v, want %v (%v)", attr.Deny, deny, err)
		}
	}
}
