package transfer

import (
	"encoding/binary"
	"math"
	"net/netip"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/handshake"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// docs/wire.md describes this protocol.

// Each side begins with the magic and the range of versions that it speaks.
const (
	magic                        = handshake.Magic + "xfer"
	oldestVersion, newestVersion = 1, 1
	preambleSize                 = len(magic) + 2
)

func preamble() []byte { return append([]byte(magic), oldestVersion, newestVersion) }

func checkPreamble(b []byte) error {
	if string(b[:len(magic)]) != magic {
		return fault.Explain(ErrProtocol, "the other side is no transfer engine; check the address and port, and that both sides or neither use TLS")
	}
	if oldest, newest := b[len(magic)], b[len(magic)+1]; oldest > newestVersion || newest < oldestVersion {
		return fault.Explain(ErrProtocol, "the peer speaks versions %d to %d of the transfer protocol, and this side %d to %d; upgrade the older",
			oldest, newest, oldestVersion, newestVersion)
	}
	return nil
}

// A frame is a kind, the number of a call or 0, the length of the body, and the body.
type frameKind uint8

const (
	kindPorts frameKind = 1 + iota
	kindGoodbye
	kindPing
	kindKeys
	kindNotify
	kindReceipt
	kindReply
	// The calls, each of which gets one reply.
	kindConnect
	kindRelease
	kindOpen
	kindRevoke
	kindPull
)

const (
	headerSize = 9
	maxBody    = 256 << 10
	maxName    = 1024
	maxText    = 1024
	maxAdvert  = 4096
	// maxRegions keeps the keys of a segment on every port within one frame.
	maxRegions                     = 512
	minRegionShift, maxRegionShift = 12, 62
)

// A message is the body of a frame. Its one method both encodes and decodes it.
type message interface{ fields(*codec) }

func appendHeader(b []byte, kind frameKind, call uint32, length int) []byte {
	return binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(append(b, byte(kind)), call), uint32(length))
}

func encode(m message) []byte {
	var c codec
	if m != nil {
		m.fields(&c)
	}
	return c.b
}

// decode ignores what a later version may append. The message shares no memory with body.
func decode(body []byte, m message) error {
	c := codec{b: body, decoding: true}
	m.fields(&c)
	if c.bad {
		return protocolError("a %T of %d bytes is malformed", m, len(body))
	}
	return nil
}

// A portsMessage is the first frame, and is sent again whenever a port changes.
type portsMessage struct {
	timeout uint32 // the sender's Config.Timeout, in milliseconds
	ports   []peerPort
}

type peerPort struct {
	device            string
	number            uint8
	unordered, writes bool
	advert            []byte // empty while the port is down
	trouble           string // why it is down
}

func (p *peerPort) String() string { return portName(p.device, int(p.number)) }

func (m *portsMessage) fields(c *codec) {
	c.u32(&m.timeout)
	for i := range list(c, &m.ports, maxRails) {
		p := &m.ports[i]
		c.text(&p.device)
		c.u8(&p.number)
		c.flag(&p.unordered)
		c.flag(&p.writes)
		c.bytes(&p.advert, maxAdvert)
		c.text(&p.trouble)
	}
	c.require(len(m.ports) > 0)
}

type goodbyeMessage struct {
	idle   bool // the sender has no request in flight
	reason string
}

func (m *goodbyeMessage) fields(c *codec) {
	c.flag(&m.idle)
	c.text(&m.reason)
}

// A keysMessage describes a segment. It answers an openMessage, and follows by itself when the segment's keys change.
type keysMessage struct {
	segment uint64
	size    uint64
	access  uint32
	ports   []portKeys
}

type portKeys struct {
	distance uint8
	keyTable // empty while the port's device is lost
}

func (m *keysMessage) fields(c *codec) {
	c.u64(&m.segment)
	c.u64(&m.size)
	c.u32(&m.access)
	c.require(m.size > 0 && m.size <= math.MaxInt)
	for i := range list(c, &m.ports, maxRails) {
		p := &m.ports[i]
		c.u8(&p.distance)
		c.u8(&p.shift)
		for j := range list(c, &p.regions, maxRegions) {
			c.u64(&p.regions[j].addr)
			c.u32(&p.regions[j].key)
		}
		c.require(len(p.regions) == 0 || p.shift >= minRegionShift && p.shift <= maxRegionShift && uint64(len(p.regions)) == (m.size-1)>>p.shift+1)
	}
}

type replyMessage struct {
	code   uint8 // an index into replyErrors
	reason string
	result []byte
}

func (m *replyMessage) fields(c *codec) {
	c.u8(&m.code)
	c.text(&m.reason)
	c.bytes(&m.result, maxBody)
}

// A connectMessage asks for a target for a link.
type connectMessage struct {
	link                       uint32
	port                       uint8      // the receiver's
	to                         netip.Addr // one of its GIDs
	from                       uverbs.Endpoint
	pkey                       uint16
	trafficClass, serviceLevel uint8
}

func (m *connectMessage) fields(c *codec) {
	c.u32(&m.link)
	c.u8(&m.port)
	c.marshalled(&m.to)
	c.marshalled(&m.from)
	c.u16(&m.pkey)
	c.u8(&m.trafficClass)
	c.u8(&m.serviceLevel)
}

type acceptMessage struct {
	endpoint uverbs.Endpoint
	scratch  work.Remote
}

func (m *acceptMessage) fields(c *codec) {
	c.marshalled(&m.endpoint)
	c.marshalled(&m.scratch)
}

type releaseMessage struct {
	link uint32
	idle bool // every request of the link has succeeded
}

func (m *releaseMessage) fields(c *codec) {
	c.u32(&m.link)
	c.flag(&m.idle)
}

type openMessage struct{ name []byte }

func (m *openMessage) fields(c *codec) { c.bytes(&m.name, maxName) }

// A revokeMessage is answered once the receiver has stopped using the segment.
type revokeMessage struct{ segment uint64 }

func (m *revokeMessage) fields(c *codec) { c.u64(&m.segment) }

// A pullMessage asks the receiver to read from the sender's source into its own segment.
type pullMessage struct {
	segment uint64
	source  keysMessage
	ranges  []request // with the sender's meaning of local and remote
}

func (m *pullMessage) fields(c *codec) {
	c.u64(&m.segment)
	m.source.fields(c)
	for i := range list(c, &m.ranges, maxPullRanges) {
		c.u64(&m.ranges[i].local)
		c.u64(&m.ranges[i].remote)
		c.u64(&m.ranges[i].length)
	}
}
