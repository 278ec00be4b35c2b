package qp_test

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pureverbs/pureverbs/internal/sim"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/uverbs"
)

func limited(t *testing.T, bytes uint64) (a, b *testbed.Node) {
	nodes := testbed.InProcess(t, 2)
	nodes[1].System.(*sim.Device).SetLockLimit(bytes)
	return nodes[0], nodes[1]
}

func TestWindowsFollowTheLimitOnLockedMemory(t *testing.T) {
	// An eighth of 16 MiB widens two windows from 256 KiB to 1 MiB.
	for limit, want := range map[uint64][]int{8 << 20: {8, 8, 8}, 16 << 20: {32, 32, 8}} {
		a, b := limited(t, limit)
		listener := listen(t, b, qp.Config{})
		for range 2 { // the second time with what the first has given back
			var servers []*qp.Conn
			var got []int
			for range want {
				_, server := dial(t, a, listener, qp.Config{})
				servers, got = append(servers, server), append(got, server.Info().RecvDepth)
			}
			if !slices.Equal(got, want) {
				t.Errorf("under a limit of %d the windows are %v, want %v", limit, got, want)
			}
			for _, server := range servers {
				expect.OK(t, server.Close())
			}
		}
	}
}

// Each connection has 352 KiB to receive in, and 132 KiB to copy through.
func TestAsManyConnectionsFitTheUsualLimitAsEver(t *testing.T) {
	a, b := limited(t, 8<<20)
	ctx, listener := testbed.Context(t), listen(t, b, qp.Config{})
	for range 16 {
		client, server := dial(t, a, listener, qp.Config{})
		remote := alloc(t, client.PD(), 1<<20, everyRight).Remote()
		_, err := server.FetchAdd(ctx, remote, 1)
		expect.OK(t, errors.Join(err, server.Read(ctx, remote, make([]byte, 1<<20))))
	}
}

// The clients send all that their credits allow. The receiver does not poll, so only its buffers can take them.
func TestDomainHasABufferForEveryCredit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		nodes := testbed.InProcess(t, 2)
		listener := listen(t, nodes[1], qp.Config{Domain: newDomain(t, nodes[1], qp.DomainConfig{MaxMessage: 1024})})
		began := time.Now()
		for range 40 {
			client, server := dial(t, nodes[0], listener, qp.Config{QP: uverbs.ConnectConfig{RNRRetries: uverbs.NoRetries}})
			for range server.Info().RecvDepth - 1 { // the handshake has used one
				expect.OK(t, client.Send(t.Context(), make([]byte, 1000)))
			}
		}
		if waited := time.Since(began); waited > 0 {
			t.Errorf("the senders waited for %v", waited)
		}
	})
}

func TestSendsToAStalledPeerHoldUpNoOtherPeer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server, client := limited(t, 8<<20)
		config := qp.Config{Domain: newDomain(t, client, qp.DomainConfig{MaxMessage: 4096})}
		// With DirectRecv a send stays with the device, as one to a process that is stopped does.
		stalled, healthy := listen(t, server, qp.Config{DirectRecv: true}), listen(t, server, qp.Config{})
		ctx, cancel := context.WithCancel(t.Context())
		var senders sync.WaitGroup
		defer senders.Wait()
		defer cancel()
		for range 16 {
			conn, _ := dial(t, client, stalled, config)
			for range 8 {
				senders.Go(func() { _ = conn.Send(ctx, make([]byte, 4000)) })
			}
		}
		synctest.Wait()
		conn, peer := dial(t, client, healthy, config)
		time.Sleep(time.Second) // after which the buffers of the stalled sends are known as such
		began := time.Now()
		var sound sync.WaitGroup
		for range 4 {
			sound.Go(func() {
				message := make([]byte, 4000)
				for range 50 {
					err := conn.Send(ctx, message)
					if _, recvErr := peer.Recv(ctx, message); err != nil || recvErr != nil {
						t.Error(err, recvErr)
					}
				}
			})
		}
		sound.Wait()
		if waited := time.Since(began); waited > 0 {
			t.Errorf("the sends to the sound peer waited for %v", waited)
		}
	})
}
