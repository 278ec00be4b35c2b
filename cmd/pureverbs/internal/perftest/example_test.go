package perftest_test

import (
	"context"
	"fmt"
	"net/netip"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/perftest"
	"github.com/pureverbs/pureverbs/rdmatest"
)

func ExampleHost_Loopback() {
	var fabric rdmatest.Fabric
	defer fabric.Close()

	options := perftest.Defaults(perftest.Test{Verb: perftest.Write})
	options.Size, options.Iterations = 4096, 10
	host, err := perftest.Prepare(fabric.NewDevice(netip.MustParseAddr("10.0.0.1")), options)
	if err != nil {
		panic(err)
	}
	report, err := host.Loopback(context.Background(), perftest.Output{})
	if err != nil {
		panic(err)
	}
	fmt.Println(report.Test, report.Results[0].Bytes, report.Results[0].Iterations)
	// Output: write_bw 4096 10
}
