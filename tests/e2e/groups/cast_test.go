//go:build kernel

package groups

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	programs "github.com/pureverbs/pureverbs/tests/internal/process"
)

// startCast runs the command for three members, each with a directory of its own. The root has its file from create.
func startCast(t *testing.T, create func(path string) error) (processes []*process, paths []string) {
	t.Helper()
	members := addresses(testbed.Nodes(t, 3))
	list := filepath.Join(t.TempDir(), "members.txt")
	expect.OK(t, os.WriteFile(list, fmt.Appendf(nil, "\ufeff# nodes\r\n%s # root\r\n\r\n%s\r\n %s", members[0], members[1], members[2]), 0o600))
	for rank := range len(members) {
		path := filepath.Join(t.TempDir(), "file")
		if rank == 0 {
			expect.OK(t, create(path))
		}
		cmd := exec.CommandContext(t.Context(), "pureverbs", "cast", "--members", list, "--rank", strconv.Itoa(rank), path)
		processes, paths = append(processes, start(t, rank, cmd)), append(paths, path)
	}
	return processes, paths
}

func TestCast(t *testing.T) {
	content := testbed.Pattern(mib+3, 1)
	processes, paths := startCast(t, func(path string) error { return os.WriteFile(path, content, 0o600) })
	wantSuccess(t, processes)
	for rank, path := range paths {
		if got, err := os.ReadFile(path); err != nil || !bytes.Equal(got, content) {
			t.Errorf("member %d has %d bytes, or the wrong ones: %v", rank, len(got), err)
		}
		if got, want := processes[rank].output.String(), fmt.Sprintf("%x  %s\n", sha256.Sum256(content), path); got != want {
			t.Errorf("member %d prints %q, want %q", rank, got, want)
		}
	}
}

// partialSize returns the size of the file that a receiver has open beside path, or -1 before it has one.
func partialSize(p *process, path string) int64 {
	return programs.OpenFileSize(p.cmd.Process.Pid, filepath.Dir(path))
}

func TestCastLeavesNothingAfterASignal(t *testing.T) {
	members := addresses(testbed.Nodes(t, 2))
	list := filepath.Join(t.TempDir(), "members.txt")
	expect.OK(t, os.WriteFile(list, []byte(members[0]+"\n"+members[1]), 0o600))
	for name, c := range map[string]struct {
		wrapper string
		signals []syscall.Signal
		status  int
	}{
		"hangup": {"env", []syscall.Signal{syscall.SIGHUP, syscall.SIGHUP}, 129},
		"nohup":  {"nohup", []syscall.Signal{syscall.SIGHUP, syscall.SIGTERM}, 143},
		"quit":   {"env", []syscall.Signal{syscall.SIGQUIT}, 131},
		"kill":   {"env", []syscall.Signal{syscall.SIGKILL}, -1},
	} {
		t.Run(name, func(t *testing.T) {
			path := filepath.Join(t.TempDir(), "file")
			p := start(t, 1, exec.CommandContext(t.Context(), c.wrapper, "pureverbs", "cast", "--members", list, "--rank", "1", path))
			testbed.Await(t, "the partial file", func() bool { return partialSize(p, path) == 0 })
			for _, signal := range c.signals {
				if err := p.cmd.Process.Signal(signal); !errors.Is(err, os.ErrProcessDone) {
					expect.OK(t, err)
				}
			}
			err := p.wait(t)
			if left, _ := os.ReadDir(filepath.Dir(path)); len(left) > 0 || p.cmd.ProcessState.ExitCode() != c.status {
				t.Errorf("it ends with %v, leaves %v, and prints %q", err, left, &p.output)
			}
		})
	}
}

func TestCastLeavesNothingWhenTheRootDies(t *testing.T) {
	if !*full {
		t.Skip("it moves a whole piece of 8 MiB first; ask for it with -full")
	}
	processes, paths := startCast(t, func(path string) error {
		if err := os.WriteFile(path, nil, 0o600); err != nil {
			return err
		}
		return os.Truncate(path, 256*mib)
	})
	testbed.Await(t, "a part of the copy", func() bool { return partialSize(processes[1], paths[1]) > 0 })
	if _, err := os.Stat(paths[1]); err == nil {
		t.Error("the file appears before it is whole")
	}
	expect.OK(t, processes[0].cmd.Process.Kill())
	for _, p := range processes[1:] {
		err := p.wait(t)
		if left, _ := os.ReadDir(filepath.Dir(paths[p.rank])); err == nil || len(left) > 0 || !strings.Contains(p.output.String(), "member 0: ") {
			t.Errorf("member %d ends with %v, leaves %v, and prints %q", p.rank, err, left, &p.output)
		}
	}
}
