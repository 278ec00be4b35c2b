package conformance

import (
	"net"
	"net/netip"
	"slices"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

var datagrams = uverbs.QPConfig{Transport: uverbs.UD}

func (e *end) destOf(peer uverbs.Endpoint, config uverbs.AHConfig) work.Dest {
	e.t.Helper()
	return must(e.pd.NewAH(peer, config))(e.t).Dest(peer.QPN, peer.QKey)
}

// receiveDatagram waits for the receive with ID 0, at the start of e's buffer.
func (e *end) receiveDatagram() uverbs.Datagram {
	e.t.Helper()
	c := e.expect(0, work.OpRecv)
	return must(uverbs.ParseDatagram(&c, e.buf))(e.t)
}

// sourceOf returns the node's best GID that matches, which in process and in a guest must exist.
func sourceOf(t *testing.T, node *testbed.Node, matches func(netip.Addr) bool) uverbs.GID {
	t.Helper()
	if !isEthernet(t, node) {
		t.Skip("only RoCE has IP addresses as GIDs")
	}
	for _, gid := range slices.Backward(must(node.Device.GIDs(0))(t)) {
		if matches(gid.Addr) && gid.Type == uverbs.GIDRoCEv2 {
			return gid
		}
	}
	if testbed.Real() && !testbed.Guest() {
		t.Skipf("%s has no RoCE v2 address of this kind", node.Name)
	}
	t.Fatalf("%s lacks an address that it should have", node.Name)
	return uverbs.GID{}
}

// onEachIPVersion runs a test on two nodes, with the configs that make them use one version.
func onEachIPVersion(t *testing.T, config uverbs.QPConfig, test func(t *testing.T, a, b *end)) {
	for name, matches := range map[string]func(netip.Addr) bool{"IPv4": netip.Addr.Is4, "IPv6": netip.Addr.Is6, "link-local": netip.Addr.IsLinkLocalUnicast} {
		t.Run(name, func(t *testing.T) {
			var ends [2]*end
			for i, node := range testbed.Nodes(t, 2) {
				config.Source = sourceOf(t, node, matches)
				ends[i] = newEnd(t, node, config)
			}
			test(t, ends[0], ends[1])
		})
	}
}

func TestConnectOverEachIPVersion(t *testing.T) {
	onEachIPVersion(t, uverbs.QPConfig{}, func(t *testing.T, a, b *end) {
		connect(a, b, uverbs.ConnectConfig{})
		equal(t, "the source", must(a.qp.Query())(t).Source.Addr, a.qp.Config().Source.Addr)
		exchange(a, b, 5000)
		transfer(b, a, work.OpRead, 5000)
	})
}

func TestDatagramComesApartAndIsAnswered(t *testing.T) {
	onEachIPVersion(t, datagrams, func(t *testing.T, a, b *end) {
		here, there := a.qp.Endpoint(), b.qp.Endpoint()
		path := uverbs.Path{TrafficClass: 40, FlowLabel: 0x12345, HopLimit: 9}
		dest := a.destOf(there, uverbs.AHConfig{Source: a.qp.Config().Source, Path: path})
		// Each kind of dirt resembles a header.
		for _, dirt := range []byte{0x45, 0x60, 0xff} {
			copy(b.buf, slices.Repeat([]byte{dirt}, 200))
			b.postRecv(0, b.local(0, 200))
			a.postRecv(0, a.local(0, 200))
			a.do(work.Send{Inline: []byte("question"), Dest: dest})

			got := b.receiveDatagram()
			equal(t, "the payload", string(got.Payload), "question")
			equal(t, "the sender's GID", got.From.GID, here.GID)
			equal(t, "the sender's QPN", got.From.QPN, here.QPN)
			equal(t, "the receiver's GID", got.To, there.GID)
			equal(t, "the traffic class", got.Path.TrafficClass&^3, path.TrafficClass)
			// Linux's rxe sends the route's hop limit, and no flow label.
			honoured := !testbed.Real() || !isSoftware(a.Node)
			if honoured && here.GID.Is6() {
				equal(t, "the flow label", got.Path.FlowLabel, path.FlowLabel)
			}
			if got.Path.HopLimit == 0 || honoured && got.Path.HopLimit > path.HopLimit {
				t.Errorf("sent with a hop limit of %d, and arrived with %d", path.HopLimit, got.Path.HopLimit)
			}

			expect.OK(t, b.qp.Reply(got, work.Send{ID: 7, Inline: []byte("answer")}))
			b.expect(7, work.OpSend)
			equal(t, "the reply", string(a.receiveDatagram().Payload), "answer")
		}
	})
}

func TestDatagramIsAnsweredOnEveryLinkLayer(t *testing.T) {
	a, b := newEnds(t, datagrams)
	b.postRecv(0, b.local(0, 200))
	a.postRecv(0, a.local(0, 200))
	a.do(work.Send{Inline: []byte("question"), Dest: a.destOf(b.qp.Endpoint(), uverbs.AHConfig{})})
	got := b.receiveDatagram()
	equal(t, "the sender's QPN", got.From.QPN, a.qp.Number())
	expect.OK(t, b.qp.Reply(got, work.Send{Inline: []byte("answer")}))
	equal(t, "the reply", string(a.receiveDatagram().Payload), "answer")
}

func TestDatagramLimits(t *testing.T) {
	onEveryKernelInterface(t, func(t *testing.T, nodeA, nodeB *testbed.Node) {
		a, b := newEnd(t, nodeA, datagrams), newEnd(t, nodeB, datagrams)
		there := b.qp.Endpoint()
		handle := must(a.pd.NewAH(there, uverbs.AHConfig{}))(t)
		dest, mtu := handle.Dest(there.QPN, there.QKey), min(a.qp.Endpoint().MTU, there.MTU)
		for _, size := range []int{0, 1, 65, mtu} {
			exchange(a, b, size, dest)
		}
		expect.Error(t, failure(a.qp.PostSend(work.Send{Local: a.local(0, a.qp.Endpoint().MTU+1), Dest: dest})), uverbs.ErrInvalid, "MTU")
		expect.Error(t, failure(a.qp.PostSend(a.writeTo(b))), uverbs.ErrUnsupported, "transport")
		expect.Error(t, failure(b.qp.PostRecv(work.Recv{Local: b.local(0, 39)})), uverbs.ErrInvalid, "header of 40")

		// Only the datagram with the receiver's present Q_Key arrives.
		expect.OK(t, b.qp.Update(uverbs.UpdateAttr{QKey: 77}))
		b.postRecv(0, b.local(0, 100))
		a.do(work.Send{Op: work.OpSendImm, Imm: 1, Dest: dest})
		a.do(work.Send{Op: work.OpSendImm, Imm: 2, Dest: handle.Dest(there.QPN, 77)})
		equal(t, "the immediate", b.expect(0, work.OpRecv).Imm, 2)

		expect.OK(t, handle.Close())
		expect.Error(t, failure(a.qp.PostSend(work.Send{Dest: dest})), uverbs.ErrInvalid, "open AH")
	})
}

func TestMulticast(t *testing.T) {
	a, b := newEnds(t, datagrams)
	group := uverbs.Endpoint{GID: netip.MustParseAddr("239.77.0.1"), LID: 0xc001, QPN: uverbs.MulticastQPN, QKey: uverbs.DefaultQKey}
	if !b.Device.Features().Multicast {
		expect.Error(t, b.qp.Attach(group), uverbs.ErrUnsupported, "Features.Multicast")
		return
	}
	leaver := newEnd(t, b.Node, datagrams)
	expect.Error(t, b.qp.Attach(a.qp.Endpoint()), uverbs.ErrInvalid, "not a multicast address")
	expect.Error(t, b.qp.Detach(group), uverbs.ErrInvalid, "not attached")
	expect.OK(t, b.qp.Attach(group))
	expect.OK(t, leaver.qp.Attach(group))
	if testbed.Real() && !testbed.Guest() {
		return // sending would reach the user's network
	}
	if !isEthernet(t, b.Node) {
		return // the switches forward only to those who have joined at the subnet manager
	}
	if testbed.Guest() {
		// rxe gets its packets from the IP stack, which must be a member too.
		nic := must(net.InterfaceByName(b.Device.Info().Netdev))(t)
		defer must(net.ListenMulticastUDP("udp4", nic, &net.UDPAddr{IP: group.GID.AsSlice()}))(t).Close()
	}
	dest := a.destOf(group, uverbs.AHConfig{})
	send := func(text string, members ...*end) {
		b.postRecv(0, b.local(0, 100))
		leaver.postRecv(0, leaver.local(0, 100))
		a.do(work.Send{Inline: []byte(text), Dest: dest})
		for _, member := range members {
			got := member.receiveDatagram()
			equal(t, "the payload", string(got.Payload), text)
			equal(t, "the group", got.To, group.GID)
		}
	}
	send("to both", b, leaver)
	expect.OK(t, leaver.qp.Detach(group))
	send("to one", b)
	leaver.expectNothing()
}
