package perftest

import (
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/rendezvous"
	"github.com/pureverbs/pureverbs/internal/routing"
	"github.com/pureverbs/pureverbs/uverbs"
)

// maxMemory bounds the buffers of all queue pairs together.
const maxMemory = min(16<<30, math.MaxInt)

// A Host is a test that has been checked against a device, and can be run with a peer.
type Host struct {
	device   *uverbs.Device
	port     uverbs.PortAttr
	attr     uverbs.DeviceAttr
	wanted   uverbs.GID // as far as -x or -d selects one
	sendsGID bool
	// partition is that of --pkey_index, or nil for the library's default.
	partition    *uverbs.InitAttr
	partitionKey uint16 // or 0 for the default
	options      Options
	// sizeGiven says that the size is the user's, and so must not be cut to fit the transport.
	sizeGiven bool
}

// Prepare fills in the defaults of options, and refuses what the device cannot do.
func Prepare(device *uverbs.Device, options Options) (*Host, error) {
	err := options.Check()
	if err != nil {
		return nil, err
	}
	h := &Host{device: device, options: options.withDefaults(), sizeGiven: options.Size != 0 && !options.AllSizes}
	if h.attr, err = device.Attr(); err != nil {
		return nil, err
	}
	selection := rendezvous.Selection{Name: options.Device, Port: options.Port, GIDIndex: options.GIDIndex, GIDFlag: "-x"}
	h.port, h.wanted, err = selection.Resolve(device)
	if err != nil {
		return nil, err
	}
	h.sendsGID = selection.SendsGID(h.port)
	if err := h.checkConnection(); err != nil {
		return nil, err
	}
	return h, cmp.Or(h.choosePartition(), h.fitUnordered(), h.fitDevice())
}

func (h *Host) choosePartition() error {
	index := h.options.PKeyIndex
	if index == Auto {
		return nil
	}
	keys, err := h.device.PKeys(h.port.Number)
	if err != nil {
		return err
	}
	if index >= len(keys) || keys[index]&^routing.FullMember == 0 {
		return fmt.Errorf("--pkey_index %d: port %d of %s has no such partition; `pureverbs devices -v` lists those that it has", index, h.port.Number, h.device.Name())
	}
	h.partition, h.partitionKey = &uverbs.InitAttr{PKeyIndex: index}, keys[index]
	if index == 0 { // which would mean the default
		h.partition.PKey = keys[0]
	}
	return nil
}

func (h *Host) fitDevice() error {
	// A stock peer issues as many reads as we offer, even beyond its own device's limit.
	const safeReads = 16
	o, name := &h.options, h.device.Name()
	o.MTU = min(cmp.Or(o.MTU, h.port.MTU), h.port.MTU)
	if o.Inline == Auto {
		o.Inline = min(o.defaultInline(), h.attr.MaxInline)
	}
	o.Reads = min(cmp.Or(o.Reads, safeReads), h.attr.MaxReadsServed)
	if !o.Test.Verb.fetches() {
		o.Reads = 1
	}
	if err := h.fitDatagram(o); err != nil {
		return err
	}
	switch {
	case o.Inline > h.attr.MaxInline:
		return fmt.Errorf("-I %d: %s takes at most %d bytes inline", o.Inline, name, h.attr.MaxInline)
	case max(o.TxDepth, o.RxDepth) > h.attr.MaxDepth:
		return fmt.Errorf("the queues of %s hold at most %d requests; lower -t or -r", name, h.attr.MaxDepth)
	}
	return nil
}

// fitUnordered follows the rules of a device that completes requests in any order, and has limits for each operation.
func (h *Host) fitUnordered() error {
	if h.device.Features().Ordered {
		return nil
	}
	o := &h.options
	o.CQMod = 1 // a completion says nothing of other requests
	limits, err := h.requestLimits()
	switch {
	case err != nil:
		return err
	case o.Inline > limits.MaxInline:
		return fmt.Errorf("-I %d: a %s on %s takes at most %d bytes inline", o.Inline, o.Test.Verb, h.device.Name(), limits.MaxInline)
	case h.sizeGiven && o.Size > int(limits.MaxLen):
		return fmt.Errorf("-s %d: a %s on %s holds at most %d bytes", o.Size, o.Test.Verb, h.device.Name(), limits.MaxLen)
	}
	o.Size = min(o.Size, int(limits.MaxLen))
	return nil
}

// fitDatagram holds the size of a UD test to its MTU.
func (h *Host) fitDatagram(o *Options) error {
	if o.Transport == uverbs.UD && o.Size > o.MTU {
		if h.sizeGiven {
			return fmt.Errorf("-s %d: a datagram holds at most the MTU, %d bytes", o.Size, o.MTU)
		}
		o.Size = o.MTU
	}
	return nil
}

// chooseSource returns the GID to send from and its MTU. The route to peer, if the port has one, decides
// the interface. It does not decide the IP version: both ends must use the same, and stock perftest prefers IPv4.
func (h *Host) chooseSource(peer netip.Addr) (uverbs.GID, int, error) {
	routed, mtu, err := h.device.Source(h.port.Number, h.wanted, peer)
	if err != nil || !routed.Addr.Is6() || h.wanted.Addr.IsValid() {
		return routed, mtu, err
	}
	best, _, err := h.device.Source(h.port.Number, uverbs.GID{Ifindex: routed.Ifindex}, netip.Addr{})
	if err == nil && best.Addr.Is4() && !best.Addr.IsLinkLocalUnicast() {
		return best, mtu, nil
	}
	return routed, mtu, err
}

// depths returns those of each queue pair. A queue that this end does not use is as small as can be.
func (s *session) depths() (send, receive int) {
	send, receive = 1, 1
	if s.sends {
		send = s.TxDepth
	}
	if s.receives {
		receive = s.RxDepth
	}
	return send, receive
}

// completions returns how many completions can be waiting at once.
func (s *session) completions() int {
	send, receive := s.depths()
	return (send + receive) * s.QPs
}

func (s *session) access() uverbs.Access {
	access := uverbs.LocalWrite | map[Verb]uverbs.Access{Write: uverbs.RemoteWrite, Read: uverbs.RemoteRead, Atomic: uverbs.RemoteAtomic}[s.Test.Verb]
	if !s.Test.Latency {
		access |= uverbs.RelaxedOrdering
	}
	return access
}

func roundUp(n, step int) int { return (n + step - 1) / step * step }

// allocate makes the queue pairs. Each has a buffer that its own requests use, and
// one for the peer's, with room before it for the header of a datagram.
func (s *session) allocate() (err error) {
	if need := 2 * uint64(s.QPs) * (uint64(s.Size) + 2*uint64(s.cycle)); need > maxMemory {
		return fmt.Errorf("the buffers would take %d MiB, and the limit is %d; lower -s or -q", need>>20, maxMemory>>20)
	}
	if s.completions() > s.host.attr.MaxCQSize {
		return fmt.Errorf("the test needs room for %d completions, and %s has %d; lower -q, -t or -r", s.completions(), s.host.device.Name(), s.host.attr.MaxCQSize)
	}
	if s.cq, err = s.host.device.NewCQ(uverbs.CQConfig{Size: s.completions(), Spin: -1}); err != nil {
		return err
	}
	if s.pd, err = s.host.device.NewPD(); err != nil {
		return err
	}
	s.span = roundUp(max(s.Size, s.cycle), s.cacheLine)
	headroom := roundUp(s.connection().header, s.cacheLine)
	each := 2*s.span + headroom
	if s.memory, err = s.pd.Alloc(each*s.QPs, s.access()); err != nil {
		return err
	}
	if s.Test != (Test{Write, true}) { // which watches a byte that must start as 0
		_, _ = rand.NewChaCha8([32]byte{}).Read(s.memory.Bytes())
	}

	config := uverbs.QPConfig{
		Transport: s.Transport, SendCQ: s.cq, MaxSendSGE: 1, MaxRecvSGE: 1,
		MaxInline: cmp.Or(s.Inline, -1), Port: s.host.port.Number, Source: s.source,
	}
	config.SendDepth, config.RecvDepth = s.depths()
	region := s.memory.Remote()
	s.lanes = make([]lane, s.QPs)
	for i := range s.lanes {
		l := &s.lanes[i]
		if l.qp, err = s.pd.NewQP(config); err != nil {
			return err
		}
		if s.host.partition != nil {
			if err := l.qp.Init(*s.host.partition); err != nil {
				return err
			}
		}
		l.outbox, l.inbox = i*each, i*each+s.span+headroom
		end := l.qp.Endpoint()
		l.local = Address{LID: end.LID, Reads: uint16(s.Reads), QPN: end.QPN, PSN: end.PSN, RKey: region.Key, VAddr: region.Addr + uint64(l.inbox)}
		if s.host.sendsGID {
			l.local.GID = end.GID
		}
		l.receiver = l.qp
		if s.Transport == uverbs.DCI {
			if err := s.addTarget(l); err != nil {
				return err
			}
		}
	}
	return nil
}

// release closes what allocate made, or the part of it that exists.
func (s *session) release() (err error) {
	if s.pd != nil {
		err = s.pd.Close()
	}
	if s.cq != nil {
		err = cmp.Or(err, s.cq.Close())
	}
	return err
}

func (s *session) connect(l *lane) error {
	const rnrDelay = 640 * time.Microsecond
	if err := checkFamilies(l.local.GID, l.remote.GID); err != nil {
		return err
	}
	remote := uverbs.Endpoint{GID: l.remote.GID, LID: l.remote.LID, QPN: l.remote.QPN, PSN: l.remote.PSN}
	path := uverbs.Path{ServiceLevel: uint8(s.ServiceLevel), TrafficClass: uint8(s.TrafficClass), Global: remote.GID.IsValid()}
	if s.connection().addressed {
		route, err := s.pd.NewAH(remote, uverbs.AHConfig{Port: s.host.port.Number, Source: s.source, Path: path})
		if err != nil {
			return err
		}
		l.route = route
		if s.Transport != uverbs.DCI {
			return l.qp.Activate()
		}
	}

	receive, send := uverbs.ReceiveAttr{Remote: remote, Path: path, MTU: s.MTU}, uverbs.SendAttr{}
	if s.connection().reliable {
		receive.MaxReads, receive.RNRDelay = s.Reads, rnrDelay
		send.MaxReads = max(min(int(l.remote.Reads), s.Reads, s.host.attr.MaxReadsIssued), 1)
		send.Retries, send.RNRRetries, send.AckTimeout = uverbs.RetryForever, uverbs.RetryForever, -1
		if s.Timeout > 0 {
			send.AckTimeout = 4096 * time.Nanosecond << s.Timeout
		}
	}
	if err := l.qp.ReadyToReceive(receive); err != nil {
		return err
	}
	return l.qp.ReadyToSend(send)
}

func checkFamilies(local, remote netip.Addr) error {
	if local.Is4() != remote.Is4() {
		return fmt.Errorf("our GID %v and the peer's %v are of different IP versions; choose a matching one with -x", local, remote)
	}
	return nil
}
