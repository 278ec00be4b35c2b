package region

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
)

func ExampleIndex() {
	var index Index
	index.Add(&Region{Start: 4096, End: 8192, IOVA: 0, Key: 7, Kind: Allocated})
	sge, kind := index.Locate(4100, 16, false)
	fmt.Println(sge, kind == Allocated)
	// Output: {4 16 7} true
}

func TestIndexAgreesWithAList(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var (
		index Index
		list  []*Region
	)
	for step := range uint32(5000) {
		if len(list) > 0 && random.IntN(5) < 2 {
			i := random.IntN(len(list))
			index.Remove(list[i])
			list = slices.Delete(list, i, i+1)
		} else {
			start := random.Uint64N(20000)
			r := &Region{Start: start, End: start + 1 + random.Uint64N(60), IOVA: start, Key: step, Writable: random.IntN(2) == 0, Kind: Registered}
			index.Add(r)
			list = append(list, r)
		}
		address, length, write := random.Uint64N(20000), 1+random.Uint64N(20), random.IntN(2) == 0
		holds := func(r *Region) bool { return r.Start <= address && address+length <= r.End && (r.Writable || !write) }
		sge, kind := index.Locate(address, length, write)
		if found := kind != None; found != slices.ContainsFunc(list, holds) ||
			found && !slices.ContainsFunc(list, func(r *Region) bool { return holds(r) && r.Key == sge.Key && sge.Addr == address }) {
			t.Fatalf("step %d: %d bytes at %d gave %+v of kind %d", step, length, address, sge, kind)
		}
	}
}

func TestAscendingRegionsKeepTheTreeShallow(t *testing.T) {
	var index Index
	for i := range uint64(1 << 14) {
		index.Add(&Region{Start: i << 12, End: (i + 1) << 12})
	}
	var height func(*node) int
	height = func(n *node) int {
		if n == nil {
			return 0
		}
		return 1 + max(height(n.left), height(n.right))
	}
	if got := height(index.root.Load()); got > 4*14 {
		t.Errorf("the tree is %d high", got)
	}
}

func TestCacheForgetsARegionThatIsRemoved(t *testing.T) {
	var (
		index Index
		cache Cache
	)
	r := &Region{Start: 100, End: 200, Key: 1, Kind: Allocated}
	index.Add(r)
	finds := func(address, length uint64, write bool) bool {
		_, found := cache.Locate(&index, address, length, write)
		return found
	}
	if !finds(100, 100, false) || finds(99, 2, false) || finds(199, 2, false) || finds(100, 1, true) {
		t.Error("the cache differs from the index")
	}
	index.Remove(r)
	if finds(100, 100, false) {
		t.Error("it finds a region that was removed")
	}
}
