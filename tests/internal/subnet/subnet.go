// Package subnet changes the InfiniBand ports of the ConnectX model for the length of a test in a guest.
package subnet

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/tests/internal/connectx/control"
)

func read(format string, args ...any) string {
	text, _ := os.ReadFile(fmt.Sprintf(format, args...)) // an interface may not exist yet
	return strings.TrimSpace(string(text))
}

func partitions(card int) (pkeys []uint16) {
	for {
		key, _ := strconv.ParseUint(read("/sys/class/infiniband/mlx5_%d/ports/1/pkeys/%d", card, len(pkeys)), 0, 16) // 0 past the end
		if key == 0 {
			return pkeys
		}
		pkeys = append(pkeys, uint16(key))
	}
}

// Partition gives a card's port a partition table, and waits until the kernel has it.
func Partition(t testing.TB, card int, pkeys ...uint16) {
	t.Helper()
	set := func(pkeys []uint16) {
		expect.OK(t, control.SetPartitions(card, pkeys...))
		testbed.Await(t, "the new partition table", func() bool { return slices.Equal(partitions(card), pkeys) })
	}
	before := partitions(card)
	t.Cleanup(func() { set(before) })
	set(pkeys)
}

// Unplug pulls a card's cable, and waits until the kernel knows.
func Unplug(t testing.TB, card int) {
	t.Helper()
	set := func(up bool, state string) {
		expect.OK(t, control.SetLink(card, up))
		testbed.Await(t, "the port to be "+state, func() bool { return read("/sys/class/infiniband/mlx5_%d/ports/1/state", card) == state })
	}
	t.Cleanup(func() { set(true, "4: ACTIVE") })
	set(false, "1: DOWN")
}

// IPoIB loads the driver, which makes ib0 and ib1, and runs a script that configures those. It
// waits until the given interfaces have a carrier. Unloading the driver undoes all of it.
func IPoIB(t testing.TB, script string, interfaces ...string) {
	t.Helper()
	testbed.Configure(t, "modprobe ib_ipoib\n"+script, "modprobe -r ib_ipoib")
	for _, name := range interfaces {
		testbed.Await(t, "the carrier of "+name, func() bool { return read("/sys/class/net/%s/carrier", name) == "1" })
	}
}
