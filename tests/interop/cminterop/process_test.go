//go:build kernel

package cminterop

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// A process is a program that is killed at the end of the test.
type process struct {
	line           string
	stdout, stderr strings.Builder
	err            error
	ended          chan struct{}
}

func start(t *testing.T, line string) *process {
	t.Helper()
	p := &process{line: line, ended: make(chan struct{})}
	args := strings.Fields(line)
	cmd := exec.CommandContext(testbed.Context(t), args[0], args[1:]...)
	cmd.Stdout, cmd.Stderr = &p.stdout, &p.stderr
	expect.OK(t, cmd.Start())
	go func() {
		p.err = cmd.Wait()
		close(p.ended)
	}()
	t.Cleanup(func() {
		if <-p.ended; t.Failed() {
			t.Logf("%s (%v):\n%.500s\n%s", line, p.err, &p.stdout, &p.stderr)
		}
	})
	return p
}

// startServer returns once the program listens, which rdma-core's do not announce.
func startServer(t *testing.T, line, port string) *process {
	t.Helper()
	p := start(t, line+" -p "+port)
	testbed.Await(t, line+" to listen", func() bool {
		select {
		case <-p.ended:
			t.Fatal("the server ended early")
		default:
		}
		listed, err := exec.CommandContext(t.Context(), "rdma", "resource", "show", "cm_id", "state", "LISTEN").Output()
		expect.OK(t, err)
		return strings.Contains(string(listed), ":"+port)
	})
	return p
}

// succeeds waits for the program and returns its standard output.
func (p *process) succeeds(t *testing.T) string {
	t.Helper()
	if <-p.ended; p.err != nil {
		t.Fatalf("%s: %v", p.line, p.err)
	}
	return p.stdout.String()
}
