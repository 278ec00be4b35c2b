//go:build kernel

package examples

import (
	"bufio"
	"context"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"
)

// ends returns the first and the last of a list in the guest's environment. They may be the same.
func ends(t *testing.T, variable string) (first, last string) {
	items := strings.Split(os.Getenv(variable), ",")
	if items[0] == "" {
		t.Fatal(variable, "is not set: run this test through tests/guest")
	}
	return items[0], items[len(items)-1]
}

// freeAddr returns the first device's address, with port 0.
func freeAddr(t *testing.T) string {
	host, _ := ends(t, "PUREVERBS_TEST_ADDRS")
	return netip.AddrPortFrom(netip.MustParseAddr(host), 0).String()
}

// A process is a running program, which is killed if it hangs or outlives its test.
type process struct {
	t     *testing.T
	cmd   *exec.Cmd
	lines *bufio.Scanner // of its output and errors
	seen  strings.Builder
}

func launch(t *testing.T, words ...string) *process {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	cmd := exec.CommandContext(ctx, words[0], words[1:]...)
	t.Cleanup(func() {
		cancel()
		_ = cmd.Wait() // judged already, or killed just now
	})
	output, err := cmd.StdoutPipe()
	if err == nil {
		cmd.Stderr = cmd.Stdout
		err = cmd.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	return &process{t: t, cmd: cmd, lines: bufio.NewScanner(output)}
}

func (p *process) nextLine() bool {
	more := p.lines.Scan()
	p.seen.WriteString(p.lines.Text() + "\n")
	return more
}

// prints waits for a line with each text in turn, and returns what follows the last in its line.
func (p *process) prints(texts ...string) (rest string) {
	p.t.Helper()
	for _, text := range texts {
		for found := false; !found; {
			if !p.nextLine() {
				p.t.Fatalf("%v ended (%v) without %q:\n%s", p.cmd.Args, p.cmd.Wait(), text, &p.seen)
			}
			_, rest, found = strings.Cut(p.lines.Text(), text)
		}
	}
	return rest
}

func (p *process) listens() netip.AddrPort {
	p.t.Helper()
	return netip.MustParseAddrPort(p.prints("listening on "))
}

// exits waits for the texts as prints does, and then for the status.
func (p *process) exits(status int, texts ...string) {
	p.t.Helper()
	p.prints(texts...)
	for more := true; more; {
		more = p.nextLine()
	}
	if err := p.cmd.Wait(); p.cmd.ProcessState.ExitCode() != status {
		p.t.Fatalf("%v: %v, want status %d:\n%s", p.cmd.Args, err, status, &p.seen)
	}
}

// interrupt stops a server, which must end cleanly.
func (p *process) interrupt() {
	p.t.Helper()
	if err := p.cmd.Process.Signal(os.Interrupt); err != nil {
		p.t.Fatal(err)
	}
	p.exits(0)
}
