package cmprobe_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/netip"

	"github.com/pureverbs/pureverbs/internal/cmprobe"
	"github.com/pureverbs/pureverbs/internal/routing"
	"github.com/pureverbs/pureverbs/internal/sim"
)

// The peer runs no program. Its kernel refuses the request, which shows that packets pass both ways.
func ExampleKnock() {
	var fabric sim.Fabric
	here, there := netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("10.0.0.2")
	machine, hereErr := fabric.NewDevice(here)
	_, thereErr := fabric.NewDevice(there)
	if err := errors.Join(hereErr, thereErr); err != nil {
		log.Fatal(err)
	}
	const qpn = 17
	fmt.Println(cmprobe.Knock(context.Background(), machine, routing.Source{Addr: here}, there, qpn))
	// Output: <nil>
}
