//go:build kernel && infiniband

package infiniband

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/tests/internal/connectx/control"
	"github.com/pureverbs/pureverbs/tests/internal/process"
	"github.com/pureverbs/pureverbs/tests/internal/subnet"
)

// commandCards gives every card the table 7fff, 8001, 8002 until the test ends, and returns the first card and the last.
func commandCards(t *testing.T) (first, last string) {
	t.Helper()
	names := strings.Split(os.Getenv("PUREVERBS_TEST_DEVICES"), ",")
	for card := range names {
		subnet.Partition(t, card, 0x7fff, 0x8001, 0x8002)
	}
	_, err := control.TakePaths()
	expect.OK(t, err)
	return names[0], names[len(names)-1]
}

// commandPaths returns the paths of the queue pairs since the last call, of which there must be some, and all in one partition.
func commandPaths(t *testing.T, pkey uint16) []control.Path {
	t.Helper()
	paths, err := control.TakePaths()
	expect.OK(t, err)
	if len(paths) < 2 || slices.ContainsFunc(paths, func(p control.Path) bool { return p.PKey != pkey }) {
		t.Errorf("want queue pairs in the partition %#x, got %+v", pkey, paths)
	}
	return paths
}

func TestCommandWithoutAnAddress(t *testing.T) {
	first, last := commandCards(t)
	process.Start(t, "pureverbs demo").Wait(0, "Device: "+first, "passed")
	for _, line := range []string{
		"pingpong -e -c -n 5", "pingpong -e -c -n 5 --transport ud", "bench read_bw -e -n 5", "bench send_lat -e -n 5 -c UD",
	} {
		server := process.Start(t, fmt.Sprintf("pureverbs %s -d %s", line, last))
		server.AwaitText("aiting for")
		process.Start(t, fmt.Sprintf("pureverbs %s localhost", line)).Wait(0)
		server.Wait(0)
	}
	commandPaths(t, 0x8001)
}

func TestCommandBenchTakesAPartition(t *testing.T) {
	first, last := commandCards(t)
	const flags = "write_bw -F -n 5 -x 0 --pkey_index 2 -d "
	server := process.Start(t, "ib_"+flags+last)
	process.Start(t, "pureverbs bench "+flags+first+" --json localhost").Wait(0, `"pkey_index": 2`)
	server.Wait(0)
	commandPaths(t, 0x8002)

	// Two limited members cannot talk, so this shows that 0 is not taken for the default.
	process.Start(t, "pureverbs bench write_bw --loopback -n 5 -u 8 --pkey_index 0").Wait(1, "retries exceeded")
	commandPaths(t, 0x7fff)
	process.Start(t, "pureverbs bench write_bw --loopback --pkey_index 3").Wait(1, "no such partition")
}

func TestCommandListsThePartitions(t *testing.T) {
	commandCards(t)
	process.Start(t, "pureverbs devices -v").Wait(0, "0x7fff, limited member", "0x8002, full member")
	type pkey struct {
		Index, Key int
		Full       bool `json:"full_member"`
	}
	var devices []struct {
		Ports []struct {
			GIDs  []struct{ Address string }
			PKeys []pkey
		}
	}
	expect.OK(t, json.Unmarshal([]byte(process.Start(t, "pureverbs devices -v --json").Wait(0)), &devices))
	port := devices[0].Ports[0]
	if len(port.GIDs) != 1 || !slices.Equal(port.PKeys, []pkey{{0, 0x7fff, false}, {1, 0x8001, true}, {2, 0x8002, true}}) {
		t.Errorf("the port is listed as %+v", port)
	}
}

func TestCommandCallsNoDeviceActiveThatCannotBeOpened(t *testing.T) {
	used, err := control.UARs(0)
	expect.OK(t, err)
	was, err := control.LimitUARs(used)
	expect.OK(t, err)
	defer func() {
		_, err := control.LimitUARs(was)
		expect.OK(t, err)
	}()
	for _, line := range []string{"devices", "devices --json"} {
		if output := process.Start(t, "pureverbs "+line).Wait(0, "open mlx5_0"); strings.Contains(output, " active") || strings.Contains(output, `"active": true`) {
			t.Errorf("%s prints:\n%s", line, output)
		}
	}
}
