package kernel

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/pureverbs/pureverbs/internal/fault"
)

func TestNamesSortNaturally(t *testing.T) {
	names := []string{"", "a", "a1", "a01", "a001", "a1b", "a2", "a10", "a99999999999999999999999", "mlx5_2", "mlx5_10", "mlx5_bond_0", "rxe0"}
	for i, a := range names {
		for j, b := range names {
			if got := compareNames(a, b); (got < 0) != (i < j) || (got == 0) != (i == j) {
				t.Errorf("compareNames(%q, %q) = %d", a, b, got)
			}
		}
	}
}

func TestOnlyCheckedArchitectures(t *testing.T) {
	for _, goarch := range []string{"amd64", "arm64", "386", "arm", "s390x", "riscv64"} {
		refused := errors.Is(checkArchitecture(goarch), fault.ErrUnsupported)
		if refused == slices.Contains([]string{"amd64", "arm64"}, goarch) {
			t.Errorf("%s: refused is %v", goarch, refused)
		}
	}
	if _, err := Host().Open(Device{}); errors.Is(err, fault.ErrUnsupported) != (CheckHost() != nil) {
		t.Errorf("open on %s: %v", runtime.GOARCH, err)
	}
}

func TestZones(t *testing.T) {
	lo, err := net.InterfaceByName("lo")
	if err != nil {
		t.Fatal(err)
	}
	for _, peer := range []string{"fe80::1%lo", "fe80::1%" + strconv.Itoa(lo.Index)} {
		if got, err := applyZone(netip.MustParseAddr(peer), 0); got != lo.Index || err != nil {
			t.Errorf("%s is on interface %d, %v", peer, got, err)
		}
	}
	for _, c := range []struct {
		peer    string
		ifindex int
		want    string
	}{
		{"fe80::1", 0, "needs a zone"},
		{"fe80::1%nosuch", 0, `"nosuch" is not a network interface`},
		{"fe80::1%lo", lo.Index + 1, "not this port's interface"},
		{"0.0.0.0", 0, "not a peer's address"},
	} {
		if _, err := Host().Route(netip.MustParseAddr(c.peer), c.ifindex); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("route to %s: %v, want %q", c.peer, err, c.want)
		}
	}
}

func TestOnlyNodeRemovalsMatter(t *testing.T) {
	for uevent, want := range map[string]bool{
		"remove@/devices/virtual/infiniband_verbs/uverbs0\x00SUBSYSTEM=infiniband_verbs\x00": true,
		"add@/devices/virtual/infiniband_verbs/uverbs0\x00SUBSYSTEM=infiniband_verbs\x00":    false,
		"remove@/devices/virtual/net/veth0\x00SUBSYSTEM=net\x00":                             false,
	} {
		if isNodeRemoval([]byte(uevent)) != want {
			t.Errorf("%q: want %v", uevent, want)
		}
	}
}

func TestUnclaimedAdapters(t *testing.T) {
	bus := t.TempDir()
	for address, fields := range map[string][3]string{
		"idle":    {"0x15b3", "0x020000", "net"},
		"claimed": {"0x15b3", "0x020700", "infiniband"},
		"bridge":  {"0x15b3", "0x060400", "power"},
		"other":   {"0x8086", "0x020000", "net"},
	} {
		dir := filepath.Join(bus, address)
		if err := errors.Join(os.MkdirAll(filepath.Join(dir, fields[2]), 0o755),
			os.WriteFile(filepath.Join(dir, "vendor"), []byte(fields[0]+"\n"), 0o644),
			os.WriteFile(filepath.Join(dir, "class"), []byte(fields[1]+"\n"), 0o644)); err != nil {
			t.Fatal(err)
		}
	}
	if got := unclaimedAdapters(bus, isMellanox); !slices.Equal(got, []string{"idle"}) {
		t.Errorf("unclaimed: %v", got)
	}
}

type openOnlySystem struct{ System }

func (openOnlySystem) Open(Device) (File, error) { return nil, nil }

func TestWithoutIoctl(t *testing.T) {
	c, err := Open(WithoutIoctl(openOnlySystem{}), Device{})
	if err != nil || c.HasIoctl() || c.File.Call(&Method{}) != syscall.ENOTTY {
		t.Errorf("the context has the ioctl interface, or failed to open: %v", err)
	}
}
