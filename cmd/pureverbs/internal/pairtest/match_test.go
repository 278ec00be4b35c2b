package pairtest

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/rdmatest"
	"github.com/pureverbs/pureverbs/uverbs"
)

// offersOf reads ports such as "a=10.0.0.1 b=down c=efa". The second byte of an address picks its subnet.
func offersOf(t *testing.T, subnets []*rdmatest.Fabric, text string) []offer {
	var ports []*Port
	for field := range strings.FieldsSeq(text) {
		name, addr, _ := strings.Cut(field, "=")
		port := UnusablePort(uverbs.DeviceInfo{}, errors.New("down"))
		if addr == "efa" {
			port = PortsOf(rdmatest.NewFabric(t).NewEFA(leaderAddr, rdmatest.EFAConfig{}), 0)[0]
		} else if addr != "down" {
			ip := netip.MustParseAddr(addr)
			port = PortsOf(subnets[ip.As4()[1]].NewDevice(ip), 0)[0]
		}
		port.Name = name
		ports = append(ports, port)
	}
	return makeOffers(ports, 0)
}

func TestMatchRails(t *testing.T) {
	for name, c := range map[string]struct{ own, theirs, want string }{
		"by name in one subnet":    {"a=10.0.0.1 b=10.0.0.2", "b=10.0.0.3 a=10.0.0.4", "a-a b-b"},
		"by position without that": {"a=10.0.0.1 b=10.0.0.2", "x=10.0.0.3 y=10.0.0.4", "a-x b-y"},
		"by subnet before name":    {"a=10.0.0.1 b=10.1.0.1", "a=10.1.0.2 b=10.0.0.2", "a-b b-a"},
		"more ports on one host":   {"a=10.0.0.1", "a=10.0.0.2 b=10.0.0.3", "a-a a-b"},
		"a network of one host":    {"a=10.0.0.1 b=10.1.0.1", "a=10.0.0.2", "a-a"},
		"down on one host":         {"a=10.0.0.1 b=10.0.0.2", "a=10.0.0.3 b=down", "a-a b-b:down"},
		"down on both":             {"a=10.0.0.1 b=down", "a=10.0.0.3 b=down", "a-a"},
		"different kinds":          {"a=10.0.0.1", "x=efa", "a-x:no_route"},
	} {
		subnets := []*rdmatest.Fabric{rdmatest.NewFabric(t), rdmatest.NewFabric(t)}
		routes, results, err := matchRails(offersOf(t, subnets, c.own), offersOf(t, subnets, c.theirs))
		expect.OK(t, err)
		var got []string
		for _, r := range routes {
			got = append(got, r.Leader.Port+"-"+r.Follower.Port)
		}
		for _, r := range results {
			got = append(got, fmt.Sprintf("%s-%s:%s", r.LeaderPort, r.FollowerPort, r.Failures[0].Cause))
		}
		if strings.Join(got, " ") != c.want {
			t.Errorf("%s: got %v, want %s", name, got, c.want)
		}
	}
}
