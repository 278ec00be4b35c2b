package subnet_test

import (
	"testing"

	"github.com/pureverbs/pureverbs/tests/internal/subnet"
)

func ExamplePartition() {
	var t *testing.T // that of a test in a guest with two InfiniBand cards

	// The cards share only a partition of which both are limited members, and so cannot talk.
	subnet.Partition(t, 0, 0x7fff, 0x8001)
	subnet.Partition(t, 1, 0x7fff, 0x8002)
}
