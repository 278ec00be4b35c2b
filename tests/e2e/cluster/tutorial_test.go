//go:build kernel && cluster

package cluster

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/tests/internal/process"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A tutorial is docs/tutorial.md, with this cluster's names in place of its own.
type tutorial struct {
	t    *testing.T
	text string
}

// find returns what the pattern's group matches, wherever it does.
func (p tutorial) find(pattern string) (all []string) {
	p.t.Helper()
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(p.text, -1) {
		all = append(all, match[1])
	}
	if all == nil {
		p.t.Fatalf("the tutorial has nothing like %s", pattern)
	}
	return all
}

// asUser is for the commands that the tutorial gives without sudo. They get no privilege, and Debian's limit on locked memory.
func asUser(line string) string {
	return "prlimit --memlock=8388608 setpriv --reuid=65534 --regid=65534 --clear-groups " + line
}

// copyPrograms changes to a directory that any user can run the programs from.
func copyPrograms(t *testing.T, packages []string) {
	dir := t.TempDir()
	for _, pkg := range packages {
		program, err := exec.LookPath(filepath.Base(pkg))
		expect.OK(t, err)
		testbed.Shell(t, fmt.Sprintf("cp %s %s; chmod 755 %[2]s", program, dir))
	}
	t.Chdir(dir)
}

// removeSoftRoCE leaves the host as one that has never had a device, until the test ends.
func removeSoftRoCE(t *testing.T, c *testbed.Cluster) {
	remove, restore := "", "modprobe rdma_rxe; modprobe rdma_ucm\n"
	for rail := range c.Rails {
		remove += fmt.Sprintf("rdma link del rxe%d\n", rail)
		restore += fmt.Sprintf("rdma link add rxe%d type rxe netdev rail%[1]d\n", rail)
	}
	testbed.Configure(t, remove+"modprobe -r rdma_rxe rdma_ucm", restore)
}

// The commands and the outputs come from the page itself, so that it cannot drift from what works.
func TestTutorial(t *testing.T) {
	c := testbed.JoinCluster(t)
	page, err := os.ReadFile("../../../docs/tutorial.md")
	expect.OK(t, err)
	copyPrograms(t, strings.Fields(tutorial{t, string(page)}.find(`go build -o dist/ (.*)`)[0]))

	for _, setting := range []struct {
		name, netdev string
		host         func(rank int) string
	}{
		{"one network", "mgmt", c.Name},
		{"own name on loopback", "mgmt", debianName},
		{"names on another network", "rail0", c.Name},
	} {
		t.Run(setting.name, func(t *testing.T) {
			c := testbed.JoinCluster(t)
			if setting.host(c.Rank) == debianName(c.Rank) {
				takeDebianName(t, c)
			}
			server, client := setting.host(commandServer), setting.host(commandClient)
			names := strings.NewReplacer("eth0", setting.netdev, "node0", server, "node1", client)
			tutorial{t, names.Replace(string(page))}.follow(c, server, client)
		})
	}
}

func (p tutorial) follow(c *testbed.Cluster, server, client string) {
	t := p.t
	commandOf := func(host string) string { return asUser(p.find(`(?m)^` + host + `\$ (.*)`)[0]) }
	failsOnTheClient := func(texts ...string) {
		if call := commandOn(t, c, commandClient, commandOf(client)); call != nil {
			call.Wait(1, texts...)
		}
	}
	if c.Rank <= commandClient {
		removeSoftRoCE(t, c)
		failsOnTheClient(uverbs.ErrNoDevice.Error(), "pureverbs link add")
		testbed.Configure(t, strings.Join(p.find(`(?m)^sudo (.*)`), "\n"), "./pureverbs link del rxe0")
	}
	c.Barrier("devices added")
	failsOnTheClient("refused")
	c.Barrier("refused")

	hello := commandPair(t, c, commandOf(server), "listening", commandOf(client))
	if hello != nil {
		role := [...]string{commandServer: "server", commandClient: "client"}[c.Rank]
		hello.Wait(0, p.find("the "+role+" prints `(.*?)`")...)
		host := [...]string{commandServer: server, commandClient: client}[c.Rank]
		process.Start(t, asUser(p.find("`([^`]*doctor[^`]*)` on `" + host + "`")[0])).Wait(0, "RDMA works on rxe0")
	}
	c.Barrier("done")
}
