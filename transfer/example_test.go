package transfer_test

import (
	"context"
	"fmt"
	"log"
	"net"
	"net/netip"

	"github.com/pureverbs/pureverbs/rdmatest"
	"github.com/pureverbs/pureverbs/transfer"
	"github.com/pureverbs/pureverbs/uverbs"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// One engine writes two pages into another's memory, and notifies it.
func Example() {
	ctx := context.Background()
	var fabric rdmatest.Fabric // on real hosts, leave Devices out
	defer fabric.Close()
	newEngine := func(addr string) *transfer.Engine {
		engine, err := transfer.New(transfer.Config{Devices: []*uverbs.Device{fabric.NewDevice(netip.MustParseAddr(addr))}})
		check(err)
		return engine
	}
	server, client := newEngine("10.0.0.1"), newEngine("10.0.0.2")
	defer server.Close()
	defer client.Close()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(err)

	cache, err := server.Register("cache", []byte("............"), uverbs.RemoteWrite)
	check(err)
	go server.Serve(listener) //nolint:errcheck // it ends with the engine

	source, err := client.Register("", []byte("AAAABBBB"), 0)
	check(err)
	peer, err := client.Dial(ctx, listener.Addr().String())
	check(err)
	remote, err := peer.Open(ctx, "cache")
	check(err)
	batch := peer.NewBatch()
	batch.WritePages(remote.Slice(0, remote.Len()), []int{2, 0}, source.Slice(0, source.Len()), []int{0, 1}, 4)
	batch.Notify([]byte("request 7"))
	check(batch.Submit())
	check(batch.Wait(ctx))

	arrived, err := server.Notification(ctx)
	check(err)
	fmt.Printf("%s: %s\n", arrived.Data, cache.Bytes())
	// Output: request 7: BBBB....AAAA
}
