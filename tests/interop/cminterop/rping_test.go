//go:build kernel

package cminterop

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
)

func globalIPv6(t *testing.T, n *testbed.Node) netip.Addr {
	t.Helper()
	gids, err := n.Device.GIDs(0)
	expect.OK(t, err)
	for _, gid := range gids {
		if gid.Addr.Is6() && gid.Addr.IsGlobalUnicast() {
			return gid.Addr
		}
	}
	t.Fatalf("%s has only %v", n.Name, gids)
	return netip.Addr{}
}

func pingsIn(output string) (pings []string) {
	for line := range strings.Lines(output) {
		if _, text, found := strings.Cut(line, "ping data: "); found {
			pings = append(pings, text)
		}
	}
	return pings
}

func TestRping(t *testing.T) {
	const ours, theirs, count = "pureverbs rping", "rping", 3
	a, b := testbed.Pair(t)
	a6, b6 := globalIPv6(t, a), globalIPv6(t, b)
	var first []string // of the stock client
	for _, test := range []struct {
		name, server, client string
		from, to             netip.Addr
	}{
		{"our server/IPv4", ours, theirs, a.Addr, b.Addr},
		{"our server/IPv6", ours, theirs, a6, b6},
		{"our client/IPv4", theirs, ours, a.Addr, b.Addr},
		{"our client/IPv6", theirs + " -a " + b6.String(), ours, a6, b6},
	} {
		t.Run(test.name, func(t *testing.T) {
			server := startServer(t, test.server+" -s -vV -S 9000", "7174")
			client := start(t, fmt.Sprintf("%s -c -vV -S 9000 -C %d -I %v -a %v", test.client, count, test.from, test.to))
			sent, served := pingsIn(client.succeeds(t)), pingsIn(server.succeeds(t))
			if first == nil {
				first = sent
			}
			if len(sent) != count || !slices.Equal(sent, served) || !slices.Equal(sent, first) {
				t.Errorf("the client printed %d pings and the server %d, want the same %d in every run", len(sent), len(served), count)
			}
		})
	}
}
