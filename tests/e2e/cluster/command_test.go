//go:build kernel && cluster

package cluster

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/tests/internal/process"
)

// In the tests of the command, one host is the server and one the client. Any others only keep in step.
const (
	commandServer = 0
	commandClient = 1
)

// commandOn starts a program on one host, and returns nil on the others.
func commandOn(t *testing.T, c *testbed.Cluster, rank int, line string) *process.Process {
	t.Helper()
	if c.Rank != rank {
		return nil
	}
	return process.Start(t, line)
}

// commandPair starts a server, and its client once the server has printed ready. It returns this host's, or nil.
func commandPair(t *testing.T, c *testbed.Cluster, server, ready, client string) *process.Process {
	t.Helper()
	p := commandOn(t, c, commandServer, server)
	if p != nil {
		p.AwaitText(ready)
	}
	c.Barrier("listening")
	if p == nil {
		p = commandOn(t, c, commandClient, client)
	}
	return p
}

func TestCommandClientsWaitForTheirServers(t *testing.T) {
	c := testbed.JoinCluster(t)
	for _, lines := range [][2]string{
		{"bench write_bw -n 5 -s 1K", "bench write_bw -n 5 -s 1K " + c.Name(commandServer)},
		{"pingpong -e -n 5", "pingpong -e -n 5 " + c.Name(commandServer)},
		{"rping -s", "rping -c -C 2 -V -a " + c.RailName(commandServer, 0)},
	} {
		client := commandOn(t, c, commandClient, "pureverbs "+lines[1])
		if client != nil {
			client.AwaitText("waiting up to")
		}
		c.Barrier("refused")
		if server := commandOn(t, c, commandServer, "pureverbs "+lines[0]); server != nil {
			server.Wait(0)
		} else if client != nil {
			client.Wait(0)
		}
	}
}

func TestCommandRpingTakesAClientWithALargerMTU(t *testing.T) {
	c := testbed.JoinCluster(t)
	if c.Rank == commandServer {
		testbed.Configure(t, "ip link set rail0 mtu 1500", "ip link set rail0 mtu 4200")
	}
	p := commandPair(t, c, "pureverbs rping -s -d", "listening", "pureverbs rping -c -C 2 -V -S 9000 -a "+c.RailName(commandServer, 0))
	switch c.Rank {
	case commandServer:
		p.Wait(0, "MTU", "writing 9000 bytes")
	case commandClient:
		p.Wait(0)
	}
	c.Barrier("done")
}

func TestCommandServersNoticeADeadHost(t *testing.T) {
	c := testbed.JoinCluster(t)
	host := " " + c.RailName(commandServer, 0)

	// The server of a one-sided test sees nothing of it, and so has no traffic to miss.
	const oneSided = "pureverbs bench write_bw -D 3600 -s 64 -t 1"
	bench := commandPair(t, c, oneSided, "Waiting", oneSided+host)
	if c.Rank == commandClient {
		bench.AwaitText("#bytes")
		bench.Signal(syscall.SIGSTOP)
	}

	// A stopped client's device answers the probes, so the server waits for it.
	rping := commandPair(t, c, "pureverbs rping -s -d", "listening", "rping -c -v -S 2000 -a"+host)
	if c.Rank == commandClient {
		rping.AwaitText("rdma-ping-1:")
		rping.Signal(syscall.SIGSTOP)
	}
	c.Barrier("stopped")
	if c.Rank == commandServer {
		rping.Await("a second probe", func() bool { return strings.Count(rping.Output(), "probing") > 1 })
	}

	endless := fmt.Sprint("pureverbs pingpong -e -p 18516 -s 1 -n ", 1<<30)
	pingpong := commandPair(t, c, endless, "waiting", endless+host)
	if pingpong != nil {
		pingpong.AwaitText("remote address")
	}
	c.CutPower(commandClient)
	if c.Rank == commandServer {
		rping.Wait(1, "its host has died")
		pingpong.Wait(1, "exchanges: ")
		bench.Wait(1, "its host has not answered")
	}
}
