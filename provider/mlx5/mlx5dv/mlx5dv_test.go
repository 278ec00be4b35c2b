package mlx5dv_test

import (
	"errors"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/provider/mlx5/mlx5dv"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// tests/conformance/mlx5 has the tests that need an mlx5 device.
func TestOtherDevicesAndClosedQueuePairsAreRefused(t *testing.T) {
	device := testbed.InProcess(t, 1)[0].Device
	pd, err := device.NewPD()
	expect.OK(t, err)
	cq, err := device.NewCQ(uverbs.CQConfig{})
	expect.OK(t, err)
	qp, err := pd.NewQP(uverbs.QPConfig{SendCQ: cq})
	expect.OK(t, err)
	if _, err := mlx5dv.Take(qp); !errors.Is(err, uverbs.ErrUnsupported) {
		t.Errorf("on rxe: %v", err)
	}
	expect.OK(t, qp.Close())
	if _, err := mlx5dv.Take(qp); !errors.Is(err, uverbs.ErrClosed) {
		t.Errorf("after Close: %v", err)
	}
}
