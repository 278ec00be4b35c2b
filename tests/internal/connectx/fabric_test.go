package connectx

import (
	"maps"
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pureverbs/pureverbs/tests/internal/connectx/control"
	"github.com/pureverbs/pureverbs/tests/internal/connectx/ifc"
)

// twoCards is bubble with a driver for each of two cards.
func twoCards(t *testing.T, subnet *Subnet, test func(x, y *driver)) {
	synctest.Test(t, func(t *testing.T) {
		f := newFabric(Options{Cards: 2, InfiniBand: subnet}, func(uint64, uint32) {})
		test(driveCard(t, f.cards[0], 1<<20), driveCard(t, f.cards[1], 1<<20))
	})
}

// An end is how one QP of a pair is connected.
type end struct {
	to      gid
	link    mac
	context ifc.Values
}

// toward returns the right way to a card, with changes.
func toward(v *driver, changes ifc.Values) end {
	e := end{v.gid(), v.mac(), ifc.Values{}}
	if v.dev.infiniBand() {
		e.to, e.context[ifc.QPCPrimaryAddressPathRLID] = v.dev.portGID(), uint64(v.dev.lid())
	}
	maps.Copy(e.context, changes)
	return e
}

func joinCards(x, y *driver, fromX, fromY end) (a, b *testQP) {
	a, b = x.newQP(serviceRC, x.newCQ(), nil), y.newQP(serviceRC, y.newCQ(), nil)
	a.connectTo(fromX.to, fromX.link, b.number, fromX.context)
	b.connectTo(fromY.to, fromY.link, a.number, fromY.context)
	return a, b
}

// delivers reports whether a write of a's lands at b. If not, it must have timed out.
func delivers(a, b *testQP) bool {
	a.Helper()
	to := b.alloc(8)
	a.post(opWrite, remoteSegment(to, b.key), inlineSegment("x"))
	wait(time.Millisecond)
	if b.at(to)[0] == 0 {
		a.cq.expect(cqeRequesterError, retryExceeded)
		return false
	}
	a.cq.expect(cqeRequester, success)
	return true
}

func onVLAN(id uint64) ifc.Values {
	return ifc.Values{ifc.RoCEAddrLayoutVLANValid: 1, ifc.RoCEAddrLayoutVLANID: id}
}

func TestEthernetRefusesAWrongPath(t *testing.T) {
	twoCards(t, nil, func(x, y *driver) {
		const otherAddress, version1, vlan7, empty = 1, 2, 3, 4
		for _, v := range []*driver{x, y} {
			other := v.gid()
			other[14] = 1
			v.setAddress(otherAddress, other, nil)
			v.setAddress(version1, v.gid(), ifc.Values{ifc.RoCEAddrLayoutRoCEVersion: 0})
			v.setAddress(vlan7, v.gid(), onVLAN(7))
		}
		from := func(index uint64) ifc.Values { return ifc.Values{ifc.QPCPrimaryAddressPathSrcAddrIndex: index} }
		for name, test := range map[string]struct {
			fromX, fromY end
			want         bool
		}{
			"right":                  {toward(y, nil), toward(x, nil), true},
			"both on a VLAN":         {toward(y, from(vlan7)), toward(x, from(vlan7)), true},
			"one on a VLAN":          {toward(y, from(vlan7)), toward(x, nil), false},
			"two versions":           {toward(y, from(version1)), toward(x, nil), false},
			"an unexpected source":   {toward(y, from(otherAddress)), toward(x, nil), false},
			"another source's peer":  {toward(y, nil), toward(x, from(otherAddress)), false},
			"an empty source":        {toward(y, from(empty)), toward(x, nil), false},
			"the wrong card":         {toward(x, nil), toward(x, nil), false},
			"the wrong MAC":          {end{y.gid(), x.mac(), nil}, toward(x, nil), false},
			"answers that go astray": {toward(y, nil), end{x.gid(), y.mac(), nil}, false},
		} {
			if got := delivers(joinCards(x, y, test.fromX, test.fromY)); got != test.want {
				t.Errorf("%s: delivered is %t", name, got)
			}
		}
	})
}

func TestKeyOfTheOtherCardFailsTheResponder(t *testing.T) {
	twoCards(t, nil, func(x, y *driver) {
		a, _ := joinCards(x, y, toward(y, nil), toward(x, nil))
		a.post(opWrite, remoteSegment(y.alloc(8), x.key), inlineSegment("x"))
		a.cq.expect(cqeRequesterError, remoteAccess)
		x.expectEvents()
		y.expectEvents(eventAccessError)
	})
}

func newDatagramQP(v *driver, s service) *testQP {
	q := v.newQP(s, v.newCQ(), nil)
	q.connect(0, nil)
	return q
}

func TestCompletionCarriesTheVLANTag(t *testing.T) {
	twoCards(t, nil, func(x, y *driver) {
		a, b := newDatagramQP(x, serviceUD), newDatagramQP(y, serviceUD)
		b.postReceive(y.alloc(64), 64)
		vector := vectorSegment(y.gid(), y.mac(), b.number)
		vector[vectorLevel-segmentSize] = 5 << 1
		x.setAddress(0, x.gid(), onVLAN(100))
		a.post(opSend, vector, inlineSegment("lost"))
		b.cq.expectNone()
		y.setAddress(0, y.gid(), onVLAN(100))
		a.post(opSend, vector, inlineSegment("seen"))
		if e := b.cq.expect(cqeSend, success); e[cqeHasTag] != 1 || be.Uint16(e[cqeTag:]) != 5<<13|100 {
			t.Errorf("completion %x lacks VLAN 100 with priority 5", e)
		}
	})
}

func TestPathsOutliveTheirQPs(t *testing.T) {
	twoCards(t, nil, func(x, y *driver) {
		y.setAddress(2, y.gid(), onVLAN(9))
		a, b := joinCards(x, y, toward(y, nil), toward(x, ifc.Values{
			ifc.QPCPrimaryAddressPathSrcAddrIndex: 2, ifc.QPCPrimaryAddressPathEthPrio: 3, ifc.QPCPrimaryAddressPathDSCP: 26,
			ifc.QPCPrimaryAddressPathTClass: 106, ifc.QPCPrimaryAddressPathAckTimeout: 14, ifc.QPCRetryCount: 6,
		}))
		want := control.Path{
			Card: 1, QPN: uint32(b.number), RemoteQPN: uint32(a.number), SourceIndex: 2, RoCEv2: true,
			Source: netip.MustParseAddr("10.0.0.2"), Destination: netip.MustParseAddr("10.0.0.1"), PKey: 0xffff,
			VLAN: 9, Priority: 3, TrafficClass: 106, DSCP: 26, MTU: 1024, AckTimeout: 67108864, RetryCount: 6,
		}
		if got := x.mustAsk(control.Request{Verb: control.VerbPath, QPN: want.QPN}).Paths; !slices.Equal(got, []control.Path{want}) {
			t.Errorf("path %+v, want %+v", got, want)
		}
		b.order(ifc.OpDestroyQP)
		take := func() []control.Path { return x.mustAsk(control.Request{Verb: control.VerbPaths}).Paths }
		if got := take(); len(got) != 2 || got[1] != want || len(take()) != 0 {
			t.Errorf("paths %+v, want two that end with %+v, once", got, want)
		}
	})
}

func TestUARLimit(t *testing.T) {
	bubble(t, Options{UARs: 2}, func(v *driver) {
		refused := func() bool { return status(v.command(ifc.OpAllocUAR, nil, nil)[0]) == statusOverLimit }
		second := v.must(ifc.OpAllocUAR, nil, nil)
		if !refused() || v.mustAsk(control.Request{Verb: control.VerbUARs}).Number != 2 {
			t.Error("the card gave out a third UAR")
		}
		v.must(ifc.OpDeallocUAR, ifc.Values{objectNumber: second}, nil)
		if refused() {
			t.Error("a freed UAR is not given out again")
		}
		if was := v.mustAsk(control.Request{Verb: control.VerbLimitUARs}).Number; was != 2 || refused() {
			t.Errorf("lifting the limit, which was %d, did not help", was)
		}
	})
}

func TestRegionsShowRelaxedOrdering(t *testing.T) {
	bubble(t, Options{}, func(v *driver) {
		var want []control.Region
		for _, relaxed := range []bool{false, true} {
			key := v.newKey(ifc.Values{
				ifc.MKCAccessMode10: modePages, ifc.MKCStartAddr: 64, ifc.MKCLen: 8, ifc.MKCRelaxedOrderingWrite: bit(relaxed),
			}, make([]byte, 16))
			want = append(want, control.Region{Key: key, Address: 64, Length: 8, RemoteWrite: true, RelaxedOrdering: relaxed})
		}
		v.newKey(ifc.Values{ifc.MKCAccessMode10: modePages, ifc.MKCFree: 1}, nil)
		if got := v.mustAsk(control.Request{Verb: control.VerbRegions}).Regions; !slices.Equal(got, want) {
			t.Errorf("regions %+v, want %+v", got, want)
		}
	})
}
