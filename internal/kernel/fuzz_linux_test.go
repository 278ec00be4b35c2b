package kernel

import (
	"bytes"
	"cmp"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"testing"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

func TestKernelText(t *testing.T) {
	for text, want := range map[string]Release{
		"6.12.122+deb12-amd64": {6, 12, 122}, "5.14.0-427.13.1.el9_4.x86_64": {5, 14, 0}, "7.3-rc1": {7, 3, 0},
		"5.15.167.4-microsoft-standard-WSL2": {5, 15, 167}, "": {}, "custom-6.1": {},
	} {
		if got := parseRelease(text); got != want {
			t.Errorf("release %q is %#v", text, got)
		}
	}
	if guid, ok := parseGUID("0200:00ff:fe00:0001"); !ok || guid != 0x020000fffe000001 {
		t.Errorf("the GUID is %#x, %t", guid, ok)
	}
	if number := parseNumber("231:192"); number != unix.Mkdev(231, 192) {
		t.Errorf("the device number is %#x", number)
	}
	for text, want := range map[string]bool{
		"0000:0000:0000:0000:0000:ffff:0a4d:0001": true, "fe80:0000:0000:0000:0000:00ff:fe00:0001": true,
		"0000:0000:0000:0000:0000:0000:0000:0000": false, "fe80:0000:0000:0000:0000:0000:0000:0000": false, "": false,
	} {
		if _, used := parseGID(text); used != want {
			t.Errorf("GID %q: used is %t", text, used)
		}
	}
}

// Whatever a parser of sysfs or uname accepts, it reads alike in the form that the kernel prints.
func FuzzKernelText(f *testing.F) {
	for _, seed := range []string{"0200:00ff:fe00:0001", "231:192", "0000:0000:0000:0000:0000:ffff:0a4d:0001", "6.12.122+deb12-amd64", "fe80::%x", "-1:4294967296"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if guid, ok := parseGUID(text); ok {
			if again, _ := parseGUID(fmt.Sprintf("%04x:%04x:%04x:%04x", guid>>48, guid>>32&0xffff, guid>>16&0xffff, guid&0xffff)); again != guid {
				t.Errorf("GUID %#x came back as %#x", guid, again)
			}
		}
		if gid, used := parseGID(text); used {
			if again, used := parseGID(netip.AddrFrom16(gid).StringExpanded()); !used || again != gid {
				t.Errorf("GID %x came back as %x, %t", gid, again, used)
			}
		}
		number := parseNumber(text)
		if dir, name := filepath.Split(sysfsNode(number)); dir != sysNumbers+"/" || parseNumber(name) != number {
			t.Errorf("device number %#x is looked up at %s%s", number, dir, name)
		}
		r := parseRelease(text)
		if again := parseRelease(fmt.Sprintf("%v.%d-generic", r, r.Patch)); again != r || r.Before(r.Major, r.Minor) {
			t.Errorf("release %#v came back as %#v", r, again)
		}
	})
}

func FuzzNamesAreTotallyOrdered(f *testing.F) {
	f.Add("mlx5_2", "mlx5_10", "mlx5_bond_0")
	f.Add("a01", "a1", "a1b")
	f.Add("a001", "a1", "a1b")
	f.Add("a001", "a1a0", "a1b")
	f.Fuzz(func(t *testing.T, a, b, c string) {
		names := []string{a, b, c}
		slices.SortFunc(names, compareNames)
		for i, x := range names {
			for j, y := range names {
				want := cmp.Compare(i, j)
				if x == y {
					want = 0
				}
				if got := compareNames(x, y); got != want {
					t.Fatalf("sorted as %q, but compareNames(%q, %q) = %d", names, x, y, got)
				}
			}
		}
	})
}

func FuzzNetlinkReply(f *testing.F) {
	name := nl.NewRtAttr(2, nl.ZeroTerminated("rxe0")).Serialize()
	f.Add(append(nl.NewRtAttr(1, nl.Uint32Attr(7)).Serialize(), name...))
	f.Add(name[:len(name)-3]) // without its padding
	f.Add(name[:6])
	f.Fuzz(func(t *testing.T, message []byte) {
		var (
			values  [][]byte
			rebuilt []byte
		)
		err := eachNLAttr(slices.Clip(message), func(kind uint16, value []byte) {
			values, rebuilt = append(values, value), append(rebuilt, nl.NewRtAttr(int(kind), value).Serialize()...)
			reply := nldevReply{kind: value}
			if text := reply.text(kind); !bytes.HasPrefix(value, []byte(text)) || len(value) < 8 && reply.number(kind)>>(8*len(value)) != 0 {
				t.Errorf("%x reads as %q and as %#x", value, text, reply.number(kind))
			}
		})
		if err != nil {
			return
		}
		var again [][]byte
		err = eachNLAttr(rebuilt, func(_ uint16, value []byte) { again = append(again, value) })
		if err != nil || len(rebuilt) < len(message) || !slices.EqualFunc(values, again, bytes.Equal) {
			t.Errorf("%x has the values %x, which come back from %x as %x, %v", message, values, rebuilt, again, err)
		}
	})
}
