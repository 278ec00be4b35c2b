package numa

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/test/expect"
)

func TestPCIDistances(t *testing.T) {
	sysfs := t.TempDir()
	list := filepath.Join(sysfs, "bus/pci/devices")
	expect.OK(t, os.MkdirAll(list, 0o700))
	add := func(path, node string) PCIDevice {
		dir := filepath.Join(sysfs, "devices", path)
		expect.OK(t, os.MkdirAll(dir, 0o700))
		expect.OK(t, os.WriteFile(filepath.Join(dir, "numa_node"), []byte(node+"\n"), 0o600))
		expect.OK(t, os.Symlink(dir, filepath.Join(list, filepath.Base(dir))))
		d, err := findPCI(sysfs, filepath.Base(dir))
		expect.OK(t, err)
		return d
	}
	gpu := add("pci0000:17/0000:17:00.0/0000:18:00.0/0000:19:00.0/0000:1a:00.0", "0")
	for path, want := range map[string]int{
		"pci0000:17/0000:17:00.0/0000:18:00.0/0000:19:01.0/0000:1b:00.0": 4, // on the same switch
		"pci0000:17/0000:17:02.0/0000:20:00.0":                           6,
	} {
		if links, shared := gpu.LinksTo(add(path, "0")); links != want || !shared {
			t.Errorf("%s is %d links away (%v), want %d", path, links, shared, want)
		}
	}
	far := add("pci0000:97/0000:97:00.0/0000:98:00.0", "1")
	if _, shared := gpu.LinksTo(far); shared || far.Node != 1 {
		t.Errorf("a device of the other socket is on node %d, and shares a bridge: %v", far.Node, shared)
	}
	for _, spelling := range []string{"00000000:1A:00.0", "1a:00.0"} {
		d, err := findPCI(sysfs, spelling)
		expect.OK(t, err)
		if links, _ := d.LinksTo(gpu); links != 0 {
			t.Errorf("%s is another device", spelling)
		}
	}
	_, err := findPCI(sysfs, "0000:ff:00.0")
	expect.Error(t, err, fault.ErrInvalid, "no PCI device")
}
