//go:build kernel

package bench

import (
	"encoding/json"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/work"
)

// peers runs plans in the C programs of tests/internal/peers, each of which starts when it is first needed.
type peers struct {
	owner   testing.TB // whose end stops the programs
	node    *testbed.Node
	running map[string]*twin // by command line
}

// A twin is one of those programs.
type twin struct {
	plans   io.WriteCloser
	results *json.Decoder
	known   map[string][]run // by plan, since many rows have the same peer
}

func newPeers(t testing.TB, node *testbed.Node) *peers {
	return &peers{owner: t, node: node, running: map[string]*twin{}}
}

// run returns the laps of each way in which a layer's peer can follow the plan.
func (ps *peers) run(t testing.TB, l layer, p *plan) []run {
	bytes := uint64(p.slots * p.first().size)
	switch {
	case l == roundTripLayer:
		return ps.start(t, "rsocket_bench", ps.node.Addr.String()).run(t, p.summary("round-trip"), bytes)
	case l == objectLayer:
		return ps.start(t, "s3rdma_peer", "bench").run(t, p.summary("get"), bytes)
	case l == oneWayLayer:
		return ps.start(t, "rsocket_bench", ps.node.Addr.String()).run(t, p.summary("one-way"), bytes)
	case l == heapLayer && p.first().op == work.OpRead:
		return ps.start(t, "ucx_bench", ps.node.Name).run(t, p.summary("get"), bytes)
	case l == heapLayer:
		return ps.start(t, "ucx_bench", ps.node.Name).run(t, p.summary("put"), bytes)
	}
	return ps.runVerbs(t, p)
}

func (ps *peers) runVerbs(t testing.TB, p *plan, flags ...string) []run {
	if ps.node.Device.Info().Driver == "rxe" { // where ibv_start_poll is broken: see request_bench.c
		flags = append(flags, "-p")
	}
	return ps.start(t, "request_bench", append(flags, ps.node.Name)...).run(t, p.script(), p.tally())
}

func (ps *peers) start(t testing.TB, name string, args ...string) *twin {
	line := name + " " + strings.Join(args, " ")
	if c := ps.running[line]; c != nil {
		return c
	}
	program := exec.Command(name, args...)
	program.Stderr = os.Stderr
	plans, err := program.StdinPipe()
	expect.OK(t, err)
	results, err := program.StdoutPipe()
	expect.OK(t, err)
	expect.OK(t, program.Start())
	ps.owner.Cleanup(func() {
		expect.OK(ps.owner, plans.Close())
		expect.OK(ps.owner, program.Wait())
	})
	ps.running[line] = &twin{plans, json.NewDecoder(results), map[string][]run{}}
	return ps.running[line]
}

// run fails the test unless each lap of each way has the tally.
func (c *twin) run(t testing.TB, script string, tally uint64) []run {
	if runs := c.known[script]; runs != nil {
		return runs
	}
	_, err := io.WriteString(c.plans, script)
	expect.OK(t, err)
	var ways []struct {
		run
		Tally uint64
	}
	if err := c.results.Decode(&ways); err != nil {
		t.Fatal("the peer gave no result:", err)
	}
	for _, way := range ways {
		if want := (1 + timedLaps) * tally; way.Tally != want {
			t.Errorf("with %s, the peer's work adds up to %d, and the plan's to %d", way.Way, way.Tally, want)
		}
		c.known[script] = append(c.known[script], way.run)
	}
	return c.known[script]
}
