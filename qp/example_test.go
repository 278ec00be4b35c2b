package qp_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net/netip"

	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/rdmatest"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// The server offers some memory in its handshake. The client writes there, and says so.
func Example() {
	ctx := context.Background()
	// On real hardware, leave the Device fields out.
	var fabric rdmatest.Fabric
	defer fabric.Close()
	here, there := fabric.NewDevice(netip.MustParseAddr("10.0.0.1")), fabric.NewDevice(netip.MustParseAddr("10.0.0.2"))

	domain, err := qp.NewDomain(there, qp.DomainConfig{})
	check(err)
	defer domain.Close()
	board, err := domain.PD().Alloc(4096, uverbs.RemoteWrite)
	check(err)
	offer, err := board.Remote().MarshalBinary()
	check(err)
	listener, err := qp.Listen(":7471", qp.Config{Domain: domain, UserData: offer})
	check(err)
	defer listener.Close()

	client, err := qp.Dial(ctx, "10.0.0.2:7471", qp.Config{Device: here})
	check(err)
	defer client.Close()
	var remote work.Remote
	check(remote.UnmarshalBinary(client.PeerData()))
	check(client.WriteImm(ctx, remote, []byte("hello"), 5))

	server, err := listener.Accept(ctx)
	check(err)
	notice, err := server.Recv(ctx, nil)
	check(err)
	fmt.Printf("%s\n", board.Bytes()[:min(notice.Imm, 4096)])
	// Output: hello
}

func ExampleConn_Start() {
	var fabric rdmatest.Fabric
	defer fabric.Close()
	device := fabric.NewDevice(netip.MustParseAddr("10.0.0.1"))
	ctx := context.Background()
	conn, err := qp.Loopback(qp.Config{Device: device})
	check(err)
	defer conn.Close()
	region, err := conn.PD().Alloc(4096, uverbs.RemoteWrite)
	check(err)
	remote := region.Remote()

	buf, err := conn.Buffer(4096) // registered memory, so nothing is copied
	check(err)
	copy(buf.Bytes, "hello")
	op, err := conn.Start(work.Send{Op: work.OpWrite, Local: []work.SGE{buf.Slice(0, 4096)}, Remote: remote})
	check(err)
	// Other work can go here.
	check(op.Wait(ctx))
	buf.Release()

	fmt.Printf("%s\n", region.Bytes()[:5])
	// Output: hello
}

func ExampleDomain_Recv() {
	var fabric rdmatest.Fabric
	defer fabric.Close()
	device := fabric.NewDevice(netip.MustParseAddr("10.0.0.1"))
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	domain, err := qp.NewDomain(device, qp.DomainConfig{})
	check(err)
	defer domain.Close()
	conn, err := qp.Loopback(qp.Config{Domain: domain})
	check(err)
	check(conn.Send(ctx, []byte("hello")))
	handle := func(_ *qp.Conn, request []byte) {
		fmt.Printf("%s\n", request)
		stop()
	}

	for {
		d, err := domain.Recv(ctx)
		switch {
		case err != nil: // the context has ended, or the domain is closed
			return
		case d.Err == io.EOF: // the client sends no more, but may still wait for answers
		case d.Err != nil: // the connection has ended
			d.Conn.Close()
		default:
			handle(d.Conn, d.Data)
			d.Release()
		}
	}
	// Output: hello
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
