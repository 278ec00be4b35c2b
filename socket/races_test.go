package socket_test

import (
	"errors"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/socket"
)

func TestKeysComeBackOnceWhenEverythingRaces(t *testing.T) {
	skipInShortGuest(t)
	rounds := 30
	if testbed.Guest() {
		rounds = 3
	}
	eachOf(t, "rdma tcp", func(t *testing.T, network string) {
		r := newMessageRig(t, network, socket.Config{Buffers: 4, BufferSize: 256})
		for round := range rounds {
			s, peer := r.connect(socket.Config{Buffers: 2, BufferSize: 256, SendDepth: 8, Linger: -1})
			memory := make([]byte, 200)
			expect.OK(t, s.Register(memory))
			var (
				workers sync.WaitGroup
				keys    atomic.Uint64
				mu      sync.Mutex
				owed    = map[uint64]int{}
			)
			account := func(key uint64, change int) {
				mu.Lock()
				defer mu.Unlock()
				if owed[key] += change; owed[key] == 0 {
					delete(owed, key)
				}
			}
			for range 2 {
				workers.Go(func() {
					// Waiting for a buffer paces the keys too.
					for sendCopy(r.ctx, s, memory) == nil {
						key := keys.Add(1)
						if err := s.Send(key, memory); err == nil {
							account(key, 1)
						} else if !errors.Is(err, socket.ErrNoRoom) {
							return
						}
					}
				})
				workers.Go(func() {
					results := make([]socket.Result, 3)
					for {
						n, err := s.Completed(r.ctx, results)
						if err != nil {
							return
						}
						for _, result := range results[:n] {
							account(result.Key, -1)
						}
					}
				})
			}
			for range 2 * round {
				r.expectData(memory)
			}
			if round%3 != 0 {
				workers.Go(func() { s.Close() })
			}
			if round%3 != 1 {
				workers.Go(func() { peer.Close() })
			}
			for kind := socket.Received; kind != socket.Left; {
				m, err := r.Next(r.ctx)
				expect.OK(t, err)
				kind = m.Kind
				m.Release()
			}
			if workers.Wait(); len(owed) != 0 || r.ctx.Err() != nil {
				t.Fatalf("in round %d, these keys came back too seldom or too often: %v (%v)", round, owed, r.ctx.Err())
			}
			_ = s.Close() // messages may have failed
		}
	})
}
