package uverbs

import (
	"container/list"
	"encoding/binary"
	"errors"
	"net/netip"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// DatagramHeaderSize is the 40 bytes at the start of each receive buffer of a UD queue pair, which are reserved for
// the network header. The payload follows them.
const DatagramHeaderSize = provider.DatagramHeader

// A Datagram is a message that a UD or SRD queue pair received.
type Datagram struct {
	_ struct{}

	// Payload is the message. It lies within the receive buffer.
	Payload []byte
	// From has the sender's GID, LID and QPN.
	From Endpoint
	// To is the address that the message was sent to, which may be a multicast group. Within an InfiniBand subnet,
	// a packet may carry neither this address nor the sender's GID.
	To netip.Addr
	// Path has the marks with which the packet arrived.
	Path Path

	gidType GIDType
}

// ParseDatagram splits a received datagram into its payload and its addresses. c is the completion of the receive,
// and buf is that receive's memory, from its start.
func ParseDatagram(c *work.Completion, buf []byte) (Datagram, error) {
	if err := c.Err(); err != nil {
		return Datagram{}, err
	}
	header, named := uint32(DatagramHeaderSize), c.SourceGID != [16]byte{}
	if c.Reliable {
		header = 0
	}
	if c.Op != work.OpRecv || c.SourceQPN == 0 && !named && !c.Reliable || c.Len < header {
		return Datagram{}, fault.Invalid("parse datagram: the completion is not that of a receive on a UD queue pair, or on an SRD one")
	}
	if uint64(len(buf)) < uint64(c.Len) {
		return Datagram{}, fault.Invalid("parse datagram: it has %d bytes with its header, and the buffer only %d; pass the whole receive buffer", c.Len, len(buf))
	}
	d := Datagram{Payload: buf[header:c.Len], From: Endpoint{QPN: c.SourceQPN, LID: c.SourceLID}, Path: Path{ServiceLevel: c.ServiceLevel}}
	if c.HasHeader {
		d.readHeader([DatagramHeaderSize]byte(buf))
	} else if named {
		d.From.GID = gidAddr(c.SourceGID)
	}
	return d, nil
}

const (
	ipv4HeaderSize  = 20
	ipv4HeaderStart = 0x45 // version 4, no options
	protocolUDP     = 17
)

// readHeader parses the 40 bytes ahead of a payload. They hold an IPv6 or InfiniBand header, or else an IPv4 header
// in their second half. Ahead of an IPv4 header, a device may leave whatever was in the buffer. So if the bytes
// could be either kind, the IPv4 protocol number and checksum decide.
func (d *Datagram) readHeader(header [DatagramHeaderSize]byte) {
	d.Path.Global = true
	ipv4 := header[DatagramHeaderSize-ipv4HeaderSize:]
	if ipv4[0] == ipv4HeaderStart && (header[0]>>4 != 6 || ipv4[9] == protocolUDP && checksumHolds(ipv4)) {
		d.Path.TrafficClass, d.Path.HopLimit, d.gidType = ipv4[1], ipv4[8], GIDRoCEv2
		d.From.GID, d.To = netip.AddrFrom4([4]byte(ipv4[12:])), netip.AddrFrom4([4]byte(ipv4[16:]))
		return
	}
	first := binary.BigEndian.Uint32(header[:])
	d.Path.TrafficClass, d.Path.FlowLabel, d.Path.HopLimit = uint8(first>>20), first&maxFlowLabel, header[7]
	d.From.GID, d.To = gidAddr([16]byte(header[8:])), gidAddr([16]byte(header[24:]))
	d.gidType = GIDRoCEv1
	if header[6] == protocolUDP {
		d.gidType = GIDRoCEv2
	}
}

func checksumHolds(header []byte) bool {
	var sum uint32
	for i := 0; i < len(header); i += 2 {
		sum += uint32(binary.BigEndian.Uint16(header[i:]))
	}
	return sum%0xffff == 0
}

// Reply posts req to the sender of a datagram, and fills in the request's Dest to do so. The sender must have the
// same Q_Key as this queue pair.
//
// The queue pair keeps address handles for recent senders. So only the first reply to a sender allocates, or waits
// as [PD.NewAH] does.
func (q *QP) Reply(to Datagram, req work.Send) error {
	if err := q.node.enter(); err != nil {
		return q.node.wrap("reply", err)
	}
	defer q.node.leave()
	q.mu.Lock()
	defer q.mu.Unlock()
	if !q.has(abi.QPAttrQKey) {
		return q.node.wrap("reply", fault.Invalid("only a UD queue pair, or an SRD one, has datagrams to reply to"))
	}
	entry, err := q.replyHandle(&to)
	if err != nil {
		return q.node.wrap("reply", err)
	}
	req.Dest = entry.Value.(replyEntry).handle.Dest(to.From.QPN, q.init.QKey)
	if _, err := q.PostSend(req); err != nil {
		return err
	}
	q.replies.recent.MoveToFront(entry)
	return nil
}

// A replyCache holds address handles in the order of their last posted request. It holds more handles than the send
// queue has slots, so the oldest handle is not in use when it is evicted. The exception is an SRD request that
// hundreds of others have overtaken, which then fails.
type replyCache struct {
	entries map[replyKey]*list.Element
	recent  list.List
}

type replyKey struct {
	from, to netip.Addr
	lid      uint16
	gidType  GIDType
	path     Path
}

type replyEntry struct {
	key    replyKey
	handle *AH
}

const spareReplyHandles = 256

func (q *QP) replyHandle(to *Datagram) (*list.Element, error) {
	c := &q.replies
	key := replyKey{from: to.From.GID, lid: to.From.LID, path: Path{ServiceLevel: to.Path.ServiceLevel, TrafficClass: to.Path.TrafficClass, Global: to.Path.Global}}
	if !to.To.IsMulticast() {
		key.to = to.To
	}
	if q.port.Ethernet {
		key.gidType = to.gidType
	}
	if entry := c.entries[key]; entry != nil {
		return entry, nil
	}
	if len(c.entries) >= q.config.SendDepth+spareReplyHandles {
		if err := c.evict(); err != nil {
			return nil, err
		}
	}
	config := AHConfig{Port: q.port.Number, Source: GID{Addr: key.to, Type: key.gidType}, Path: key.path}
	handle, err := q.pd.NewAH(to.From, config)
	// A device may run out of handles before the cache is full.
	if limit, is := errors.AsType[*LimitError](err); is && limit.Field == "MaxAHs" && len(c.entries) > int(q.queue.Sends().Pending()) {
		if err := c.evict(); err != nil {
			return nil, err
		}
		handle, err = q.pd.NewAH(to.From, config)
	}
	if err != nil {
		return nil, err
	}
	if c.entries == nil {
		c.entries = map[replyKey]*list.Element{}
	}
	c.entries[key] = c.recent.PushBack(replyEntry{key, handle})
	return c.entries[key], nil
}

func (c *replyCache) evict() error {
	oldest := c.recent.Remove(c.recent.Back()).(replyEntry)
	delete(c.entries, oldest.key)
	return oldest.handle.Close()
}

func (c *replyCache) close() error {
	var errs []error
	for _, entry := range c.entries {
		errs = append(errs, entry.Value.(replyEntry).handle.Close())
	}
	return errors.Join(errs...)
}
