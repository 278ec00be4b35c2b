package connectx

import (
	"slices"

	"github.com/pureverbs/pureverbs/tests/internal/connectx/ifc"
)

// A packet is the addressing of a request: all that the fabric and the receiver know of its way.
type packet struct {
	sender *device
	from   address
	to     gid
	global bool // it carries the GIDs, as on Ethernet it always does
	qpn    uint64
	pkey   uint16
	level  uint8 // the service level, or the priority in a VLAN tag

	toMAC          mac    // Ethernet
	fromLID, toLID uint16 // InfiniBand
}

// packet returns what a connected QP sends, and whether its port can send that.
func (q *qp) packet() (packet, bool) {
	p := packet{
		to: gid(ifc.QPCPrimaryAddressPathRGIDRip.Bytes(q.context)), qpn: q.get(ifc.QPCRemoteQPN), pkey: q.pkey(),
	}
	if q.card.infiniBand() {
		p.global, p.level = q.get(ifc.QPCPrimaryAddressPathGRH) != 0, uint8(q.get(ifc.QPCPrimaryAddressPathSL))
		p.toLID = uint16(q.get(ifc.QPCPrimaryAddressPathRLID))
	} else {
		p.global, p.level = true, uint8(q.get(ifc.QPCPrimaryAddressPathEthPrio))
		p.toMAC = mac(ifc.QPCPrimaryAddressPathRMAC4732.From(q.context))
	}
	return q.card.addSource(p, q.get(ifc.QPCPrimaryAddressPathSrcAddrIndex))
}

// datagramPacket returns what an address vector describes, and whether the port can send that.
func (d *device) datagramPacket(q *qp, w wqe) (packet, bool) {
	p := packet{to: gid(w[vectorGID:]), qpn: uint64(be.Uint32(w[vectorQPN:]) & counterMask), pkey: q.pkey()}
	if d.infiniBand() {
		p.global, p.level, p.toLID = w[vectorRoute]&vectorGlobal != 0, w[vectorLevel]&0xf, be.Uint16(w[vectorLID:])
	} else {
		p.global, p.level, p.toMAC = true, w[vectorLevel]&0xf>>1, mac(w[vectorMAC:])
	}
	return d.addSource(p, w.sourceIndex())
}

func (d *device) addSource(p packet, index uint64) (packet, bool) {
	if !p.global {
		index = 0
	}
	if index < gidTableSize {
		p.from = d.port.addresses[index]
	}
	p.sender, p.fromLID = d, d.lid()
	return p, d.linkUp() && p.from != address{} && (p.global || !d.options.InfiniBand.GRHRequired)
}

func (d *device) linkUp() bool { return d.port.up && !d.unplugged && !d.halted }

// destination returns the card at which a unicast packet arrives, or nil.
func (f *fabric) destination(p packet) *device {
	for _, card := range f.cards {
		if card.hears(p) {
			return card
		}
	}
	return nil
}

// hears reports whether a unicast packet arrives at the card's port, and passes its filters.
func (d *device) hears(p packet) bool {
	switch {
	case !d.linkUp():
		return false
	case d.infiniBand():
		return p.toLID == d.lid() && (!p.global || p.to == d.portGID())
	}
	// The entry must also be of the sender's VLAN, version of RoCE and version of IP.
	entry := p.from
	entry.gid, entry.mac = p.to, p.toMAC
	return p.to != gid{} && slices.Contains(d.port.addresses[:], entry)
}

// hearsGroup is hears for a multicast packet. A card always hears its own.
func (d *device) hearsGroup(p packet) bool {
	const groupBit = 1
	switch {
	case !d.linkUp():
		return false
	case d.infiniBand():
		return p.global && p.toLID >= firstMulticastLID && (p.sender == d || d.forwardsTo(d, p))
	}
	return p.toMAC[0]&groupBit != 0 && slices.ContainsFunc(d.port.addresses[:], func(a address) bool {
		return a != address{} && a.tagged == p.from.tagged && a.vlan == p.from.vlan
	})
}

// expects reports whether a packet that has reached a connected QP is of that QP's
// path: in its partition, sent to its source address, and from where its answers go.
func (q *qp) expects(p packet) bool {
	answer, canSend := q.packet()
	switch {
	case !canSend || !mayTalk(p.pkey, answer.pkey) || !p.sender.hears(answer):
		return false
	case q.card.infiniBand(): // where a port has one address
		return true
	}
	return answer.to == p.from.gid && answer.from.gid == p.to &&
		answer.from.routable == p.from.routable && answer.from.vlan == p.from.vlan
}
