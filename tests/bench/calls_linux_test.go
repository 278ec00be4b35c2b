//go:build kernel

package bench

import (
	"bytes"
	"context"
	"errors"
	"runtime"
	"sync"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/testbed"
)

// A callSide runs a plan through a package above the verbs. The requests of such a plan are all alike.
type callSide struct {
	run   func() error
	count int
	check func(t testing.TB, laps int)
}

func (c *callSide) lap() error                    { return c.run() }
func (c *callSide) requests() int                 { return c.count }
func (c *callSide) finish(t testing.TB, laps int) { c.check(t, laps) }

// slots cuts memory into the data of each request.
func slots(p *plan, memory []byte) (pieces [][]byte) {
	for i := range p.slots {
		pieces = append(pieces, memory[i*p.slotSize:][:p.first().size])
	}
	return pieces
}

func (p *plan) memorySize() int { return p.slots * p.slotSize }

func plainSlots(p *plan) [][]byte { return slots(p, make([]byte, p.memorySize())) }

// expectCopies fills the sources, and returns the check that each has reached its target.
func expectCopies(sources, targets [][]byte) func(testing.TB, int) {
	for i, source := range sources {
		testbed.Fill(source, uint64(i))
	}
	return func(t testing.TB, _ int) {
		for i, source := range sources {
			if !bytes.Equal(targets[i], source) {
				t.Errorf("the data of our request %d did not arrive", i)
			}
		}
	}
}

// together returns a function that has each task run once, all at the same time. Their
// goroutines last until the test ends, as those of a server would.
func together(t testing.TB, tasks ...func() error) func() error {
	var running, lap sync.WaitGroup
	starts, errs := make([]chan struct{}, len(tasks)), make([]error, len(tasks))
	for i, task := range tasks {
		starts[i] = make(chan struct{}, 1)
		running.Go(func() {
			for range starts[i] {
				errs[i] = task()
				lap.Done()
			}
		})
	}
	t.Cleanup(func() {
		for _, start := range starts {
			close(start)
		}
		running.Wait()
	})
	return func() error {
		lap.Add(len(tasks))
		for _, start := range starts {
			start <- struct{}{}
		}
		lap.Wait()
		return errors.Join(errs...)
	}
}

// interrupting makes a call give way to the other goroutines. On one CPU, and with a device that
// completes inside the doorbell, calls would otherwise begin to overlap only when a time slice ends.
type interrupting struct{ context.Context }

func (c interrupting) Err() error {
	runtime.Gosched()
	return c.Context.Err()
}
