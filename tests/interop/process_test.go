//go:build kernel

package interop

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// A process is a program that is killed when the test ends.
type process struct {
	t      *testing.T
	cmd    *exec.Cmd
	output strings.Builder
	ended  chan struct{}
}

func start(t *testing.T, line string) *process {
	t.Helper()
	words := strings.Fields(line)
	p := &process{t: t, cmd: exec.CommandContext(testbed.Context(t), words[0], words[1:]...), ended: make(chan struct{})}
	p.cmd.Stdout, p.cmd.Stderr = &p.output, &p.output
	expect.OK(t, p.cmd.Start())
	go func() {
		defer close(p.ended)
		_ = p.cmd.Wait() // want looks at the status
	}()
	t.Cleanup(func() {
		if <-p.ended; t.Failed() {
			t.Logf("%s: %v\n%s", line, p.cmd.ProcessState, &p.output)
		}
	})
	return p
}

// want waits for the end, checks the status and the output, and returns the output.
func (p *process) want(status int, texts ...string) string {
	p.t.Helper()
	<-p.ended
	if got := p.cmd.ProcessState.ExitCode(); got != status {
		p.t.Fatalf("%s: exit status %d, want %d", p.cmd.Args[0], got, status)
	}
	for _, text := range texts {
		if !strings.Contains(p.output.String(), text) {
			p.t.Errorf("%s: the output lacks %q", p.cmd.Args[0], text)
		}
	}
	return p.output.String()
}

// await waits for a condition that the process brings about.
func (p *process) await(what string, happened func() bool) {
	p.t.Helper()
	testbed.Await(p.t, what, func() bool {
		select {
		case <-p.ended:
			p.t.Fatalf("%s ended before %s", p.cmd.Args[0], what)
		default:
		}
		return happened()
	})
}

// listening asks the kernel, because a trial connection would be taken for the one client.
func listening(port int) bool {
	const listenState = "0A"
	for _, table := range []string{"/proc/net/tcp6", "/proc/net/tcp"} {
		text, _ := os.ReadFile(table)
		for line := range strings.Lines(string(text)) {
			if f := strings.Fields(line); strings.HasSuffix(f[1], fmt.Sprintf(":%04X", port)) && f[3] == listenState {
				return true
			}
		}
	}
	return false
}

// A gidKind selects among the RoCE v2 GIDs of a port.
type gidKind string

const (
	ipv4      gidKind = "IPv4"
	linkLocal gidKind = "link-local"
)

func (kind gidKind) of(t *testing.T, node *testbed.Node) uverbs.GID {
	t.Helper()
	gids, err := node.Device.GIDs(0)
	expect.OK(t, err)
	i := slices.IndexFunc(gids, func(g uverbs.GID) bool {
		return g.Type == uverbs.GIDRoCEv2 && (kind == ipv4 && g.Addr.Is4() || kind == linkLocal && g.Addr.IsLinkLocalUnicast())
	})
	if i < 0 {
		t.Fatalf("%s has no %s GID among %v", node.Name, kind, gids)
	}
	return gids[i]
}
