package check_test

import (
	"context"
	"fmt"
	"net/netip"
	"time"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/check"
	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/pairtest"
	"github.com/pureverbs/pureverbs/internal/launcher"
	"github.com/pureverbs/pureverbs/rdmatest"
)

func Example() {
	var fabric rdmatest.Fabric
	defer fabric.Close()
	report, err := check.Run(context.Background(), check.Config{
		Job: launcher.Job{Size: 1}, Wait: time.Minute, Settings: check.Settings{Timeout: 10 * time.Second},
		Host: check.Host{Name: "node0"}, Ports: pairtest.PortsOf(fabric.NewDevice(netip.MustParseAddr("10.0.0.1")), 0),
	})
	fmt.Println(report.OK, len(report.Rails), err)
	// Output: true 1 <nil>
}
