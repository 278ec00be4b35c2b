package fifo_test

import (
	"fmt"

	"github.com/pureverbs/pureverbs/internal/fifo"
)

func ExampleQueue() {
	var backlog fifo.Queue[string]
	backlog.Push("write")
	backlog.Push("send")
	for backlog.Len() > 0 {
		fmt.Println(backlog.Pop())
	}
	// Output:
	// write
	// send
}

// A waiter that gives up leaves the list without waiting for its turn.
func ExampleList() {
	var waiters fifo.List[string]
	canceled, patient := fifo.Node[string]{Value: "canceled"}, fifo.Node[string]{Value: "patient"}
	waiters.PushBack(&patient)
	waiters.PushBack(&canceled)
	waiters.Remove(&canceled)
	fmt.Println(waiters.PopFront().Value, waiters.IsEmpty())
	// Output: patient true
}
