package bufpool_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pureverbs/pureverbs/internal/engine/bufpool"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func ExampleAlignUp() {
	fmt.Println(bufpool.AlignUp(100))
	// Output: 128
}

const largest = 4096

// inBubble runs a test on a pool that lends four of its largest buffers, with a virtual clock.
func inBubble(t *testing.T, test func(t *testing.T, pool *bufpool.Pool, pd *uverbs.PD)) {
	synctest.Test(t, func(t *testing.T) {
		pd, err := testbed.InProcess(t, 1)[0].Device.NewPD()
		expect.OK(t, err)
		pool := bufpool.New(pd, nil, bufpool.Config{Largest: largest, Budget: 4 * largest})
		test(t, pool, pd)
		expect.OK(t, errors.Join(pool.Close(), pd.Close()))
	})
}

// exhaust takes buffers until the account would have to wait.
func exhaust(t *testing.T, account *bufpool.Account, size int) (held []*bufpool.Buffer) {
	for {
		b, err := account.TryGet(size)
		expect.OK(t, err)
		if b == nil {
			return held
		}
		held = append(held, b)
	}
}

func TestBudgetIsInBytes(t *testing.T) {
	for size, want := range map[int]int{1: 64, 257: 32, largest: 4, largest + 1: 2, 100 * largest: 1} {
		inBubble(t, func(t *testing.T, pool *bufpool.Pool, _ *uverbs.PD) {
			held := exhaust(t, new(pool.NewAccount()), size)
			if len(held) != want {
				t.Errorf("it lends %d buffers of %d bytes, want %d", len(held), size, want)
			}
			for i, b := range held {
				copy(b.Bytes, testbed.Pattern(size, uint64(i)))
			}
			for i, b := range held {
				testbed.Check(t, b.Bytes[:size], uint64(i))
			}
		})
	}
}

func TestGetWaitsForABuffer(t *testing.T) {
	inBubble(t, func(t *testing.T, pool *bufpool.Pool, _ *uverbs.PD) {
		account := new(pool.NewAccount())
		held := exhaust(t, account, largest)
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		_, err := account.Get(ctx, largest)
		expect.Error(t, err, context.DeadlineExceeded)
		go held[2].Release()
		if b, err := account.Get(t.Context(), largest); b != held[2] {
			t.Errorf("got another buffer, or %v", err)
		}
	})
}

func TestStalledAccountHoldsUpNoOther(t *testing.T) {
	inBubble(t, func(t *testing.T, pool *bufpool.Pool, _ *uverbs.PD) {
		exhaust(t, new(pool.NewAccount()), largest)
		sound, began := pool.NewAccount(), time.Now()
		for range 1000 {
			b, err := sound.Get(t.Context(), largest)
			expect.OK(t, err)
			b.Release()
		}
		if waited := time.Since(began); waited > 100*time.Millisecond {
			t.Errorf("the other account waited for %v in all", waited)
		}
	})
}

func TestOnlyPlainMemoryIsCopied(t *testing.T) {
	inBubble(t, func(t *testing.T, pool *bufpool.Pool, pd *uverbs.PD) {
		account := pool.NewAccount()
		readOnly, err := pd.Alloc(2*largest, 0)
		expect.OK(t, err)
		for _, c := range []struct {
			bytes     []byte
			direction bufpool.Direction
			mapped    uint32
		}{
			{readOnly.Bytes(), bufpool.Source, 2 * largest},
			{readOnly.Bytes(), bufpool.Target, largest},
			{make([]byte, 2*largest), bufpool.Source, largest},
		} {
			m, err := account.Map(t.Context(), c.bytes, c.direction, true)
			if err != nil || m.SGE.Len != c.mapped || (m.Buffer != nil) != (c.mapped == largest) {
				t.Errorf("got %+v (%v), want %d bytes", m.SGE, err, c.mapped)
			}
		}
	})
}

func TestSoundAccountGetsSeveralBuffersBesideStalledOnes(t *testing.T) {
	inBubble(t, func(t *testing.T, pool *bufpool.Pool, _ *uverbs.PD) {
		const size = largest / 4
		stalled, sound := new(pool.NewAccount()), new(pool.NewAccount())
		exhaust(t, stalled, size)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := stalled.Get(ctx, size)
		expect.Error(t, err, context.DeadlineExceeded)
		if got := len(exhaust(t, sound, size)); got != 4 {
			t.Errorf("the sound account gets %d buffers, want a quarter of the 16 in the budget", got)
		}
	})
}

func TestSmallBuffersLeaveRoomForLargeOnes(t *testing.T) {
	inBubble(t, func(t *testing.T, pool *bufpool.Pool, _ *uverbs.PD) {
		account := new(pool.NewAccount())
		for _, b := range exhaust(t, account, 1) {
			b.Release()
		}
		if got := len(exhaust(t, account, largest)); got != 2 {
			t.Errorf("it lends %d of the largest buffers, want half of the budget", got)
		}
	})
}
