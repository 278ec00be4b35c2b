package providertest_test

import (
	"testing"

	"github.com/pureverbs/pureverbs/internal/provider/providertest"
)

func ExampleCheckCacheLines() {
	var t *testing.T // that of the provider's test

	var queue struct {
		posted  uint32
		_       [256]byte
		retired uint32
	}
	providertest.CheckCacheLines(t, &queue, func() { queue.posted++ }, func() { queue.retired++ })
}
