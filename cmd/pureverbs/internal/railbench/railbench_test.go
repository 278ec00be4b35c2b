package railbench

import (
	"errors"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/rdmatest"
	"github.com/pureverbs/pureverbs/transfer"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestTheRailsAddUpToTheTotal(t *testing.T) {
	fabric := rdmatest.NewFabric(t)
	config := transfer.Config{Devices: []*uverbs.Device{fabric.NewDevice(netip.MustParseAddr("10.0.0.1")), fabric.NewDevice(netip.MustParseAddr("10.0.1.1"))}}
	for operation, load := range map[string]Load{"write": {Batches: 1}, "read": {Batches: 3, Read: true}} {
		load.BlockSize, load.Blocks, load.Duration = 1000, 100, 20*time.Millisecond
		engine, err := transfer.New(config)
		expect.OK(t, err)
		report, err := Loopback(t.Context(), engine, config, load)
		expect.OK(t, errors.Join(err, engine.Close()))
		if report.Operation != operation || len(report.Rails) != 2 || report.Seconds < load.Duration.Seconds() ||
			report.Bytes == 0 || report.Rails[0].Bytes+report.Rails[1].Bytes != report.Bytes {
			t.Errorf("the report of a %s is %+v", operation, report)
		}
	}
}

func TestRatesAreGigabitsOfTheTimedPart(t *testing.T) {
	before := []transfer.Rail{{Local: "a", Remote: "b", Bytes: 7}}
	after := []transfer.Rail{{Local: "a", Remote: "b", Bytes: 7 + 250e6}, {Local: "c", Err: errors.New("down")}}
	got := Load{BlockSize: 1e6, Blocks: 125}.report(2, 2*time.Second, before, after)
	if want := []Rail{{"a", "b", 250e6, 1, ""}, {"c", "", 0, 0, "down"}}; got.Gbps != 1 || !slices.Equal(got.Rails, want) {
		t.Errorf("got %+v, want 1 Gb/s and the rails %+v", got, want)
	}
}
