package tally_test

import (
	"context"
	"fmt"
	"syscall"

	"github.com/pureverbs/pureverbs/internal/tally"
)

func ExampleErrors() {
	var failures tally.Errors
	failures.Add(fmt.Errorf("dial: %w", syscall.ECONNREFUSED))
	failures.Add(context.DeadlineExceeded)
	failures.Add(syscall.ETIMEDOUT)
	fmt.Println(failures.Snapshot())
	// Output: map[refused:1 timeout:2]
}
