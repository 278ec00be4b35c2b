package demo_test

import (
	"context"
	"fmt"
	"net/netip"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/demo"
	"github.com/pureverbs/pureverbs/rdmatest"
)

func Example() {
	var fabric rdmatest.Fabric
	defer fabric.Close()
	results, err := demo.Run(context.Background(), fabric.NewDevice(netip.MustParseAddr("10.0.0.1")))
	fmt.Printf("%+v, error %v\n", results[0], err)
	// Output: {Operation:send Bytes:10000 Supported:true}, error <nil>
}
