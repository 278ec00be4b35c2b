//go:build kernel && mlx5 && infiniband

package check

import (
	"fmt"
	"testing"

	"github.com/pureverbs/pureverbs/tests/internal/checkreport"
	"github.com/pureverbs/pureverbs/tests/internal/subnet"
)

func TestCheckNamesPortsInDifferentPartitions(t *testing.T) {
	slow(t)
	subnet.Partition(t, 0, 0x7fff, 0x8001)
	subnet.Partition(t, 1, 0x7fff, 0x8002)
	betweenCards(t, 1).WantFailures(t, checkreport.Failure{Heading: fmt.Sprintf("no_route: %s mlx5_0 to %s mlx5_1", hostname(t, 0), hostname(t, 1)), Detail: "no network in common", Remedy: "one partition"})
}

func TestCheckUsesTheConnectionManagerOverIPoIB(t *testing.T) {
	slow(t)
	subnet.IPoIB(t, `
		for flag in /proc/sys/net/ipv4/conf/*/accept_local; do echo 1 >$flag; done
		for card in 0 1; do
			ip link set ib$card up
			ip link add link ib$card name part$card up type ipoib pkey 0x8001
			ip address add 10.79.0.$((card + 1))/24 dev part$card
		done`, "part0", "part1")
	betweenCards(t, 0).WantPassed(t, 1, "connection manager")
}
