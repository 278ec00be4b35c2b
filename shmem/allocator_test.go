package shmem

import (
	"encoding/hex"
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
)

func TestAllocatorNeverOverlapsAndGivesAllBack(t *testing.T) {
	const size = 10_001
	type block struct {
		offset, size int
		serial       uint64
	}
	for seed := range uint64(20) {
		random := rand.New(rand.NewPCG(seed, 0))
		a, used := newAllocator(size), make([]bool, size)
		var live []block
		for step := 0; step < 300 || len(live) > 0; step++ {
			if step < 300 && (len(live) == 0 || random.IntN(3) > 0) {
				b := block{size: 1 + random.IntN(900)}
				var err error
				if b.offset, b.serial, err = a.alloc(b.size); errors.Is(err, ErrFull) {
					continue
				}
				if err != nil || b.offset%blockAlignment != 0 || slices.Contains(used[b.offset:b.offset+b.size], true) {
					t.Fatalf("seed %d: got %+v, %v", seed, b, err)
				}
				copy(used[b.offset:], slices.Repeat([]bool{true}, b.size))
				live = append(live, b)
				continue
			}
			i := random.IntN(len(live))
			if _, err := a.free(live[i].offset, live[i].serial); err != nil {
				t.Fatalf("seed %d: %v", seed, err)
			}
			clear(used[live[i].offset:][:live[i].size])
			live = slices.Delete(live, i, i+1)
		}
		if !slices.Equal(a.holes, []extent{{0, size}}) {
			t.Fatalf("seed %d: the empty heap has the holes %v", seed, a.holes)
		}
	}
}

// Released programs speak these bytes: they must never change.
func TestGoldenCall(t *testing.T) {
	got := callOn(callAllReduce, Block{offset: 64, size: 16}, 0x080203).version1()
	if want := "0104" + "0000000000000040" + "0000000000000010" + "0000000000080203"; hex.EncodeToString(got) != want || len(got) != version1CallSize {
		t.Errorf("got %x, want %s", got, want)
	}
	if got := hex.EncodeToString(callOn(callReduceScatter, Block{offset: 64, size: 300}, 0x080203).version2()); got != "0205"+"40"+"ac02"+"838420" {
		t.Errorf("version 2 is %s", got)
	}
	if classes := []uint64{numberClass[uint8](), numberClass[int64](), numberClass[float32]()}; !slices.Equal(classes, []uint64{0, 1, 2}) {
		t.Errorf("the classes of numbers are %v", classes)
	}
}
