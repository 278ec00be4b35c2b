//go:build kernel

package transfer

import (
	"os"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/uverbs"
)

// One of the guest's PCI devices stands for the GPU, and for the card that is next to it.
func TestNearPrefersThePortOnTheSameBus(t *testing.T) {
	devices, err := os.ReadDir("/sys/bus/pci/devices")
	expect.OK(t, err)
	address := devices[len(devices)-1].Name()
	s := &Segment{engine: &Engine{ports: []*port{{info: uverbs.DeviceInfo{NUMANode: -1}}, {info: uverbs.DeviceInfo{NUMANode: -1, PCI: address}}}}}
	expect.OK(t, s.Near("0000"+strings.ToUpper(address))) // as nvidia-smi prints it
	if d := s.distances.Load(); d[1] >= d[0] {
		t.Errorf("the port at %s has the distance %d, and one that is on no bus %d", address, d[1], d[0])
	}
	expect.Text(t, s.Near("ffff:ff:1f.7"), "ffff:ff:1f.7")
}
