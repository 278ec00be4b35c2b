package kernel_test

import (
	"fmt"
	"log"
	"net/netip"

	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/sim"
)

// Code that takes a System runs alike on kernel.Host() and on a simulated machine.
func ExampleSystem() {
	var fabric sim.Fabric
	machine, err := fabric.NewDevice(netip.MustParseAddr("10.0.0.1"))
	if err != nil {
		log.Fatal(err)
	}
	var system kernel.System = machine
	devices, err := system.Devices()
	if err != nil {
		log.Fatal(err)
	}
	for _, device := range devices {
		fmt.Println(device.Driver, "with ports:", len(device.Ports))
	}
	// Output: rxe with ports: 1
}
