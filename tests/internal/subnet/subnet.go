// Package subnet changes the InfiniBand ports of the ConnectX model for the length of a test in a guest.
package subnet

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/tests/internal/connectx/control"
	"github.com/pureverbs/pureverbs/uverbs"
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
	before := partitions(card)
	if slices.Equal(before, pkeys) {
		return
	}
	device := open(t, card)
	set := func(pkeys []uint16) {
		Announce(t, device, uverbs.EventPKeyChange, func() error { return control.SetPartitions(card, pkeys...) })
		awaitManager(t, device, pkeys[0])
	}
	t.Cleanup(func() { set(before) })
	set(pkeys)
}

// Unplug pulls a card's cable, and waits until the kernel knows.
func Unplug(t testing.TB, card int) {
	t.Helper()
	device := open(t, card)
	t.Cleanup(func() {
		Announce(t, device, uverbs.EventPortActive, func() error { return control.SetLink(card, true) })
		awaitManager(t, device, partitions(card)[0])
	})
	Announce(t, device, uverbs.EventPortDown, func() error { return control.SetLink(card, false) })
}

func open(t testing.TB, card int) *uverbs.Device {
	t.Helper()
	return testbed.Open(t, kernel.Host(), fmt.Sprint("mlx5_", card)).Device
}

// Announce changes a port, and waits for the event that the kernel sends once its cache of the port is up to date.
// Sysfs would not do, because it asks the card. If two updates of the cache overlap, the older one may be kept.
func Announce(t testing.TB, device *uverbs.Device, want uverbs.EventType, change func() error) {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute) // the test's own has ended before a cleanup
	defer cancel()
	events := device.Events(ctx)
	expect.OK(t, change())
	for event := range events {
		if event.Type == want {
			return
		}
	}
	t.Fatalf("%s never had the event %q", device.Name(), want)
}

// awaitManager waits until the kernel can ask the subnet manager again. Any answer shows that, even a refusal.
func awaitManager(t testing.TB, device *uverbs.Device, pkey uint16) {
	t.Helper()
	gids, err := device.GIDs(1)
	expect.OK(t, err)
	testbed.Await(t, "the way to the subnet manager", func() bool {
		_, err := kernel.QueryPath(context.Background(), kernel.Host(), kernel.PathQuery{Source: gids[0].Addr, Peer: gids[0].Addr, PKey: pkey})
		return !errors.Is(err, syscall.EAGAIN)
	})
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
