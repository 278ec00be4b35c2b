//go:build kernel && mlx5

package check

import (
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/tests/internal/checkreport"
	"github.com/pureverbs/pureverbs/tests/internal/connectx/control"
	"github.com/pureverbs/pureverbs/tests/internal/process"
)

func TestCheckFindsOneCorruptByte(t *testing.T) {
	wantOneCorruptByteFound(t, control.Corrupt, 20, "do not trust this rail with data; run rdma-core's")
}

func TestCheckPostsWithBlueFlame(t *testing.T) {
	slow(t)
	before, err := control.Counters(control.AllQPs)
	expect.OK(t, err)
	process.Start(t, checkreport.Command+" -d mlx5_0").Wait(0)
	after, err := control.Counters(control.AllQPs)
	expect.OK(t, err)
	// The test of many threads alone has 32 requests on each of 16 queue pairs. The kernel has tried BlueFlame if the device has it.
	if copied := after.BlueFlames - before.BlueFlames; (before.BlueFlames > 0) != (copied >= 32*16) {
		t.Errorf("%d requests went by BlueFlame, and %d before the check", copied, before.BlueFlames)
	}
}
