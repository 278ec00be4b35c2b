//go:build kernel

package groups

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/internal/test/testgroup"
)

var full = flag.Bool("full", false, "run every number of members, algorithm and size")

func TestMain(m *testing.M) { testbed.Main(m) }

// A role is what a member's process is told.
type role struct {
	Rank    int
	Members map[int]string
	Full    bool
}

// asMember runs body and returns true if this is a member's process.
func asMember(t *testing.T, body func(context.Context, group.Config) error) bool {
	t.Helper()
	if testbed.Role() == "" {
		return false
	}
	var r role
	expect.OK(t, json.Unmarshal([]byte(testbed.Role()), &r))
	*full = r.Full
	expect.OK(t, body(t.Context(), group.Config{Rank: r.Rank, Members: r.Members}))
	return true
}

// joined turns a body that needs a group into one for asMember.
func joined(body func(context.Context, *group.Group) error) func(context.Context, group.Config) error {
	return func(ctx context.Context, config group.Config) error {
		g, err := group.Join(ctx, config)
		if err != nil {
			return err
		}
		return errors.Join(body(ctx, g), g.Close())
	}
}

const sayPrefix = "member says "

// say tells the test's own process, which reads it with hear.
func say(format string, args ...any) { fmt.Printf(sayPrefix+format+"\n", args...) }

// A process is one member, and is killed at the end of the test.
type process struct {
	rank   int
	cmd    *exec.Cmd
	said   chan string // closed when the process has ended
	output strings.Builder
	err    error
}

func start(t *testing.T, rank int, cmd *exec.Cmd) *process {
	t.Helper()
	p := &process{rank: rank, cmd: cmd, said: make(chan string, 1000)}
	out, err := cmd.StdoutPipe()
	expect.OK(t, err)
	cmd.Stderr = cmd.Stdout
	expect.OK(t, cmd.Start())
	go func() {
		defer close(p.said)
		for lines := bufio.NewScanner(out); lines.Scan(); {
			if said, is := strings.CutPrefix(lines.Text(), sayPrefix); is {
				p.said <- said
			}
			fmt.Fprintln(&p.output, lines.Text())
		}
		p.err = cmd.Wait()
	}()
	t.Cleanup(func() {
		_ = cmd.Process.Kill() // if it still runs
		for range p.said {     // until it has ended
		}
	})
	return p
}

// addresses returns those of members on the nodes.
func addresses(nodes []*testbed.Node) map[int]string {
	return testgroup.Configs(nodes, group.Config{})[0].Members
}

// startMembers runs the current test again for each of the first count ranks.
func startMembers(t *testing.T, members map[int]string, count int) []*process {
	t.Helper()
	processes := make([]*process, count)
	for rank := range processes {
		encoded, err := json.Marshal(role{rank, members, *full})
		expect.OK(t, err)
		processes[rank] = start(t, rank, testbed.Child(t, string(encoded)))
	}
	return processes
}

// next returns what the member says next, or false once it has ended.
func (p *process) next(t *testing.T) (string, bool) {
	t.Helper()
	patience := time.Minute
	if *full {
		patience = 10 * time.Minute
	}
	select {
	case said, alive := <-p.said:
		return said, alive
	case <-time.After(patience):
		_ = p.cmd.Process.Kill() // and its output says how far it came
		t.Errorf("member %d hangs", p.rank)
		said, alive := <-p.said
		return said, alive
	}
}

func (p *process) hear(t *testing.T) string {
	t.Helper()
	said, alive := p.next(t)
	if !alive {
		t.Fatalf("member %d ended early (%v):\n%s", p.rank, p.err, &p.output)
	}
	return said
}

// wait logs what the member still says, and returns how it has ended.
func (p *process) wait(t *testing.T) error {
	t.Helper()
	for said, alive := p.next(t); alive; said, alive = p.next(t) {
		t.Logf("member %d: %s", p.rank, said)
	}
	return p.err
}

func wantSuccess(t *testing.T, processes []*process) {
	t.Helper()
	for _, p := range processes {
		if err := p.wait(t); err != nil {
			t.Errorf("member %d: %v\n%s", p.rank, err, &p.output)
		}
	}
}
