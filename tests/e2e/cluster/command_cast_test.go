//go:build kernel && cluster

package cluster

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/tests/internal/process"
)

// commandCast copies a file to every host, which meet over TCP on the default port.
func commandCast(t *testing.T, c *testbed.Cluster, members, flags string) {
	const size, seed = 200_000, 3
	list, path := filepath.Join(t.TempDir(), "members"), filepath.Join(t.TempDir(), "file")
	expect.OK(t, os.WriteFile(list, []byte(members), 0o600))
	line := fmt.Sprintf("pureverbs cast --members %s --rank %d %s %s", list, c.Rank, flags, path)
	if c.Rank == 0 {
		expect.OK(t, os.WriteFile(path, testbed.Pattern(size, seed), 0o600))
	}
	p := commandOn(t, c, 0, line)
	if p != nil {
		p.Await("it listened on TCP", func() bool { return strings.Contains(testbed.Shell(t, "ss -ltn"), ":7475") })
	}
	c.Barrier("listening")
	if p == nil {
		p = process.Start(t, line)
	}
	p.Wait(0)
	content, err := os.ReadFile(path)
	if err != nil || len(content) != size {
		t.Fatalf("the copy has %d bytes: %v", len(content), err)
	}
	testbed.Check(t, content, seed)
	c.Barrier("copied")
}

func TestCommandCastWithAnMPIHostFile(t *testing.T) {
	c := testbed.JoinCluster(t)
	var members string
	for rank := range c.Size {
		members += c.Name(rank) + " slots=4\n"
	}
	commandCast(t, c, members, "-d rail0 --tclass 104")
}

func TestCommandCastMeetsOverTCPWhenTold(t *testing.T) {
	c := testbed.JoinCluster(t)
	commandCast(t, c, fmt.Sprintf("[rail]\nnode[0:%d]-rail0\n", c.Size-1), "--meet-over-tcp")
}
