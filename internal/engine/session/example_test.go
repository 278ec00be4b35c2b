package session_test

import (
	"context"
	"fmt"
	"net/netip"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/rdmatest"
	"github.com/pureverbs/pureverbs/work"
)

// A connection sends a message to itself. Next lends the receive buffer, and Release gives the buffer back,
// so that its credit can return to the sender.
func Example() {
	ctx := context.Background()
	var fabric rdmatest.Fabric
	defer fabric.Close()
	device := fabric.NewDevice(netip.MustParseAddr("10.0.0.1"))

	conn, err := session.Loopback(session.Config{Protocol: session.ProtocolQP, Device: device})
	if err != nil {
		panic(err)
	}
	defer conn.Close()

	if err := conn.Send(ctx, work.OpSend, []byte("hello"), 0); err != nil {
		panic(err)
	}
	var message session.Message
	if err := conn.Next(ctx, &message); err != nil {
		panic(err)
	}
	fmt.Printf("%s\n", message.Data)
	conn.Release(&message)
	// Output: hello
}
