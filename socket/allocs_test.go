//go:build !race

// The race detector makes sync.Pool drop items at random.

package socket_test

import (
	"encoding/binary"
	"io"
	"os"
	"runtime"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/socket"
)

// checkNoAllocation waits for the steady state, which is a long run of rounds without
// any allocation. Pools and queues grow before that, each a few times at most.
func checkNoAllocation(t *testing.T, round func()) {
	t.Helper()
	const rounds, runs = 40, 30
	var before, after runtime.MemStats
	for range runs {
		runtime.ReadMemStats(&before)
		for range rounds {
			round()
		}
		if runtime.ReadMemStats(&after); after.Mallocs == before.Mallocs {
			return
		}
	}
	t.Errorf("after %d rounds, %d more still allocated %d times", (runs-1)*rounds, rounds, after.Mallocs-before.Mallocs)
}

func TestStreamsAllocateNothing(t *testing.T) {
	skipInShortGuest(t)
	client, server := newRig(t, "rdma", smallBuffer).connect(t)
	data := make([]byte, 5000)
	checkNoAllocation(t, func() {
		expect.OK(t, client.SetDeadline(time.Now().Add(patient)))
		for range 12 { // more than may go without gathering
			_, err := client.Write(data[:10])
			expect.OK(t, err)
		}
		_, err := client.Write(data[120:])
		expect.OK(t, err)
		_, err = io.ReadFull(server, data)
		expect.OK(t, err)
		expect.OK(t, server.SetReadDeadline(time.Now().Add(100*time.Microsecond)))
		if _, err := server.Read(data); !os.IsTimeout(err) {
			t.Fatalf("got %v, want a timeout", err)
		}
		expect.OK(t, server.SetReadDeadline(time.Time{}))
	})
}

func TestMessagesAllocateNothing(t *testing.T) {
	skipInShortGuest(t)
	eachOf(t, "rdma tcp", func(t *testing.T, network string) {
		r := newMessageRig(t, network, socket.Config{Buffers: 4})
		s, _ := r.connect(socket.Config{})
		memory, results := make([]byte, 500), make([]socket.Result, 1)
		expect.OK(t, s.Register(memory))
		key := uint64(0)
		checkNoAllocation(t, func() {
			key++
			binary.BigEndian.PutUint64(memory, key)
			expect.OK(t, sendCopy(r.ctx, s, memory))
			expect.OK(t, s.Send(key, memory[:8], memory[8:]))
			r.expectData(memory)
			r.expectData(memory)
			_, err := s.Completed(r.ctx, results)
			expect.OK(t, err)
		})
	})
}
