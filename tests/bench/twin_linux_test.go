//go:build kernel

package bench

import (
	"encoding/json"
	"io"
	"os"
	"os/exec"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
)

// A twin is a running tests/internal/peers/request_bench.c.
type twin struct {
	plans   io.WriteCloser
	results *json.Decoder
}

func startTwin(t testing.TB, node *testbed.Node, flags ...string) *twin {
	if node.Device.Info().Driver == "rxe" { // where ibv_start_poll is broken: see request_bench.c
		flags = append(flags, "-p")
	}
	program := exec.Command("request_bench", append(flags, node.Name)...)
	program.Stderr = os.Stderr
	plans, err := program.StdinPipe()
	expect.OK(t, err)
	results, err := program.StdoutPipe()
	expect.OK(t, err)
	expect.OK(t, program.Start())
	t.Cleanup(func() {
		expect.OK(t, plans.Close())
		expect.OK(t, program.Wait())
	})
	return &twin{plans, json.NewDecoder(results)}
}

// run returns the laps of each way in which libibverbs can follow the plan.
func (c *twin) run(t testing.TB, p *plan) []run {
	_, err := io.WriteString(c.plans, p.script(timedLaps))
	expect.OK(t, err)
	var ways []struct {
		run
		Tally uint64
	}
	if err := c.results.Decode(&ways); err != nil {
		t.Fatal("request_bench gave no result:", err)
	}
	var runs []run
	for _, way := range ways {
		if want := (1 + timedLaps) * p.tally(); way.Tally != want {
			t.Errorf("with %s, C's completions add up to %d, and the plan's to %d", way.Way, way.Tally, want)
		}
		runs = append(runs, way.run)
	}
	return runs
}
