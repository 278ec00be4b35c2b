package efa_test

import (
	"fmt"
	"net/netip"

	"github.com/pureverbs/pureverbs/rdmatest"
)

// A program never imports this package. It can ask which provider a device has.
func Example() {
	var fabric rdmatest.Fabric
	defer fabric.Close()
	fmt.Println(fabric.NewEFA(netip.MustParseAddr("10.0.0.1"), rdmatest.EFAConfig{}).Info().Driver)
	// Output: efa
}
