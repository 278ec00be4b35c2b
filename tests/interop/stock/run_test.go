//go:build kernel && mlx5

package stock

import (
	"bytes"
	"context"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/tests/internal/connectx/control"
)

// A program is a running command whose output is judged when it ends.
type program struct {
	t      *testing.T
	line   string
	output bytes.Buffer
	cmd    *exec.Cmd
	ended  chan struct{}
	err    error
}

// command prepares a line that is split at spaces, and is killed if it hangs.
func command(t *testing.T, line string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(t.Context(), 90*time.Second)
	t.Cleanup(cancel)
	words := strings.Fields(line)
	return exec.CommandContext(ctx, words[0], words[1:]...)
}

func start(t *testing.T, line string) *program {
	p := &program{t: t, line: line, cmd: command(t, line), ended: make(chan struct{})}
	p.cmd.Stdout, p.cmd.Stderr = &p.output, &p.output
	expect.OK(t, p.cmd.Start())
	go func() {
		p.err = p.cmd.Wait()
		close(p.ended)
	}()
	return p
}

func (p *program) kill() {
	_ = p.cmd.Process.Kill() // it may have ended
	<-p.ended
}

// complaint matches what some programs print about bad data while they still exit with 0.
var complaint = regexp.MustCompile(`(?i)invalid data|mismatch|completion with error`)

func (p *program) wait() string {
	p.t.Helper()
	<-p.ended
	if p.err != nil || complaint.Match(p.output.Bytes()) {
		p.t.Fatalf("%s: %v\n%s", p.line, p.err, &p.output)
	}
	if reports, err := control.TakeMisuse(); err != nil || len(reports) > 0 {
		p.t.Fatalf("%s: misuse %q, %v", p.line, reports, err)
	}
	return p.output.String()
}

func run(t *testing.T, line string) string {
	t.Helper()
	return start(t, line).wait()
}

// runPair starts the client once the server listens.
func runPair(t *testing.T, serverLine, clientLine string, listening func(*testing.T) bool) {
	t.Helper()
	server := startServer(t, serverLine, listening)
	run(t, clientLine)
	server.wait()
}

func startServer(t *testing.T, serverLine string, listening func(*testing.T) bool) *program {
	t.Helper()
	server := start(t, serverLine)
	for !listening(t) {
		select {
		case <-server.ended:
			t.Fatalf("%s ended without a client:\n%s", serverLine, server.wait())
		case <-time.After(20 * time.Millisecond):
		}
	}
	return server
}

func read(t *testing.T, file string) string {
	t.Helper()
	text, err := os.ReadFile(file)
	if err != nil {
		t.Fatal(err)
	}
	return strings.TrimSpace(string(text))
}

func tcpListens(t *testing.T) bool {
	const listenState = " 0A "
	return strings.Contains(read(t, "/proc/net/tcp")+read(t, "/proc/net/tcp6"), listenState)
}

func cmListens(t *testing.T) bool {
	return strings.Contains(run(t, "rdma resource show cm_id"), "LISTEN")
}
