package spin_test

import (
	"fmt"
	"sync"

	"github.com/pureverbs/pureverbs/internal/spin"
)

func ExampleLock() {
	var (
		lock    spin.Lock
		count   int
		posters sync.WaitGroup
	)
	for range 4 {
		posters.Go(func() {
			for range 100 {
				lock.Lock()
				count++
				lock.Unlock()
			}
		})
	}
	posters.Wait()
	fmt.Println(count)
	// Output: 400
}
