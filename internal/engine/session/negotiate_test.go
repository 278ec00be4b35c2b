package session

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/pureverbs/pureverbs/internal/routing"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
)

const (
	mapped       = "\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\xff\xff"
	goldenNoPath = "\x09\x00\x00\x00\x02no"
	goldenReady  = "\x08\x00\x00\x00\x00"
	// goldenOffer has the class 104, and two IPv4 addresses of RoCE v2, each on a port of its own.
	goldenOffer = "\x05\x00\x00\x00\x2b" + "\x68\x00\x02" + "\x03\x00\x00" + mapped + "\x0a\x00\x00\x02\x00" + "\x03\x00\x01" + mapped + "\x0a\x00\x00\x02\x00"
)

func TestGoldenOfferOfInfiniBand(t *testing.T) {
	const golden = "\x00\x03\x01" + "\x01\x01\x02" + "\xfe\x80\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x05" + "\x02\x7f\xff\x80\x01"
	want := proposal{marks: uverbs.Path{ServiceLevel: 3}, adverts: []advert{
		{kind: uverbs.GIDInfiniBand, onStream: true, rail: 2, addr: netip.MustParseAddr("fe80::5"), keys: routing.Partitions{0x7fff, 0x8001}},
	}}
	wantBytes(t, want.bytes(), golden)
	got, err := parseProposal([]byte(golden + "more"))
	expect.OK(t, err)
	wantBytes(t, got.bytes(), golden)
}

// The peer fails the first pair, and proves the second.
func TestGoldenNegotiation(t *testing.T) {
	nodes := testbed.InProcess(t, 2)
	peer, err := Prepare(literal(nodes[1], ""))
	closeLater(t, peer, err)
	near, far := net.Pipe()
	defer far.Close()
	shaken := attempting(t, func(ctx context.Context) (*Conn, error) { return Handshake(ctx, near, greeter(nodes[0])) })
	swap := func(out string, size int) []byte {
		in := make([]byte, size)
		_, writeErr := io.WriteString(far, out)
		_, readErr := io.ReadFull(far, in)
		expect.OK(t, errors.Join(writeErr, readErr))
		return in
	}
	same := func(out, want string) { t.Helper(); wantBytes(t, swap(out, len(want)), want) }
	same(ownStreamHello, ownStreamHello)
	same(goldenOffer, "\x05\x00\x00\x00\x2b"+"\x00\x00\x02"+"\x03\x00\x00"+mapped+"\x0a\x00\x00\x01\x00"+
		"\x03\x00\x00"+"\xfe\x80\x00\x00\x00\x00\x00\x00\x02\x00\x00\xff\xfe\x00\x00\x01\x00")
	same(goldenGreeting, goldenGreeting)
	same("\x06\x00\x00\x00\x04"+"\x05\x00\x04\x00", "\x06\x00\x00\x00\x04"+"\x05\x05\x00\x00")

	const endpointHeader, endpointSize = "\x07\x00\x00\x00\x23", 35
	wantBytes(t, swap(goldenNoPath, len(endpointHeader)+endpointSize)[:len(endpointHeader)], endpointHeader)
	own, err := peer.Endpoint().MarshalBinary()
	expect.OK(t, err)
	var remote uverbs.Endpoint
	expect.OK(t, remote.UnmarshalBinary(swap(endpointHeader+string(own), len(endpointHeader)+endpointSize)[len(endpointHeader):]))
	expect.OK(t, peer.Connect(remote, uverbs.ConnectConfig{}))
	for _, frame := range []string{goldenReady, goldenProven, goldenAccept} {
		same(frame, frame)
	}
	c, err := shaken()
	wantVerdict(t, goldenAccept, c, err)
	if attr, err := c.QP().Query(); err != nil || attr.Path.TrafficClass != 104 {
		t.Errorf("the connection has the path %+v (%v)", attr.Path, err)
	}
}

func TestBothSidesTryTheSamePairs(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var sides [2]proposal
		for side := range sides {
			for i := range rapid.IntRange(1, 9).Draw(t, "ends") {
				sides[side].adverts = append(sides[side].adverts, advert{
					rail: rapid.Uint8Range(0, 3).Draw(t, "rail"), addr: netip.AddrFrom4([4]byte{10, byte(side), 0, byte(i)}),
					keys: rapid.SliceOfN(rapid.SampledFrom([]uint16{0x7fff, 0xffff, 1, 0x8001, 0x8002}), 0, 3).Draw(t, "keys"),
				})
			}
		}
		count := len(sides[0].adverts) * len(sides[1].adverts)
		rate := rapid.SliceOfN(rapid.ByteRange(0, byte(rateStream)), count, count)
		first, second := rate.Draw(t, "first"), rate.Draw(t, "second")
		ours, theirs := agreePairs(sides[0], sides[1], first, second), agreePairs(sides[1], sides[0], second, first)
		if !slices.EqualFunc(ours, theirs, func(a, b pair) bool {
			x, y := sides[0].adverts[a.own], sides[1].adverts[a.theirs]
			return a.own == b.theirs && a.theirs == b.own && a.rating > rateNever && a.partition(x, y) == b.partition(y, x)
		}) {
			t.Fatalf("one side tries %v, and the other %v", ours, theirs)
		}
		if len(ours) > maxAttempts || !slices.IsSortedFunc(ours, func(a, b pair) int { return int(b.rating) - int(a.rating) }) {
			t.Fatalf("they try %v", ours)
		}
	})
}

func FuzzNegotiation(f *testing.F) {
	f.Add([]byte(goldenOffer + goldenGreeting + "\x06\x00\x00\x00\x04\x05\x00\x04\x00" + goldenNoPath + "\x09\x00\x00\x00\x02\x1b\xff"))
	f.Add([]byte(goldenOffer + goldenGreeting + "\x06\x00\x00\x00\x01\x05"))
	f.Add([]byte(goldenOffer[:20]))
	f.Fuzz(func(t *testing.T, frames []byte) {
		inProcess(t, func(t *testing.T, a, _ *testbed.Node) {
			c, err := Handshake(t.Context(), script{part: bytes.NewReader(append([]byte(ownStreamHello), frames...))}, greeter(a))
			wantPrintable(t, err)
			if err == nil { // the stream has named this side's own queue pair as the peer
				closeLater(t, c, nil)
			}
		})
	})
}
