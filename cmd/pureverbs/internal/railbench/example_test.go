package railbench_test

import (
	"context"
	"fmt"
	"net/netip"
	"time"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/railbench"
	"github.com/pureverbs/pureverbs/rdmatest"
	"github.com/pureverbs/pureverbs/transfer"
	"github.com/pureverbs/pureverbs/uverbs"
)

func ExampleLoopback() {
	var fabric rdmatest.Fabric
	defer fabric.Close()
	config := transfer.Config{Devices: []*uverbs.Device{fabric.NewDevice(netip.MustParseAddr("10.0.0.1"))}}
	engine, err := transfer.New(config)
	if err != nil {
		panic(err)
	}
	defer engine.Close()

	load := railbench.Load{BlockSize: 4096, Blocks: 8, Batches: 2, Duration: time.Millisecond}
	report, err := railbench.Loopback(context.Background(), engine, config, load)
	fmt.Println(report.Operation, "on rails:", len(report.Rails), err)
	// Output: write on rails: 1 <nil>
}
