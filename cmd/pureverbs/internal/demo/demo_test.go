package demo

import (
	"context"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/rdmatest"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

func newDevice(t *testing.T) *uverbs.Device {
	return rdmatest.NewFabric(t).NewDevice(netip.MustParseAddr("10.0.0.1"))
}

func TestEveryStepPasses(t *testing.T) {
	device := newDevice(t)
	results, err := Run(t.Context(), device)
	if err != nil {
		t.Fatal(err)
	}
	if want := len(steps(device)); len(results) != want {
		t.Errorf("%d results, want %d", len(results), want)
	}
	for _, result := range results {
		if !result.Supported {
			t.Errorf("%s did not run", result.Operation)
		}
	}
}

func TestWrongOutcomesAreCaught(t *testing.T) {
	p, err := newPair(newDevice(t), uverbs.RC)
	if err != nil {
		t.Fatal(err)
	}
	for want, run := range map[string]action{
		"of the responder's memory": func(ctx context.Context, p *pair, size int) error {
			req := p.push(work.OpWrite, 0, size)
			req.Remote = p.far.remote(farAt+1, size)
			return p.near.do(ctx, req)
		},
		"of the requester's memory": func(_ context.Context, p *pair, size int) error {
			p.pull(size) // never posted
			return nil
		},
		"64 bytes arrived, not 65": func(ctx context.Context, p *pair, size int) error {
			return p.deliver(ctx, p.push(work.OpSend, 0, size), p.far.span(farAt, size), size+1)
		},
		"immediate 0x0 arrived": send(work.OpSend, immediate),
	} {
		if err := p.try(t.Context(), step{bytes: 64, run: run}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

func TestEachEFARunsWhatItHas(t *testing.T) {
	for want, config := range map[int]rdmatest.EFAConfig{10: {}, 7: {NoWrites: true}, 6: {NoReads: true, NoInterrupts: true}} {
		results, err := Run(t.Context(), rdmatest.NewFabric(t).NewEFA(netip.MustParseAddr("10.0.0.1"), config))
		if ran := slices.DeleteFunc(results, func(r Result) bool { return !r.Supported }); err != nil || len(ran) != want {
			t.Errorf("%+v: ran %v, want %d steps; %v", config, ran, want, err)
		}
	}
}
