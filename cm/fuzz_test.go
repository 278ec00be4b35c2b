package cm

import (
	"errors"
	"net/netip"
	"strconv"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/routing"
	"github.com/pureverbs/pureverbs/internal/sim"
	"github.com/pureverbs/pureverbs/uverbs"
)

// An address is refused as invalid, or survives the trip to the kernel's form and back.
func FuzzAddress(f *testing.F) {
	for _, seed := range []string{"10.0.0.1:1", "[fe80::1%eth0]:65535", "[fe80::1%2]:0", "[::ffff:1.2.3.4]:7", "[fd00::1%x]:7", "a:b:c", ":"} {
		f.Add(seed)
	}
	system := new(sim.Device)
	f.Fuzz(func(t *testing.T, text string) {
		host, port, err := routing.SplitAddress(text)
		addr, notLiteral := netip.ParseAddr(host)
		var sock kernel.SockAddr
		if notLiteral == nil {
			sock, err = sockAddr(system, addr, port)
		}
		if err != nil && !errors.Is(err, uverbs.ErrInvalid) {
			t.Fatal(err)
		}
		if err != nil || notLiteral != nil {
			return
		}
		want := addr.WithZone("").Unmap()
		if routing.NeedsZone(want) {
			want = want.WithZone("eth0")
		}
		if got := addrPort(system, kernel.DecodeSockAddr(sock.Encode())); got != netip.AddrPortFrom(want, port) {
			t.Fatalf("%q came back as %v", text, got)
		}
	})
}

// Whatever a peer puts in a rejection, the error is printable, and the dialer comes to an end.
func FuzzRejection(f *testing.F) {
	f.Add(uint32(kernel.RejectByProgram), uint8(MaxRejectData), []byte("\x1b[2J\n\xff"))
	f.Add(uint32(kernel.RejectNoListener), uint8(255), []byte{})
	f.Add(uint32(kernel.RejectStale), uint8(0), []byte{1})
	f.Add(uint32(kernel.RejectByProgram), uint8(MaxRejectData), mtuRejection(512))
	f.Add(uint32(kernel.RejectInvalidMTU), uint8(0), []byte{})
	f.Fuzz(func(t *testing.T, reason uint32, length uint8, data []byte) {
		event := &abi.UCMEventResp{Status: reason}
		event.Conn().PrivateDataLen = length
		copy(event.Conn().PrivateData[:], data)
		for present := range uint32(16) { // of which a request has four bits
			if next := smallerMTU(event, present); next != 0 && (next >= present || next >= abi.MTU4096) {
				t.Errorf("after the MTU of code %d comes %d, so the attempts need not end", present, next)
			}
		}
		err := rejection(event, length%2 == 0)
		if strings.ContainsFunc(err.Error(), func(r rune) bool { return !strconv.IsPrint(r) }) {
			t.Errorf("%q does not print", err)
		}
		if errors.Is(err, uverbs.ErrRejected) != (reason == kernel.RejectByProgram) {
			t.Errorf("reason %d gives %v", reason, err)
		}
	})
}

// Released programs speak these bytes: they must never change.
func TestGoldenMTURejection(t *testing.T) {
	for text, want := range map[string]uint32{
		"pvrb: use MTU 256": abi.MTU256, "pvrb: use MTU 512": abi.MTU512, "pvrb: use MTU 1024": abi.MTU1024, "pvrb: use MTU 2048": abi.MTU2048,
		"pvrb: use MTU 4096": 0, "pvrb: use MTU 1500": 0, "pvrb: use MTU 256 please": 0, "": 0,
	} {
		event := &abi.UCMEventResp{Status: kernel.RejectByProgram}
		event.Conn().PrivateDataLen = MaxRejectData
		copy(event.Conn().PrivateData[:], text)
		if got := smallerMTU(event, abi.MTU4096); got != want || want != 0 && string(mtuRejection(mtuBytes(want))) != text {
			t.Errorf("%q is read as code %d, want %d, which is written as %q", text, got, want, mtuRejection(mtuBytes(want)))
		}
	}
	if got := smallerMTU(&abi.UCMEventResp{Status: kernel.RejectInvalidMTU}, abi.MTU2048); got != abi.MTU1024 {
		t.Errorf("the specification's reason leads from 2048 bytes to code %d", got)
	}
}
