package fault_test

import (
	"errors"
	"fmt"

	"github.com/pureverbs/pureverbs/internal/fault"
)

func ExampleExceeded() {
	err := fault.Exceeded("Depth", 5000, 4096, "Depth is %d, but the most is %d; use two queues", 5000, 4096)
	fmt.Println(err)
	fmt.Println(errors.Is(err, fault.ErrInvalid))
	if limit, ok := errors.AsType[*fault.LimitError](err); ok {
		fmt.Println(limit.Field, limit.Limit)
	}
	// Output:
	// Depth is 5000, but the most is 4096; use two queues
	// true
	// Depth 4096
}
