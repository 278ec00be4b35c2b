//go:build kernel && cluster

package cluster

import (
	"errors"
	"fmt"
	"log"
	"os"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/internal/test/testbed/cluster"
)

// The names of all tests go in before the first lookup, because Go's resolver keeps /etc/hosts for five seconds.
func TestMain(m *testing.M) {
	if err := addNames(); err != nil {
		log.Fatal("these tests need a cluster of guests: ", err)
	}
	testbed.Main(m)
}

func addNames() error {
	own, rankErr := strconv.Atoi(os.Getenv("RANK"))
	size, sizeErr := strconv.Atoi(os.Getenv("SIZE"))
	rails, railsErr := strconv.Atoi(os.Getenv("RAILS"))
	if err := errors.Join(rankErr, sizeErr, railsErr); err != nil {
		return err
	}
	layout := cluster.Layout{Size: size, Rails: rails}
	var hosts strings.Builder
	hosts.WriteString(layout.HostsFile())
	for rank := range size {
		add := func(format string, addrs ...any) {
			for _, addr := range addrs {
				fmt.Fprintln(&hosts, addr, fmt.Sprintf(format, rank))
			}
		}
		management, firstRail, lastRail := layout.Addr(rank), layout.RailAddr(rank, 0), layout.RailAddr(rank, rails-1)
		add("pod%d", fmt.Sprint("fd07::", rank+1))
		add("both%d", management, lastRail)
		add("dual%d", fmt.Sprint("fd77::", rank+1), firstRail)
		add("stale%d", "10.77.0.99", firstRail)
		if rank == own { // as Debian's installer writes it
			add("debian%d", "127.0.1.1")
			add("debian%d.rail", "127.0.1.1")
		} else {
			add("debian%d", management)
			add("debian%d.rail", lastRail)
		}
	}
	return os.WriteFile("/etc/hosts", []byte(hosts.String()), 0o644)
}

// debianName returns the name that a host itself resolves to 127.0.1.1, and the others to its management address.
func debianName(rank int) string { return fmt.Sprint("debian", rank) }

// takeDebianName makes that the host's name until the test ends.
func takeDebianName(t *testing.T, c *testbed.Cluster) {
	expect.OK(t, unix.Sethostname([]byte(debianName(c.Rank))))
	t.Cleanup(func() { expect.OK(t, unix.Sethostname([]byte(c.Name(c.Rank)))) })
}
