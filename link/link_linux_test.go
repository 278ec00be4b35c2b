package link

import (
	"errors"
	"io/fs"
	"slices"
	"strings"
	"testing"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/test/expect"
)

// The kernel tests cannot unload the driver from under their own devices.
func TestMissingDriver(t *testing.T) {
	for _, errno := range []error{unix.EINVAL, unix.EPROTONOSUPPORT} {
		expect.Error(t, explainAdd(errno), errors.ErrUnsupported, "modprobe rdma_rxe")
		expect.Error(t, explainAdd(errno), errno, "CONFIG_RDMA_RXE")
	}
}

func TestOtherDrivers(t *testing.T) {
	for _, id := range []uint32{abi.DriverUnknown, abi.DriverMLX5, abi.DriverSIW} {
		expect.Error(t, checkDriver(id), fs.ErrInvalid, "not an rxe device")
	}
}

func TestListNames(t *testing.T) {
	for want, names := range map[string][]string{
		"none":        nil,
		`"a\x1b" "b"`: {"b", "a\x1b"},
		`"a" "b" "c" "d" "e" "f" "g" "h" "i" "j" "k" "l" and 2 more`: strings.Split("abcdefghijklmn", ""),
	} {
		if got := listNames(names); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func FuzzListOfHolders(f *testing.F) {
	list := nl.NewRtAttr(abi.NLDevAttrResCtx|unix.NLA_F_NESTED, nil)
	for _, pid := range []uint32{7, 9} {
		list.AddRtAttr(abi.NLDevAttrResCtxEntry|unix.NLA_F_NESTED, nil).AddRtAttr(abi.NLDevAttrResPID, nl.Uint32Attr(pid))
	}
	parse := func(messages ...[]byte) ([]uint32, error) {
		return uint32sAt(messages, abi.NLDevAttrResCtx, abi.NLDevAttrResCtxEntry, abi.NLDevAttrResPID)
	}
	good := list.Serialize()
	f.Add(good)
	f.Add(good[:len(good)-3])
	f.Fuzz(func(t *testing.T, message []byte) {
		// Whatever comes before it, a sound message yields its own values or the whole reply fails.
		alone, aloneErr := parse(slices.Clip(message))
		both, err := parse(slices.Clip(message), good)
		if (err == nil) != (aloneErr == nil) || err == nil && !slices.Equal(both, append(alone, 7, 9)) {
			t.Errorf("%x yields %v, %v alone, and %v, %v before a sound message", message, alone, aloneErr, both, err)
		}
	})
}
