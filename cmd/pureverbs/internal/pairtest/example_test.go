package pairtest_test

import (
	"context"
	"fmt"
	"net/netip"
	"time"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/pairtest"
	"github.com/pureverbs/pureverbs/rdmatest"
)

func ExampleRunAlone() {
	var fabric rdmatest.Fabric
	defer fabric.Close()
	ports := pairtest.PortsOf(fabric.NewDevice(netip.MustParseAddr("10.0.0.1")), 0)
	results, err := pairtest.RunAlone(context.Background(), ports, pairtest.Config{Timeout: 10 * time.Second})
	fmt.Println(results[0].Passed[:3], results[0].Failures, err)
	// Output: [small message full packet RC operations] [] <nil>
}
