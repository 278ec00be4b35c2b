// Package pairtest tests the rails between two hosts. A rail is an RDMA port of each, with the path between them.
//
// Both hosts call [Run], and so run the same code. They keep in step over a control connection that does
// not depend on RDMA. One of them, the leader, makes the decisions that both must share.
// docs/wire.md has the protocol.
package pairtest

import (
	"context"
	"errors"
	"net"
	"sync"
	"time"

	"github.com/pureverbs/pureverbs/uverbs"
)

// Config holds the settings of a run. The two hosts must have the same, apart from Progress.
type Config struct {
	// Timeout is how long one step of a test may take.
	Timeout time.Duration
	// Duration is how long each stress test and each measurement lasts.
	Duration time.Duration
	// Path marks the packets, and selects the partition. The kernel chooses for its zero fields.
	Path uverbs.Path
	// Progress, if set, is called after each step, with the share of the run that is done.
	Progress func(done float64)
}

// Run tests every rail between ports and those of the host at the other end of conn. The failure of a
// rail is in its Result. An error is that of conn or ctx, and comes with the results up to then.
func Run(ctx context.Context, conn net.Conn, leads bool, ports []*Port, config Config) ([]Result, error) {
	return run(ctx, conn, leads, ports, config, matchRails)
}

// RunAlone is Run for a host without peers. It tests each port with itself, and with the next port.
func RunAlone(ctx context.Context, ports []*Port, config Config) ([]Result, error) {
	near, far := net.Pipe()
	var follower sync.WaitGroup
	follower.Go(func() {
		defer far.Close()
		quiet := config
		quiet.Progress = nil
		_, _ = run(ctx, far, false, ports, quiet, nil) // the leader learns of every failure
	})
	defer follower.Wait()
	defer near.Close()
	return run(ctx, near, true, ports, config, matchOwnPorts)
}

// A matcher returns the rails to test, and the results for ports that have none.
type matcher func(own, theirs []offer) ([]route, []Result, error)

func run(ctx context.Context, conn net.Conn, leads bool, ports []*Port, config Config, match matcher) (results []Result, err error) {
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	c := &channel{ctx: ctx, conn: conn, leads: leads, config: config}
	var (
		own    []offer
		routes []route
	)
	failure := c.runStage(func(s *stage) error {
		own = makeOffers(ports, config.Path.PKey)
		theirs, err := swap(s, own)
		if err == nil && leads {
			routes, results, err = match(own, theirs)
		}
		if err == nil {
			routes, err = decide(s, routes)
		}
		return err
	})
	if failure != nil {
		return nil, errors.New(failure.Detail)
	}
	for i, route := range routes {
		if c.err != nil {
			break
		}
		c.done = float64(i) / float64(len(routes))
		result := (&rail{channel: c, route: route, share: 1 / float64(len(routes))}).test(ports, own)
		if c.err == nil {
			results = append(results, result)
		}
	}
	return results, c.err
}
