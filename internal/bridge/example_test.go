package bridge_test

import (
	"fmt"
	"net/netip"

	"github.com/pureverbs/pureverbs/internal/bridge"
	"github.com/pureverbs/pureverbs/rdmatest"
	"github.com/pureverbs/pureverbs/uverbs"
)

func ExampleGet() {
	var fabric rdmatest.Fabric
	defer fabric.Close()
	device := fabric.NewDevice(netip.MustParseAddr("10.0.0.1"))

	verbs := bridge.Get[uverbs.Device, uverbs.PD, uverbs.CQ, uverbs.QP]()
	fmt.Println("the CPU does the device's work:", verbs.Caps(device).Software)
	// Output: the CPU does the device's work: true
}
