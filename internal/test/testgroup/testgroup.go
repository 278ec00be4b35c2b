// Package testgroup forms groups for tests, with all the members in one process.
package testgroup

import (
	"context"
	"log/slog"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/mesh"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
)

// Ports come from below the range that the kernel picks from, and are not used twice in a row.
const firstPort, ports = 20000, 10000

var portsTaken atomic.Uint32

// Configs returns the Config of each member of a group with one member on each node.
func Configs(nodes []*testbed.Node, template group.Config) []group.Config {
	template.Members = map[int]string{}
	configs := make([]group.Config, len(nodes))
	for rank, node := range nodes {
		template.Members[rank] = netip.AddrPortFrom(node.Addr, uint16(firstPort+portsTaken.Add(1)%ports)).String()
		template.Rank, template.Device = rank, node.Device
		configs[rank] = template
	}
	return configs
}

// Join returns the members, by rank, of a group on the nodes. They are closed when the test ends.
func Join(t testing.TB, nodes []*testbed.Node, template group.Config) []*group.Group {
	t.Helper()
	return JoinAs(t, Configs(nodes, template))
}

// JoinAs is Join for the result of Configs.
func JoinAs(t testing.TB, configs []group.Config) []*group.Group {
	t.Helper()
	ctx, groups := testbed.Context(t), make([]*group.Group, len(configs))
	t.Cleanup(func() {
		Each(t, groups, func(g *group.Group) error {
			if g == nil {
				return nil
			}
			return g.Close()
		})
	})
	Each(t, configs, func(config group.Config) (err error) {
		groups[config.Rank], err = group.Join(ctx, config)
		return err
	})
	return groups
}

// Each calls run for all members at once, waits for them, and ends the test if one has failed.
func Each[Member any](t testing.TB, members []Member, run func(Member) error) {
	t.Helper()
	var (
		calls  sync.WaitGroup
		failed atomic.Bool
	)
	for i, member := range members {
		calls.Go(func() {
			if err := run(member); err != nil {
				t.Errorf("call %d of %d: %v", i, len(members), err)
				failed.Store(true)
			}
		})
	}
	calls.Wait()
	if failed.Load() {
		t.FailNow()
	}
}

// Connections returns a Logger for members, and a channel with a token for each lane that one of them gets to another.
func Connections() (*slog.Logger, <-chan struct{}) {
	tokens := make(chan struct{}, 1000)
	return slog.New(laneCounter{slog.DiscardHandler, tokens}), tokens
}

type laneCounter struct {
	slog.Handler
	tokens chan struct{}
}

func (laneCounter) Enabled(context.Context, slog.Level) bool { return true }

func (c laneCounter) Handle(_ context.Context, record slog.Record) error {
	if record.Message == mesh.LaneUp {
		c.tokens <- struct{}{}
	}
	return nil
}
