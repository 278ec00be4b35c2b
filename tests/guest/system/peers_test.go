//go:build kernel

package system

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/tests/internal/verbspeer"
)

// endDevices returns the guest's first and last device, which may be the same.
func endDevices(t *testing.T) (first, last string) {
	devices := strings.Split(os.Getenv("PUREVERBS_TEST_DEVICES"), ",")
	if devices[0] == "" {
		t.Fatal("PUREVERBS_TEST_DEVICES is not set: run this test through tests/guest")
	}
	return devices[0], devices[len(devices)-1]
}

// connectedPeers also returns the words that address b's buffer.
func connectedPeers(t *testing.T, options string) (a, b *verbspeer.Peer, remote string) {
	first, last := endDevices(t)
	a, b = verbspeer.Start(t), verbspeer.Start(t)
	const opened = `ok (qpn=.* mtu=\d+) (addr=\d+ rkey=\d+) size=65536 inline=\d+`
	open := "open size=65536 " + options + " device="
	endA, endB := a.Ask(open+first, opened), b.Ask(open+last, opened)
	a.Ask("connect "+endB[0], "ok")
	b.Ask("connect "+endA[0], "ok")
	return a, b, endB[1]
}

// The C peer vouches for the library, so it is first checked against itself.
func TestVerbsPeerAgainstItself(t *testing.T) {
	a, b, remote := connectedPeers(t, "")

	a.Ask("fill offset=0 length=20000 seed=1", "ok")
	b.Ask("recv id=1 sge=100:7,1000:30000", "ok")
	a.Ask("post op=send-imm id=2 imm=0x01020304 sge=0:5000,5000:15000", "ok")
	a.Ask("wait", `ok id=2 status=0 op=send length=\d+`)
	b.Ask("wait", "ok id=1 status=0 op=recv length=20000 imm=16909060")
	b.Ask("verify offset=100 length=7 seed=1", "ok")
	b.Ask("verify offset=1000 length=19993 seed=1 from=7", "ok")
	b.Ask("verify offset=1000 length=19994 seed=1 from=7", `error the byte at 20993 is 0, not \d+`)

	b.Ask("recv id=3", "ok")
	b.Ask("recv id=4", "ok")
	a.Ask("post op=send signaled=0", "ok")
	a.Ask("post op=write-imm id=5 imm=7 inline=1 sge=0:3,3:61 "+remote, "ok")
	a.Ask("wait", `ok id=5 status=0 op=write length=\d+`)
	b.Ask("wait", "ok id=3 status=0 op=recv length=0")
	b.Ask("wait", "ok id=4 status=0 op=recv-write-imm length=64 imm=7")
	b.Ask("verify offset=0 length=64 seed=1", "ok")

	a.Ask("fill offset=0 length=9000 seed=2", "ok")
	a.Ask("post op=write signaled=0 sge=0:9000 "+remote, "ok")
	a.Ask("post op=read id=6 fence=1 sge=30000:9000 "+remote, "ok")
	a.Ask("wait", "ok id=6 status=0 op=read length=9000")
	a.Ask("verify offset=30000 length=9000 seed=2", "ok")

	b.Ask("store offset=0 value=40", "ok")
	a.Ask("post op=fetch-add add=2 sge=0:8 "+remote, "ok")
	a.Ask("wait", "ok id=0 status=0 op=fetch-add length=8")
	a.Ask("post op=compare-swap compare=42 swap=99 sge=8:8 "+remote, "ok")
	a.Ask("wait", "ok id=0 status=0 op=compare-swap length=8")
	a.Ask("load offset=0", "ok value=40")
	a.Ask("load offset=8", "ok value=42")
	b.Ask("load offset=0", "ok value=99")

	a.Ask("wait timeout-ms=0", "error no completion in 0 ms")
	a.Ask("post op=send inlined=1", "error inlined= does not belong here")
	a.Ask("load offset=65529", "error 8 bytes at 65529 do not fit .*")
	a.Ask("post op=write id=7 sge=0:8 addr=8 rkey=1", "ok")
	a.Ask("wait", "ok id=7 status=10") // remote access error
}

func TestEveryGIDReachesTheOtherDevice(t *testing.T) {
	for index := range 3 { // on rxe: link-local, IPv4, global IPv6
		a, b, remote := connectedPeers(t, fmt.Sprint("gid-index=", index))
		a.Ask("store offset=0 value=5", "ok")
		a.Ask("post op=write sge=0:8 "+remote, "ok")
		a.Ask("wait", `ok id=0 status=0 .*`)
		b.Ask("load offset=0", "ok value=5")
	}
}
