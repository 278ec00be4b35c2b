package fifo

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestListBehavesLikeASlice(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var (
		list List[int]
		want []*Node[int]
	)
	for step := range 2000 {
		switch n := (&Node[int]{Value: step}); random.IntN(4) {
		case 0:
			list.PushBack(n)
			want = append(want, n)
		case 1:
			list.PushFront(n)
			want = slices.Insert(want, 0, n)
		case 2:
			if len(want) > 0 {
				i := random.IntN(len(want))
				list.Remove(want[i])
				want = slices.Delete(want, i, i+1)
			}
		default:
			if first := list.PopFront(); first != nil {
				want = want[1:]
			}
		}
		var got []*Node[int]
		for n := list.First(); n != nil; n = n.Next() {
			got = append(got, n)
		}
		if !slices.Equal(got, want) || list.IsEmpty() != (len(want) == 0) {
			t.Fatalf("after step %d the list has %d nodes, want %d in order", step, len(got), len(want))
		}
	}
}
