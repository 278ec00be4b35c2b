//go:build kernel && mlx5

package mlx5

import (
	"syscall"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/tests/internal/connectx/control"
	"github.com/pureverbs/pureverbs/uverbs"
)

func uarsInUse(t *testing.T) int {
	count, err := control.UARs(0)
	expect.OK(t, err)
	return count
}

// leaveUARs lets the card give out only so many more until the test ends.
func leaveUARs(t *testing.T, count int) {
	was, err := control.LimitUARs(uarsInUse(t) + count)
	expect.OK(t, err)
	t.Cleanup(func() {
		_, err := control.LimitUARs(was)
		expect.OK(t, err)
	})
}

// manyQPs is more than get a BlueFlame register, from either library.
const manyQPs = 20

func writeOnManyQPs(t *testing.T, device *uverbs.Device) {
	for range manyQPs {
		l := newLoop(t, device, uverbs.CQConfig{Size: 4}, uverbs.QPConfig{SendDepth: 2, RecvDepth: 2})
		l.post(l.write(1))
		l.succeed(l.sendCQ, 1)
	}
}

// libmlx5 takes one UAR for its CQs, and eight for sixteen BlueFlame registers.
func TestDeviceTakesAtMostNineUARs(t *testing.T) {
	before := uarsInUse(t)
	device := testbed.One(t).Device
	if taken := uarsInUse(t) - before; taken != 1 {
		t.Errorf("Open took %d UARs, want 1", taken)
	}
	writeOnManyQPs(t, device)
	if taken := uarsInUse(t) - before; taken > 9 {
		t.Errorf("%d queue pairs took %d UARs", manyQPs, taken)
	}
	expect.OK(t, device.Close())
	if left := uarsInUse(t) - before; left != 0 {
		t.Errorf("Close left %d UARs", left)
	}
}

func TestQueuePairsWorkWhenUARsRunOut(t *testing.T) {
	for name, left := range map[string]int{"only the first": 1, "one for BlueFlame": 2} {
		t.Run(name, func(t *testing.T) {
			leaveUARs(t, left)
			writeOnManyQPs(t, testbed.One(t).Device)
		})
	}
}

func TestOpenWithoutAUARNamesTheFirmwareSetting(t *testing.T) {
	leaveUARs(t, 0)
	_, err := uverbs.Open("mlx5_0")
	expect.Error(t, err, syscall.ENOMEM, "no doorbell page (UAR) left", "PF_LOG_BAR_SIZE", "VF_LOG_BAR_SIZE")
}
