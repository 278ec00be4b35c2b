package uverbs

import (
	"cmp"
	"errors"
	"net/netip"
	"time"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/internal/routing"
)

// ReceiveAttr holds the settings with which a queue pair enters [StateReadyToReceive]. RC uses them all. UC ignores
// MaxReads and RNRDelay, and a DCI also ignores Remote. UD and SRD use only Path.PKey.
type ReceiveAttr struct {
	_ struct{}

	// Remote is the endpoint of the peer's queue pair.
	Remote Endpoint
	// Path says how the packets to the peer are marked.
	Path Path
	// Source, if it has an address, replaces the local address that the queue pair would choose or has chosen.
	Source GID
	// MTU is the largest payload of a packet: 256, 512, 1024, 2048 or 4096 bytes. Both sides must use the same MTU.
	// By default it is the smaller of the two endpoints' MTUs.
	MTU int
	// MaxReads is how many of the peer's reads and atomics are served at once. By default it is the number that
	// QP.Endpoint offers: 16, or the device's limit if that is lower.
	MaxReads int
	// RNRDelay is how long the peer waits before it repeats a send that found no receive posted here (RNR: receiver
	// not ready). It is rounded up to a step between 10 µs and 655 ms, and is 640 µs by default.
	RNRDelay time.Duration
}

// SendAttr holds the settings with which a queue pair enters [StateReadyToSend]. UC and UD use only PSN, and SRD
// uses only PSN and RNRRetries.
type SendAttr struct {
	_ struct{}

	// PSN is the first packet sequence number. By default it is the one in this queue pair's Endpoint.
	PSN *uint32
	// AckTimeout is how long the device waits for the acknowledgement of a packet. It is rounded up to 4.096 µs
	// times a power of two. The default is 2.1 s, or 268 ms on Soft-RoCE. With a negative value the device waits
	// for ever.
	AckTimeout time.Duration
	// Retries is how many times a packet is sent again after AckTimeout; 7 by default. Soft-RoCE takes 7 to mean
	// for ever, so there the default is 6.
	Retries Retries
	// RNRRetries is how many times a send is repeated if the peer has no receive posted; RetryForever by default.
	RNRRetries Retries
	// MaxReads is how many of this side's reads and atomics can be in flight at once. By default it is the MaxReads
	// of the peer's Endpoint, or 1 if that is 0.
	MaxReads int
}

// ConnectConfig holds the settings of a connection. The zero value works. [ReceiveAttr] and [SendAttr] give the
// range and the default of each field.
type ConnectConfig struct {
	_ struct{}

	Path       Path          // how packets are marked
	MTU        int           // the largest payload of a packet, in bytes
	RNRDelay   time.Duration // how long the peer waits when it finds no receive posted here
	AckTimeout time.Duration // how long this side waits for an acknowledgement
	Retries    Retries       // how many times it sends a packet again after AckTimeout
	RNRRetries Retries       // how many times it repeats a send that finds no receive at the peer
	// MaxReads is how many of this side's reads and atomics can be in flight at once. If it is above the number
	// that QP.Endpoint offers, this side also serves that many of the peer's. So give both sides the same value.
	MaxReads int
}

// Check returns an error for a setting that no queue pair would take. [QP.Connect] makes the same checks; call
// Check to find a mistake before a peer is involved.
func (c ConnectConfig) Check() error {
	var mtuErr, readsErr error
	if c.MTU != 0 {
		_, mtuErr = mtuCode(c.MTU)
	}
	if c.MaxReads < 0 {
		readsErr = fault.Invalid("MaxReads is %d, but must not be negative", c.MaxReads)
	}
	_, timeoutErr := timeoutCode(cmp.Or(c.AckTimeout, -1))
	_, retriesErr := c.Retries.code("Retries", 0)
	_, rnrErr := c.RNRRetries.code("RNRRetries", 0)
	return errors.Join(mtuErr, readsErr, timeoutErr, setRNRDelay(&modification{}, c.RNRDelay), retriesErr, rnrErr, c.Path.check(false))
}

const defaultMaxReads = 16

// Endpoint returns what the peer needs to connect to this queue pair, or to address requests to it.
func (q *QP) Endpoint() Endpoint {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.settled = q.source.Addr.IsValid()
	endpoint := Endpoint{GID: q.source.Addr, LID: q.port.LID, QPN: q.number, PSN: q.psn, QKey: q.init.QKey, MTU: q.mtu}
	if q.has(abi.QPAttrMaxDestRdAtomic) {
		endpoint.MaxReads = min(defaultMaxReads, q.node.device.attr.MaxReadsServed)
	}
	return endpoint
}

// Connect takes an RC or UC queue pair from [StateInit] or [StateReset] to [StateReadyToSend], with remote as its
// peer. remote may be the queue pair's own Endpoint.
//
// Connect sends nothing to the peer. The peer must connect too, before the retries of this side's first request run
// out. On RoCE, Connect waits up to a second while the kernel finds the peer's link-layer address.
func (q *QP) Connect(remote Endpoint, config ConnectConfig) error {
	return q.transition("connect", func() error {
		if q.service.Addressed {
			return fault.Invalid("a %v queue pair has no connection; call Activate", q.config.Transport)
		}
		served := min(max(config.MaxReads, defaultMaxReads), q.node.device.attr.MaxReadsServed)
		return q.bringUp(ReceiveAttr{Remote: remote, Path: config.Path, MTU: config.MTU, RNRDelay: config.RNRDelay, MaxReads: served}, config.sendAttr())
	})
}

// Activate takes a UD, SRD or DCI queue pair from [StateInit] or [StateReset] to [StateReadyToSend]. These
// transports have no connection, so each request names its destination.
func (q *QP) Activate() error { return q.ActivateWith(ConnectConfig{}) }

// ActivateWith is like [QP.Activate], but takes settings. UD uses only Path.PKey, and SRD also RNRRetries.
//
// A DCI uses every setting but RNRDelay. It has up to 16 reads in flight by default, and must have the same MTU as
// its targets. Its Path selects the partition, and on some adapters the priority. The rest of the path comes from
// the address handle of each request.
func (q *QP) ActivateWith(config ConnectConfig) error {
	return q.transition("activate", func() error {
		switch {
		case q.service.Target:
			return errFixedTarget
		case !q.service.Addressed:
			return fault.Invalid("an %v queue pair needs a peer; call Connect", q.config.Transport)
		}
		if err := config.Check(); err != nil {
			return err
		}
		return q.bringUp(ReceiveAttr{Path: config.Path, MTU: config.MTU}, config.sendAttr())
	})
}

func (c *ConnectConfig) sendAttr() SendAttr {
	return SendAttr{AckTimeout: c.AckTimeout, Retries: c.Retries, RNRRetries: c.RNRRetries, MaxReads: c.MaxReads}
}

func (q *QP) bringUp(receive ReceiveAttr, send SendAttr) error {
	if err := needState(q.state, "to connect it anew, call Reset first", StateInit, StateReset); err != nil {
		return err
	}
	// Checked first, so that a bad setting does not leave the queue pair half way.
	m, err := q.sendModification(send, receive.Remote.MaxReads)
	if err != nil {
		return err
	}
	return q.climb(receive, m)
}

// climb goes through the states from StateInit or StateReset to StateReadyToSend.
func (q *QP) climb(receive ReceiveAttr, send modification) error {
	if q.state == StateReset {
		if err := q.toInit(q.init); err != nil {
			return err
		}
	}
	if err := q.toReadyToReceive(receive); err != nil {
		return err
	}
	return q.toReadyToSend(send)
}

// ReadyToReceive moves a queue pair from [StateInit] to [StateReadyToReceive]. It is the first half of
// [QP.Connect], for handshakes that need the two halves apart.
func (q *QP) ReadyToReceive(attr ReceiveAttr) error {
	return q.transition("make ready to receive", func() error {
		if err := needState(q.state, "call Reset and Init first", StateInit); err != nil {
			return err
		}
		return q.toReadyToReceive(attr)
	})
}

func (q *QP) toReadyToReceive(attr ReceiveAttr) error {
	q.receiveAttr = attr
	if !q.has(abi.QPAttrAV) {
		if err := q.enterPartition(attr.Path.PKey); err != nil {
			return err
		}
		return q.moveTo(StateReadyToReceive, modification{})
	}
	if q.service.Addressed {
		attr.Remote = Endpoint{}
	}
	d, remote := q.node.device, attr.Remote
	if err := remote.check(); err != nil {
		return err
	}
	if remote.QPN == 0 && !q.service.Addressed {
		return fault.Invalid("the remote endpoint has no QPN; pass the peer's QP.Endpoint")
	}
	const attrs = abi.QPAttrAV | abi.QPAttrPathMTU | abi.QPAttrDestQPN | abi.QPAttrRQPSN | abi.QPAttrMaxDestRdAtomic
	m := modification{AttrMask: q.service.Attrs & attrs, DestQPNum: remote.QPN, RQPSN: remote.PSN}
	if q.has(abi.QPAttrMinRNRTimer) {
		reads, err := withinLimit("MaxReads", attr.MaxReads, defaultMaxReads, d.attr.MaxReadsServed)
		if err := errors.Join(err, setRNRDelay(&m, attr.RNRDelay)); err != nil {
			return err
		}
		m.MaxDestRdAtomic = uint8(reads)
	}
	route, err := q.routeTo(attr)
	if err != nil {
		return err
	}
	most := d.sourceMTU(q.port, route.source)
	if m.PathMTU, err = mtuCode(cmp.Or(attr.MTU, min(most, cmp.Or(remote.MTU, most)))); err != nil {
		return err
	}
	if attr.MTU > most && most < q.port.MTU {
		return fault.Invalid("MTU is %d, but the interface of %s takes packets of %d bytes; lower it, or raise the interface's", attr.MTU, d.describeGIDs(route.source), most)
	}
	if err := q.enterPartition(attr.Path.PKey); err != nil {
		return err
	}
	m.Dest = route.qpDest()
	q.mayHoldShared.Store(q.config.SRQ != nil && d.caps.HoldsSharedReceives)
	if err := q.moveTo(StateReadyToReceive, m); err != nil {
		q.mayHoldShared.Store(false)
		return d.explainRoute(err, route)
	}
	q.source, q.mtu, q.settled, q.peerReads = route.source, most, true, remote.MaxReads
	if q.service.Addressed {
		q.mtu = mtuBytes(m.PathMTU) // there is no later chance to agree on a smaller one
	} else {
		q.connection.Store(&connection{route, remote.QPN})
	}
	return nil
}

// routeTo returns the route to the peer. A queue pair without a connection needs only the route's local end, so its
// route leads back to its own port.
func (q *QP) routeTo(attr ReceiveAttr) (route, error) {
	d, want := q.node.device, q.config.Source
	if q.settled || q.service.Addressed && q.source.Addr.IsValid() {
		want.Addr, want.Type = q.source.Addr, q.source.Type
		if routing.NeedsZone(want.Addr) { // a VLAN shares it with the interface beneath
			want.Ifindex = q.source.Ifindex
		}
	}
	if attr.Source.Addr.IsValid() {
		want = attr.Source
	}
	if q.service.Addressed {
		source, err := d.chooseSource(q.port, want, netip.Addr{})
		if err != nil {
			return route{}, err
		}
		want, attr.Remote = source, Endpoint{GID: source.Addr, LID: q.port.LID}
	}
	return d.newRoute(q.port, want, attr.Remote, attr.Path)
}

// ReadyToSend moves a queue pair from [StateReadyToReceive] to [StateReadyToSend]. It is the second half of
// [QP.Connect].
func (q *QP) ReadyToSend(attr SendAttr) error {
	return q.transition("make ready to send", func() error {
		if err := needState(q.state, "call ReadyToReceive first", StateReadyToReceive); err != nil {
			return err
		}
		m, err := q.sendModification(attr, q.peerReads)
		if err != nil {
			return err
		}
		return q.toReadyToSend(m)
	})
}

func (q *QP) sendModification(attr SendAttr, peerReads int) (modification, error) {
	m := modification{AttrMask: abi.QPAttrSQPSN, SQPSN: q.psn}
	if attr.PSN != nil {
		m.SQPSN = *attr.PSN
		if m.SQPSN > max24Bits {
			return m, fault.Exceeded("PSN", m.SQPSN, max24Bits, "PSN %#x has more than 24 bits", m.SQPSN)
		}
	}
	if !q.service.Reliable {
		return m, nil
	}
	m.AttrMask |= q.service.Attrs & (abi.QPAttrTimeout | abi.QPAttrRetryCnt | abi.QPAttrRNRRetry | abi.QPAttrMaxQPRdAtomic)
	if !q.has(abi.QPAttrRNRRetry) && cmp.Or(attr.RNRRetries, RetryForever) != RetryForever {
		return m, fault.Unsupported("the device always waits for ever for a receiver; leave RNRRetries out")
	}
	if !q.has(abi.QPAttrMaxQPRdAtomic) {
		attr.MaxReads = 0
	}
	if q.service.Addressed {
		peerReads = defaultMaxReads
	}
	reads, readsErr := withinLimit("MaxReads", attr.MaxReads, max(peerReads, 1), q.node.device.attr.MaxReadsIssued)
	defaultTimeout, defaultRetries := q.node.device.defaultTimers()
	timeout, timeoutErr := timeoutCode(cmp.Or(attr.AckTimeout, defaultTimeout))
	retries, retriesErr := attr.Retries.code("Retries", defaultRetries)
	rnrRetries, rnrErr := attr.RNRRetries.code("RNRRetries", RetryForever)
	m.MaxRdAtomic, m.Timeout, m.RetryCnt, m.RNRRetry = uint8(reads), timeout, retries, rnrRetries
	return m, errors.Join(readsErr, timeoutErr, retriesErr, rnrErr)
}

// defaultTimers returns the default AckTimeout and Retries. Unless the provider has its own, they add up to 17 s,
// the most that the kernel's connection manager gives RoCE. A connection then outlasts a reroute or a storm of
// pause frames.
func (d *Device) defaultTimers() (time.Duration, Retries) {
	return cmp.Or(d.caps.AckTimeout, timeoutDuration(19)), Retries(cmp.Or(d.caps.Retries, 7))
}

func (q *QP) toReadyToSend(m modification) error {
	q.send.lock.Lock()
	rules := q.queue.Sends().SendRules
	rules.MaxMessage = q.maxMessage()
	q.queue.Sends().SetRules(rules)
	q.send.lock.Unlock()
	if err := q.moveTo(StateReadyToSend, m); err != nil {
		return err
	}
	q.psn, q.sendAttrs = m.SQPSN, m
	return nil
}

// maxMessage returns the most bytes that one request may move. For more, hardware
// fails the queue pair, and rxe drops a datagram and reports success.
func (q *QP) maxMessage() uint32 {
	if q.service.Addressed && !q.service.Reliable {
		return uint32(q.mtu)
	}
	return min(cmp.Or(q.node.device.caps.MaxMessage, q.port.MaxMessage, provider.MaxMessage), provider.MaxMessage)
}
