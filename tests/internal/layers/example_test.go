package layers_test

import (
	"testing"

	"github.com/pureverbs/pureverbs/tests/internal/layers"
)

func Example() {
	var t *testing.T // that of a test in a guest

	const host = "10.77.0.1"
	port := layers.Ports(layers.ServerPorts)
	wait := layers.Serve(t, host, port, layers.Settings{})
	dialed, _ := layers.Visit(t, host, port, layers.Settings{})
	wait()
	t.Log("qp.Dial chose", dialed.Device)
}
