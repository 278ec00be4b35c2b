package process_test

import (
	"testing"

	"github.com/pureverbs/pureverbs/tests/internal/process"
)

func ExampleStart() {
	var t *testing.T // that of a test in a guest

	server := process.Start(t, "pureverbs pingpong -d rxe0")
	server.AwaitText("waiting for a client")
	process.Start(t, "pureverbs pingpong -d rxe1 localhost").Wait(0)
	server.Wait(0)
}
