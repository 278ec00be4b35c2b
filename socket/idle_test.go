package socket_test

import (
	"io"
	"runtime"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
)

// Each stream has had a pending chunk, which something must send while the program is not looking.
func TestIdleStreamsHaveNoGoroutines(t *testing.T) {
	skipInShortGuest(t)
	const streams = 50
	rig := newRig(t, "rdma", smallBuffer)
	use := func() {
		client, server := rig.connect(t)
		for range 20 {
			_, err := client.Write([]byte{1})
			expect.OK(t, err)
		}
		_, err := io.ReadFull(server, make([]byte, 20))
		expect.OK(t, err)
	}
	for range runtime.GOMAXPROCS(0) { // so that every poller has started
		use()
	}
	before := runtime.NumGoroutine()
	for range streams {
		use()
	}
	testbed.Await(t, "the goroutines of the handshakes to end", func() bool { return runtime.NumGoroutine() <= before })
}
