//go:build kernel && cluster

package cluster

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
)

// A commandPath is what this host's bench and pingpong are to choose.
type commandPath struct {
	device, gid string
	mtu         int
}

// commandTakesPath runs bench and pingpong with the given flags, against the server at host.
func commandTakesPath(t *testing.T, c *testbed.Cluster, flags, host string, want commandPath) {
	t.Helper()
	bench := "pureverbs bench send_bw -e -n 5 -s 20K --json " + flags
	if p := commandPair(t, c, bench, "Waiting", bench+" "+host); p != nil {
		var report struct {
			Settings struct {
				Device string
				MTU    int
			}
			Local []struct{ GID string }
		}
		expect.OK(t, json.Unmarshal([]byte(p.Wait(0)), &report))
		if got := (commandPath{report.Settings.Device, report.Local[0].GID, report.Settings.MTU}); got != want {
			t.Errorf("bench %s %s took %+v, want %+v", flags, host, got, want)
		}
	}
	pingpong := fmt.Sprintf("pureverbs pingpong -e -c -n 5 -s 20K -m %d %s", want.mtu, flags)
	if p := commandPair(t, c, pingpong, "waiting", pingpong+" "+host); p != nil {
		if local, _, _ := strings.Cut(p.Wait(0), "\n"); !strings.HasSuffix(local, ":"+want.gid) {
			t.Errorf("pingpong %s %s has the%s, want %s", flags, host, local, want.gid)
		}
	}
	c.Barrier("done")
}

func commandRail(c *testbed.Cluster, rail int) commandPath {
	return commandPath{fmt.Sprint("rxe", rail), c.RailAddr(c.Rank, rail).String(), 4096}
}

func TestCommandFollowsTheRoute(t *testing.T) {
	c := testbed.JoinCluster(t)
	last := c.Rails - 1
	commandTakesPath(t, c, "", c.RailName(commandServer, last), commandRail(c, last))
}

func TestCommandIgnoresTheManagementNetworksIPVersion(t *testing.T) {
	c := testbed.JoinCluster(t)
	const addresses = "ip address %s fd76::%d/64 dev mgmt nodad; ip -6 route %[1]s default via fd76::ff dev mgmt"
	testbed.Configure(t, fmt.Sprintf(addresses, "add", c.Rank+1), fmt.Sprintf(addresses, "del", c.Rank+1))
	commandTakesPath(t, c, "", "fd76::1", commandRail(c, 0))
}

func TestCommandOnAVLANWithASmallerMTU(t *testing.T) {
	c := testbed.JoinCluster(t)
	last, gid := c.Rails-1, fmt.Sprint("10.79.0.", c.Rank+1)
	testbed.Configure(t, fmt.Sprintf(`
		ip link add link rail%d name command.9 mtu 1500 up type vlan id 9
		ip link property add dev command.9 altname storage
		ip address add %s/24 dev command.9`, last, gid), "ip link del command.9")
	testbed.Await(t, "the VLAN's GID", func() bool { return strings.Contains(testbed.Shell(t, "pureverbs devices -v"), gid) })
	vlan := commandPath{commandRail(c, last).device, gid, 1024}
	commandTakesPath(t, c, "", "10.79.0.1", vlan)
	commandTakesPath(t, c, "-d storage", c.Name(commandServer), vlan)
	if p := commandOn(t, c, commandServer, "pureverbs pingpong -d command.9 -m 2048"); p != nil {
		p.Wait(1, "command.9's MTU is 1024")
	}
	for _, line := range []string{"demo -d command.9", "topo -n 3 -d storage"} {
		if p := commandOn(t, c, commandClient, "pureverbs "+line); p != nil {
			p.Wait(0, vlan.device)
		}
	}
}
