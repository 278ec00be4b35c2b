//go:build !race

package qp_test

import (
	"context"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// The race detector makes sync.Pool drop items at random, so this is not built with it.
func TestSteadyStateAllocatesNothing(t *testing.T) {
	for name, config := range map[string]qp.Config{"spinning": {}, "parking": {Spin: -1}} {
		t.Run(name, func(t *testing.T) {
			client, server := pair(t, config, config)
			ctx := testbed.Context(t)
			remote, region := alloc(t, server.PD(), 4096, everyRight).Remote(), alloc(t, client.PD(), 4096, uverbs.LocalWrite)
			round := func() {
				var small [8]byte
				var plain [1000]byte
				for _, p := range [...][]byte{small[:], plain[:], region.Bytes()} {
					_, addErr := client.FetchAdd(ctx, remote, 1)
					for _, err := range [...]error{
						addErr, client.Write(ctx, remote, p), client.Read(ctx, remote, p), client.Send(ctx, p), client.WriteImm(ctx, remote, p, 1),
						client.Do(ctx, work.Send{Op: work.OpWrite, Remote: remote, Inline: small[:]}, work.Send{Op: work.OpRead, Remote: remote, Local: []work.SGE{region.Slice(0, 8)}}),
					} {
						expect.OK(t, err)
					}
					var in [4096]byte
					for range 2 {
						_, err := server.Recv(ctx, in[:])
						expect.OK(t, err)
					}
				}
			}
			for range 5 {
				round()
			}
			if allocations := testing.AllocsPerRun(20, round); allocations != 0 {
				t.Fatalf("a round of every operation allocates %v times", allocations)
			}
		})
	}
}

// A knocking context reports each time that a call is about to park on it.
type knocking struct {
	context.Context
	parks chan struct{}
}

func (k knocking) Done() <-chan struct{} {
	select {
	case k.parks <- struct{}{}:
	default:
	}
	return k.Context.Done()
}

func TestParkedCallsAllocateNothing(t *testing.T) {
	// Without buffers posted ahead, a Send cannot end before its Recv begins.
	config := qp.Config{Spin: -1, DirectRecv: true}
	client, server := pair(t, config, config)
	ctx := testbed.Context(t)
	send := func(ctx context.Context) error { return client.Send(ctx, nil) }
	receive := func(ctx context.Context) error { _, err := server.Recv(ctx, nil); return err }
	for name, calls := range map[string][2]func(context.Context) error{"Send": {send, receive}, "Recv": {receive, send}} {
		parks, turns, errs := make(chan struct{}, 1), make(chan context.Context), make(chan error, 1)
		go func() {
			for ctx := range turns {
				errs <- calls[0](ctx)
			}
		}()
		var watched context.Context = knocking{ctx, parks}
		allocations := testing.AllocsPerRun(20, func() {
			turns <- watched
			<-parks
			expect.OK(t, calls[1](ctx))
			expect.OK(t, <-errs)
			if len(parks) > 0 {
				<-parks // it parked more than once
			}
		})
		if close(turns); allocations != 0 {
			t.Errorf("a %s that parks allocates %v times", name, allocations)
		}
	}
}
