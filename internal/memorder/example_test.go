package memorder_test

import (
	"fmt"

	"github.com/pureverbs/pureverbs/internal/memorder"
)

// A producer fills an entry before it publishes the count, so a consumer that sees the count sees the entry too.
func Example() {
	var (
		ring     [8]string
		produced uint32
	)
	ring[0] = "hello"
	memorder.StoreRelease(&produced, 1)

	fmt.Println(ring[:memorder.LoadAcquire(&produced)])
	// Output: [hello]
}
