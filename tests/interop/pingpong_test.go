//go:build kernel

package interop

import (
	"fmt"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/testbed"
)

const ours = "pureverbs pingpong --timeout 30s"

// lastPort gives each server a TCP port of its own, below the ephemeral ones.
var lastPort = 18600

// startServer returns once the server listens, with the flag that names its port.
func startServer(t *testing.T, line string) (server *process, portFlag string) {
	t.Helper()
	lastPort++
	portFlag = fmt.Sprint(" -p ", lastPort)
	server = start(t, line+portFlag)
	server.await("it listened", func() bool { return listening(lastPort) })
	return server, portFlag
}

func deviceFlags(t *testing.T, node *testbed.Node, gid gidKind) string {
	t.Helper()
	return fmt.Sprintf(" -d %s -g %d ", node.Name, gid.of(t, node).Index)
}

func wantFinished(t *testing.T, client, server *process) {
	t.Helper()
	for _, p := range []*process{client, server} {
		// A C server reports wrong data in words alone.
		if strings.Contains(p.want(0, " usec/iter\n"), "invalid data") {
			t.Errorf("%s got wrong data", p.cmd.Args[0])
		}
	}
}

func TestPingpongAgainstC(t *testing.T) {
	a, b := testbed.Pair(t)
	for i, c := range []struct {
		kind, ourFlags string
		gid            gidKind
		flags          string
	}{
		{"rc", "", ipv4, "-s 1 -n 20 -r 3"},
		{"rc", "", linkLocal, "-s 1048576 -n 2 -m 4096 -e"},
		{"uc", "--transport uc", ipv4, "-s 9000 -n 5 -e"},
		{"ud", "--transport ud", ipv4, "-n 5 -e"},
		{"srq", "--srq", ipv4, "-q 3 -n 12 -e"},
		{"rc", "", ipv4, "-s 65537 -n 3 -e"},
		{"rc", "", linkLocal, "-s 4097 -n 5 -m 256"},
		{"ud", "--transport ud", linkLocal, "-s 61 -n 5"},
	} {
		if testing.Short() && i >= 5 {
			break
		}
		programs := map[string]string{"C": "ibv_" + c.kind + "_pingpong", "Go": ours + " " + c.ourFlags}
		for _, roles := range [][2]string{{"C", "Go"}, {"Go", "C"}} {
			t.Run(fmt.Sprint(c.kind, " ", c.gid, " ", c.flags, " ", roles[0], " server"), func(t *testing.T) {
				server, port := startServer(t, programs[roles[0]]+deviceFlags(t, a, c.gid)+c.flags+" -c")
				client := start(t, programs[roles[1]]+deviceFlags(t, b, c.gid)+c.flags+" -c"+port+" 127.0.0.1")
				wantFinished(t, client, server)
			})
		}
	}
}

func TestPingpongChoosesItsGID(t *testing.T) {
	a, b := testbed.Pair(t)
	const flags = " --chk --events --iters=3 "
	t.Run("as server, by the client's GID", func(t *testing.T) {
		server, port := startServer(t, ours+flags+"--ib-dev "+a.Name)
		wantFinished(t, start(t, "ibv_rc_pingpong"+flags+deviceFlags(t, b, linkLocal)+port+" 127.0.0.1"), server)
		server.want(0, fmt.Sprintln("GID", linkLocal.of(t, a).Addr))
	})
	t.Run("as client, by the server's address", func(t *testing.T) {
		server, port := startServer(t, "ibv_rc_pingpong"+flags+deviceFlags(t, a, ipv4))
		wantFinished(t, start(t, ours+" "+a.Addr.String()+flags+port), server)
	})
}

func TestPingpongSaysThatCNeedsAGID(t *testing.T) {
	a, b := testbed.Pair(t)
	server, port := startServer(t, ours+" -d "+a.Name)
	start(t, "ibv_rc_pingpong -d "+b.Name+port+" 127.0.0.1")
	server.want(1, "the peer sent no GID", "-g")
}

// A C client that exits early is, to the server, one that has died.
func TestPingpongNoticesThatItsPeerIsGone(t *testing.T) {
	a, b := testbed.Pair(t)
	server, port := startServer(t, ours+" --timeout 3s -e -n 1000"+deviceFlags(t, a, ipv4))
	start(t, "ibv_rc_pingpong -e -n 4"+deviceFlags(t, b, ipv4)+port+" 127.0.0.1").want(0)
	server.want(1, "after 4 of 1000 exchanges", "the peer")
}
