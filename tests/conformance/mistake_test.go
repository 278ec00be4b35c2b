package conformance

import (
	"net/netip"
	"slices"
	"testing"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/bridge"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

func TestEncodedTimersAreRefused(t *testing.T) {
	e := newEnd(t, testbed.One(t), uverbs.QPConfig{})
	expect.Error(t, e.qp.Connect(e.qp.Endpoint(), uverbs.ConnectConfig{AckTimeout: 14}), uverbs.ErrInvalid, "AckTimeout is 14ns", "duration")
	expect.Error(t, e.qp.Connect(e.qp.Endpoint(), uverbs.ConnectConfig{RNRDelay: 12}), uverbs.ErrInvalid, "RNRDelay is 12ns", "duration")
	exchange(e.loopback(), e, 8)
}

func TestNoPartOfASourceIsIgnored(t *testing.T) {
	e := newEnd(t, testbed.One(t), uverbs.QPConfig{})
	used := must(e.qp.Query())(t).Source
	otherType := uverbs.GIDInfiniBand
	if used.Type == otherType {
		otherType = uverbs.GIDRoCEv2
	}
	for phrase, source := range map[string]uverbs.GID{
		"Device.GIDs":      {Index: 1},
		"nonesuch0":        {Netdev: "nonesuch0"},
		otherType.String(): {Type: otherType},
	} {
		expect.Error(t, failure(e.pd.NewQP(uverbs.QPConfig{SendCQ: e.cq, Source: source})), uverbs.ErrInvalid, phrase)
		expect.Error(t, failure(e.pd.NewAH(e.qp.Endpoint(), uverbs.AHConfig{Source: source})), uverbs.ErrInvalid, phrase)
	}
	named := e.sibling(uverbs.QPConfig{Source: uverbs.GID{Netdev: used.Netdev}})
	equal(t, "the source on the named interface", named.qp.Endpoint().GID, used.Addr)
}

func TestConnectServesAsManyReadsAsItIssues(t *testing.T) {
	a, b := newEnds(t, uverbs.QPConfig{})
	limits := must(a.Device.Attr())(t)
	reads := min(limits.MaxReadsIssued, limits.MaxReadsServed)
	connect(a, b, uverbs.ConnectConfig{MaxReads: reads})
	equal(t, "the reads that one side issues", must(a.qp.Query())(t).MaxReadsIssued, reads)
	equal(t, "the reads that the other serves", must(b.qp.Query())(t).MaxReadsServed, reads)

	reconnect(a, b, uverbs.ConnectConfig{MaxReads: 1})
	equal(t, "the reads served by a side that issues few", must(b.qp.Query())(t).MaxReadsServed, b.qp.Endpoint().MaxReads)
}

func TestUpdatedDenialOutlastsAReset(t *testing.T) {
	a, b := connected(t, uverbs.QPConfig{})
	expect.OK(t, b.qp.Update(uverbs.UpdateAttr{Deny: new(uverbs.RemoteWrite)}))
	reconnect(a, b, uverbs.ConnectConfig{})
	_ = a.fail(a.writeTo(b), work.StatusRemoteInvalid, work.StatusRemoteAccess)
}

func TestTooManyHandlesAreNamedInProcess(t *testing.T) {
	if testbed.Real() {
		t.Skip("needs no kernel, and is slow in a guest")
	}
	e := newEnd(t, testbed.One(t), uverbs.QPConfig{})
	newAH := func() (*uverbs.AH, error) { return e.pd.NewAH(e.qp.Endpoint(), uverbs.AHConfig{}) }
	first := must(newAH())(t)
	for range must(e.Device.Attr())(t).MaxAHs - 1 {
		must(newAH())(t)
	}
	expect.Error(t, failure(newAH()), uverbs.ErrInvalid, "MaxAHs", "32767", "close some")
	expect.OK(t, first.Close())
	must(newAH())(t)
}

// editedGIDs is a machine whose GID table a test rewrites.
type editedGIDs struct {
	kernel.System
	edit func([]abi.GIDEntry) []abi.GIDEntry
}

func withGIDs(t *testing.T, edit func([]abi.GIDEntry) []abi.GIDEntry) *end {
	node := testbed.InProcess(t, 1)[0]
	return newEnd(t, node.Through(t, editedGIDs{kernel.WithoutIoctl(node.System), edit}), uverbs.QPConfig{})
}

func (s editedGIDs) GIDs(dev kernel.Device, port int) ([]abi.GIDEntry, error) {
	entries, err := s.System.GIDs(dev, port)
	return s.edit(slices.Clone(entries)), err
}

func TestGIDIndexIsNeverTruncatedInProcess(t *testing.T) {
	e := withGIDs(t, func(entries []abi.GIDEntry) []abi.GIDEntry {
		for i := range entries {
			entries[i].GIDIndex += 256
		}
		return entries
	})
	expect.Error(t, e.qp.Connect(e.qp.Endpoint(), uverbs.ConnectConfig{}), uverbs.ErrUnsupported, "index 257", "255")
}

func TestResetChoosesItsSourceAnewInProcess(t *testing.T) {
	var gone netip.Addr
	e := withGIDs(t, func(entries []abi.GIDEntry) []abi.GIDEntry {
		return slices.DeleteFunc(entries, func(entry abi.GIDEntry) bool { return netip.AddrFrom16(entry.GID).Unmap() == gone })
	})
	gone = e.loopback().qp.Endpoint().GID
	expect.OK(t, e.qp.Reset())
	exchange(e.loopback(), e, 8)
}

// container is a machine as a network namespace sees it whose one interface has
// the number of the device's interface outside, but another address.
type container struct{ kernel.System }

func (c container) Devices() ([]kernel.Device, error) {
	devices, err := c.System.Devices()
	for i := range devices {
		devices[i].Ports = []kernel.Port{{Number: 1, Active: true}}
	}
	return devices, err
}

func (c container) Route(netip.Addr, int) (kernel.Route, error) {
	devices, err := c.System.Devices()
	if err != nil {
		return kernel.Route{}, err
	}
	return kernel.Route{Source: netip.MustParseAddr("172.17.0.2"), Ifindex: devices[0].Ports[0].Ifindex}, nil
}

func (c container) Addresses() ([]kernel.IPAddress, error) {
	route, err := c.Route(netip.Addr{}, 0)
	return []kernel.IPAddress{{Prefix: netip.PrefixFrom(route.Source, 16), Ifindex: route.Ifindex}}, err
}

func TestInterfaceNumberOfAnotherNamespaceMeansNothingInProcess(t *testing.T) {
	node := testbed.InProcess(t, 1)[0]
	for _, gid := range must(node.Device.GIDs(0))(t) {
		equal(t, "the interface of a GID on the host", gid.Netdev, "eth0")
	}
	for _, gid := range must(node.Through(t, container{node.System}).Device.GIDs(0))(t) {
		equal(t, "the interface of a GID in a container", gid.Netdev, "")
	}
	device, err := bridge.Get[uverbs.Device, uverbs.PD, uverbs.CQ, uverbs.QP]().OpenFor(container{node.System}, netip.MustParseAddr("172.17.0.3"))
	if err == nil {
		defer device.Close()
	}
	expect.Error(t, err, uverbs.ErrNoDevice, "which has none")
}
