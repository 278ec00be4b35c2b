package sim_test

import (
	"fmt"
	"log"
	"net/netip"

	"github.com/pureverbs/pureverbs/internal/sim"
)

// Usage shows whether a program has given back all that it took from the kernel.
func ExampleFabric_Usage() {
	var fabric sim.Fabric
	machine, err := fabric.NewDevice(netip.MustParseAddr("10.0.0.1"))
	if err != nil {
		log.Fatal(err)
	}
	channel, err := machine.OpenCM()
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%+v\n", fabric.Usage())
	channel.Close()
	fmt.Printf("%+v\n", fabric.Usage())
	// Output:
	// {Objects:0 Mappings:0 Descriptors:1}
	// {Objects:0 Mappings:0 Descriptors:0}
}
