package pingpong_test

import (
	"context"
	"log"
	"net"
	"net/netip"
	"os"
	"time"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/pingpong"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A server for one client, which may be rdma-core's ibv_rc_pingpong.
func ExampleServe() {
	listener, err := net.Listen("tcp", ":18515")
	if err != nil {
		log.Fatal(err)
	}
	err = pingpong.Serve(context.Background(), listener, pingpong.Config{
		Open:     func(netip.Addr) (*uverbs.Device, error) { return uverbs.Open("") },
		GIDIndex: -1, QueuePairs: 1, MTU: 1024, RecvDepth: 500,
		Size: 4096, Iterations: 1000, Timeout: 10 * time.Second,
		Output: os.Stdout, Progress: os.Stderr,
	})
	if err != nil {
		log.Fatal(err)
	}
}
