// Package process runs programs beside a test.
package process

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
)

// A Process is killed when its test ends or runs out of time. If the test has failed, its output is logged.
type Process struct {
	t              testing.TB
	cmd            *exec.Cmd
	stdout, stderr *os.File
	done           chan struct{}
}

// Start starts the program of a command line, whose words are separated by spaces.
func Start(t testing.TB, line string) *Process {
	t.Helper()
	return StartContext(testbed.Context(t), t, line)
}

// StartContext is Start for a program that may need more time than testbed.Context gives. It is killed when ctx ends.
func StartContext(ctx context.Context, t testing.TB, line string) *Process {
	t.Helper()
	newOutput := func() *os.File {
		file, err := os.CreateTemp(t.TempDir(), "output")
		expect.OK(t, err)
		t.Cleanup(func() { file.Close() })
		return file
	}
	ctx, kill := context.WithCancel(ctx)
	t.Cleanup(kill)
	words := strings.Fields(line)
	p := &Process{t: t, cmd: exec.CommandContext(ctx, words[0], words[1:]...), stdout: newOutput(), stderr: newOutput(), done: make(chan struct{})}
	p.cmd.Stdout, p.cmd.Stderr = p.stdout, p.stderr
	expect.OK(t, p.cmd.Start())
	go func() {
		_ = p.cmd.Wait() // Wait looks at the status
		close(p.done)
	}()
	t.Cleanup(func() {
		kill()
		<-p.done
		if t.Failed() {
			t.Logf("%s: %v\n%.3000s%s", line, p.cmd.ProcessState, contentOf(p.stdout), contentOf(p.stderr))
		}
	})
	return p
}

func contentOf(file *os.File) string {
	content, _ := os.ReadFile(file.Name())
	return string(content)
}

// Output returns the standard output so far, followed by the standard error.
func (p *Process) Output() string { return contentOf(p.stdout) + contentOf(p.stderr) }

// Signal sends a signal.
func (p *Process) Signal(signal os.Signal) {
	p.t.Helper()
	expect.OK(p.t, p.cmd.Process.Signal(signal))
}

// Await waits until something has happened, and fails the test if the process ends first.
func (p *Process) Await(what string, happened func() bool) {
	p.t.Helper()
	testbed.Await(p.t, what, func() bool {
		select {
		case <-p.done:
			if !happened() {
				p.t.Fatalf("%v ended before %s", p.cmd.Args, what)
			}
		default:
		}
		return happened()
	})
}

// AwaitText is Await for a text in the output.
func (p *Process) AwaitText(text string) {
	p.t.Helper()
	p.Await("it printed "+text, func() bool { return strings.Contains(p.Output(), text) })
}

// Wait returns the standard output once the process has ended. It checks the status, and that each text is in one of the outputs.
func (p *Process) Wait(status int, texts ...string) string {
	p.t.Helper()
	<-p.done
	if p.cmd.ProcessState.ExitCode() != status {
		p.t.Fatalf("%v: %v, want status %d", p.cmd.Args, p.cmd.ProcessState, status)
	}
	for _, text := range texts {
		if !strings.Contains(p.Output(), text) {
			p.t.Errorf("%v did not print %q", p.cmd.Args, text)
		}
	}
	return contentOf(p.stdout)
}

// OpenFileSize is as the function of that name.
func (p *Process) OpenFileSize(dir string) int64 { return OpenFileSize(p.cmd.Process.Pid, dir) }

// OpenFileSize returns the size of a file that a process has open in dir, even one without a name, or else -1.
func OpenFileSize(pid int, dir string) int64 {
	descriptors, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
	for _, descriptor := range descriptors {
		target, _ := os.Readlink(descriptor)
		if info, err := os.Stat(descriptor); err == nil && filepath.Dir(target) == dir {
			return info.Size()
		}
	}
	return -1
}
