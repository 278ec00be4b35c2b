package lease

import "fmt"

func Example() {
	var pool Pool[string]
	first := pool.Grant("first")
	fmt.Println(first.End())
	second := pool.Grant("second")
	_, held := first.End() // which leaves the second alone, although it may have the same cell
	fmt.Println(held)
	fmt.Println(second.End())
	// Output:
	// first true
	// false
	// second true
}
