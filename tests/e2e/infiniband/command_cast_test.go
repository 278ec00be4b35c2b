//go:build kernel && infiniband

package infiniband

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/tests/internal/connectx/control"
	"github.com/pureverbs/pureverbs/tests/internal/process"
)

// commandCast starts a cast of a file of zeros from the first card to the last.
func commandCast(t *testing.T, size int64, flags string) (root, receiver *process.Process, copyPath string) {
	first, last := commandCards(t)
	dir := t.TempDir()
	members, original := filepath.Join(dir, "members"), filepath.Join(dir, "original")
	copyPath = filepath.Join(t.TempDir(), "copy") // alone, so that OpenFileSize cannot find the members file in its place
	expect.OK(t, os.WriteFile(members, []byte("127.0.0.1:7475\n127.0.0.1:7476\n"), 0o600))
	expect.OK(t, os.WriteFile(original, nil, 0o600))
	expect.OK(t, os.Truncate(original, size))
	start := func(rank int, device, path string) *process.Process {
		return process.Start(t, fmt.Sprintf("pureverbs cast --members %s --rank %d -d %s %s %s", members, rank, device, flags, path))
	}
	return start(0, first, original), start(1, last, copyPath), copyPath
}

func TestCommandCastTakesAPath(t *testing.T) {
	root, receiver, _ := commandCast(t, 300_000, "--pkey 8002 --sl 5 --tclass 104")
	sum, _, _ := strings.Cut(root.Wait(0), " ")
	receiver.Wait(0, sum)
	for _, path := range commandPaths(t, 0x8002) {
		// Only a routing header carries a traffic class.
		if path.ServiceLevel != 5 || path.Destination.IsValid() && path.TrafficClass != 104 {
			t.Errorf("a queue pair took the path %+v", path)
		}
	}
}

func TestCommandCastExplainsAFaultOfTheDevice(t *testing.T) {
	root, receiver, copyPath := commandCast(t, 1<<30, "--pkey 8001")
	receiver.Await("the copy had begun", func() bool { return receiver.OpenFileSize(filepath.Dir(copyPath)) > 0 })
	const remoteInvalidRequest = 0x12
	for _, path := range commandPaths(t, 0x8001) {
		_ = control.InjectError(path.QPN, remoteInvalidRequest, 0) // some have been closed by now
	}
	root.Wait(1)
	receiver.Wait(1)
	if said := root.Output() + receiver.Output(); !strings.Contains(said, "the RDMA connection failed") || strings.Contains(said, "buffer") {
		t.Errorf("the members say:\n%s", said)
	}
}
