package connectx

import "github.com/pureverbs/pureverbs/tests/internal/connectx/ifc"

// A datagram's address vector, as offsets in its WQE.
const (
	vectorQKey       = 16
	vectorQPN        = 24
	vectorLevel      = 28 // in the low half: the service level, or the VLAN priority above one bit
	vectorSourcePort = 30 // RoCE
	vectorLID        = 30 // InfiniBand
	vectorMAC        = 36
	vectorClass      = 42
	vectorHops       = 43
	vectorRoute      = 44 // the index of the source GID, and the flow label
	vectorGID        = 48

	vectorExtended = 0x80 // above the QP number: the vector goes on to hold a GID
	vectorGlobal   = 0x40 // above the index of the source GID: InfiniBand adds a GRH
)

const (
	maxDatagram  = 4096
	gsiQPN       = 1
	multicastQPN = 0xffffff
	ownQKey      = 1 << 31 // asks for the sending QP's Q_Key

	networkHeaderSize = 40
	// The flags above the sender's QP number in a completion.
	sourceHasHeader = 1 << 28
	sourceIPv6      = 1 << 24
	sourceIPv4      = 2 << 24
)

func (w wqe) sourceIndex() uint64 { return uint64(be.Uint32(w[vectorRoute:]) >> 20 & 0xff) }

// checkVector returns what is malformed in a datagram's address vector, or "".
func (d *device) checkVector(w wqe) string {
	switch {
	case w[vectorQPN] != vectorExtended:
		return "the address vector is not marked as extended, or sets reserved bits beside that mark"
	case w.sourceIndex() >= gidTableSize:
		return "the index of the source GID is beyond the table"
	case d.port.addresses[w.sourceIndex()].routable && be.Uint16(w[vectorSourcePort:]) < minSourcePort:
		return "the UDP source port is below the range of RoCE v2"
	}
	return ""
}

func (d *device) sendDatagram(q *qp, w wqe, data scatter) outcome {
	size := data.size()
	if size > maxDatagram {
		return outcome{syndrome: localLength}
	}
	p, canSend := d.datagramPacket(q, w)
	if !canSend {
		d.counts.DroppedDatagrams++
		return outcome{size: size}
	}
	key := uint64(be.Uint32(w[vectorQKey:]))
	if key&ownQKey != 0 && q.service != serviceGSI {
		key = q.get(ifc.QPCQKey)
	}
	m := message{wqe: w, packet: p, source: uint32(q.number)}
	if q.service == serviceGSI || q.get(ifc.QPCDETHSQPN) != 0 {
		m.source = gsiQPN
	}
	header, flags := make([]byte, networkHeaderSize), uint32(0)
	if p.global {
		header, flags = networkHeader(p.from, w, size)
	}
	m.data, m.source = append(scatter{header}, data...), m.source|flags

	sent, received := ifc.QueryVportCounterOutTransmittedIBUnicast, ifc.QueryVportCounterOutReceivedIBUnicast
	multicast := p.qpn == multicastQPN
	if multicast {
		sent, received = ifc.QueryVportCounterOutTransmittedIBMulticast, ifc.QueryVportCounterOutReceivedIBMulticast
	}
	d.countTraffic(sent, 1, size)
	if d.isForManager(p) {
		d.answerQuery(m, data.bytes())
		return outcome{size: size}
	}
	delivered := false
	for _, card := range d.cards {
		arrived := false
		for _, peer := range card.addressees(p) {
			blocked := multicast && peer == q && q.get(ifc.QPCBlockLbMc) != 0
			if !blocked && peer.acceptsDatagram(p, key) && card.receive(peer, m) == success {
				arrived, delivered = true, true
			}
		}
		if arrived {
			card.countTraffic(received, 1, size)
		}
	}
	if !delivered {
		d.counts.DroppedDatagrams++
	}
	return outcome{size: size}
}

// addressees returns the QPs of this card that a datagram reaches. One may be nil.
func (d *device) addressees(p packet) []*qp {
	switch {
	case p.qpn == multicastQPN && d.hearsGroup(p):
		return d.port.groups[p.to]
	case !d.hears(p):
		return nil
	case p.qpn == gsiQPN:
		return []*qp{d.gsi}
	default:
		return []*qp{d.qps[p.qpn]}
	}
}

func (q *qp) acceptsDatagram(p packet, key uint64) bool {
	switch {
	case !q.receiving():
		return false
	case q.service == serviceGSI: // which is in every partition of its port
		return q.card.admits(p.pkey)
	}
	return q.service == serviceUD && q.get(ifc.QPCQKey) == key && mayTalk(p.pkey, q.pkey())
}

// networkHeader returns the 40 bytes that precede a received datagram, and the
// completion's flags for them: a GRH, an IPv6 header, or an IPv4 header at their end.
func networkHeader(from address, w wqe, payload uint64) (header []byte, flags uint32) {
	const transportHeaders, udpHeader, ipv4Header = 12 + 8 + 4, 8, 20 // BTH, DETH and ICRC
	const protocolUDP, protocolIB, dontFragment = 17, 0x1b, 0x40
	length := uint16(transportHeaders + (payload+3)&^3)
	if w.opcode() == opSendImmediate {
		length += 4
	}
	header, flags = make([]byte, networkHeaderSize), sourceHasHeader
	if from.ipv4 {
		ip := header[networkHeaderSize-ipv4Header:]
		ip[0], ip[1], ip[6], ip[8], ip[9] = 0x45, w[vectorClass], dontFragment, w[vectorHops], protocolUDP
		be.PutUint16(ip[2:], ipv4Header+udpHeader+length)
		copy(ip[12:], from.gid[12:])
		copy(ip[16:], w[vectorGID+12:vectorEnd])
		be.PutUint16(ip[10:], checksum(ip))
		return header, flags | sourceIPv4
	}
	header[6], header[7] = protocolIB, w[vectorHops]
	if from.routable {
		header[6], length, flags = protocolUDP, length+udpHeader, flags|sourceIPv6
	}
	be.PutUint32(header, 6<<28|uint32(w[vectorClass])<<20|be.Uint32(w[vectorRoute:])&0xfffff)
	be.PutUint16(header[4:], length)
	copy(header[8:], from.gid[:])
	copy(header[24:], w[vectorGID:vectorEnd])
	return header, flags
}

func checksum(header []byte) uint16 {
	var sum uint32
	for i := 0; i < len(header); i += 2 {
		sum += uint32(be.Uint16(header[i:]))
	}
	for sum > 0xffff {
		sum = sum&0xffff + sum>>16
	}
	return ^uint16(sum)
}
