package connectx

import "slices"

// The subnet manager answers the queries of the kernel's connection manager and of
// IPoIB. It is a full member of every partition.

// A management datagram of the subnet administration class.
const (
	madSize      = 256
	madClass     = 1
	madMethod    = 3
	madStatus    = 4
	madAttribute = 16
	madFields    = 48 // a bit for each field of the record that the query sets
	madRecord    = 56

	classAdministration = 3

	methodGet      = 0x01
	methodSet      = 0x02
	methodDelete   = 0x15
	methodResponse = 0x80

	attributeClassInfo = 0x01
	attributePath      = 0x35
	attributeMember    = 0x38

	madOK          = 0
	madUnsupported = 0x000c
	madInvalid     = 0x0200
	madNoRecords   = 0x0300
)

// What records say of the fabric. The top two bits of such a byte compare.
const (
	exactly        = 2 << 6
	recordMTU2048  = 4
	recordMTU4096  = 5
	recordRate100G = 16
	packetLifetime = 18 // 4.096 µs times 2 to this power: about a second, as OpenSM has it
)

func (f *fabric) isForManager(p packet) bool {
	return f.infiniBand() && p.toLID == managerLID && p.qpn == gsiQPN
}

// answerQuery has the subnet manager answer a datagram from this card.
func (d *device) answerQuery(query message, mad []byte) {
	if len(mad) != madSize || mad[madClass] != classAdministration || !d.gsi.receiving() {
		d.counts.DroppedDatagrams++
		return
	}
	result := uint16(madUnsupported)
	switch attribute, method := be.Uint16(mad[madAttribute:]), mad[madMethod]; {
	case attribute == attributeClassInfo && method == methodGet:
		result = madOK // no optional capability
	case attribute == attributePath && method == methodGet:
		result = d.findPath(mad[madRecord:], be.Uint64(mad[madFields:]))
	case attribute == attributeMember && method == methodSet:
		result, mad[madMethod] = d.join(mad[madRecord:], be.Uint64(mad[madFields:])), methodGet
	case attribute == attributeMember && method == methodDelete:
		result = d.leave(mad[madRecord:])
	}
	mad[madMethod] |= methodResponse
	be.PutUint16(mad[madStatus:], result)

	const headerSource, headerDestination = 8, 24
	header := slices.Clone(query.data[0])
	copy(header[headerSource:], query.packet.to[:])
	copy(header[headerDestination:], query.packet.from.gid[:])
	d.receive(d.gsi, message{
		wqe: query.wqe, data: scatter{header, mad}, source: query.source&sourceHasHeader | gsiQPN,
		packet: packet{fromLID: managerLID, pkey: query.packet.pkey | fullMember},
	})
}

func (f *fabric) cardWithGID(g gid) *device {
	for _, card := range f.cards {
		if card.portGID() == g && card.linkUp() {
			return card
		}
	}
	return nil
}

// findPath completes a path record, if both ports exist and may talk in its partition.
func (f *fabric) findPath(record []byte, fields uint64) uint16 {
	const (
		destinationGID, sourceGID, destinationLID, sourceLID = 8, 24, 40, 42
		hopLimit, flags, pkey, level, mtu, rate, lifetime    = 47, 49, 50, 53, 54, 55, 56

		hasPkey, reversible = 1 << 13, 0x80
	)
	from, to := f.cardWithGID(gid(record[sourceGID:])), f.cardWithGID(gid(record[destinationGID:]))
	if from == nil || to == nil {
		return madNoRecords
	}
	shared := slices.IndexFunc(from.partitions, func(own uint16) bool {
		return to.admits(own) && (fields&hasPkey == 0 || mayTalk(own, be.Uint16(record[pkey:])|fullMember))
	})
	if shared < 0 {
		return madNoRecords
	}
	if fields&hasPkey == 0 {
		be.PutUint16(record[pkey:], from.partitions[shared])
	}
	be.PutUint16(record[destinationLID:], to.lid())
	be.PutUint16(record[sourceLID:], from.lid())
	subnet := f.options.InfiniBand
	record[hopLimit] = byte(bit(subnet.GRHRequired)) // the kernel adds a GRH unless it is zero
	record[flags], record[level] = reversible, subnet.ServiceLevel
	record[mtu], record[rate], record[lifetime] = exactly|recordMTU4096, exactly|recordRate100G, exactly|packetLifetime
	return madOK
}

// A member record.
const (
	memberPortGID  = 16
	memberQKey     = 32
	memberLID      = 36
	memberMTU      = 38
	memberPkey     = 40
	memberRate     = 42
	memberLifetime = 43
	memberLevel    = 44 // in the top half
	memberState    = 48 // in the low half

	stateReceives = 0x3 // the ways of joining that are not for sending only
)

// A multicastGroup lasts as long as the model, and so keeps its LID.
type multicastGroup struct {
	attributes [memberState - memberQKey]byte // as its first member set them
	lid        uint16
	joined     map[*device]byte // in which ways
}

// join adds the card to the group of a member record, and completes the record.
func (d *device) join(record []byte, fields uint64) uint16 {
	const hasQKey, ipoibQKey, lastMulticastLID = 1 << 2, 0x0b1b, 0xfffe
	if gid(record[memberPortGID:]) != d.portGID() || !d.admits(be.Uint16(record[memberPkey:])|fullMember) {
		return madInvalid
	}
	group := d.groups[gid(record)]
	if group == nil {
		if firstMulticastLID+len(d.groups) > lastMulticastLID {
			return madInvalid
		}
		group = &multicastGroup{lid: uint16(firstMulticastLID + len(d.groups)), joined: map[*device]byte{}}
		if fields&hasQKey == 0 { // a broadcast group of IPoIB, which a manager sets up itself
			be.PutUint32(record[memberQKey:], ipoibQKey)
			record[memberLevel] = d.options.InfiniBand.ServiceLevel << 4
		}
		be.PutUint16(record[memberLID:], group.lid)
		record[memberMTU], record[memberRate], record[memberLifetime] = exactly|recordMTU2048, exactly|recordRate100G, exactly|packetLifetime
		copy(group.attributes[:], record[memberQKey:])
		d.groups[gid(record)] = group
	}
	copy(record[memberQKey:], group.attributes[:])
	group.joined[d] |= record[memberState] & 0xf
	record[memberState] |= group.joined[d]
	return madOK
}

func (d *device) leave(record []byte) uint16 {
	group := d.groups[gid(record)]
	if group == nil || group.joined[d] == 0 {
		return madInvalid
	}
	group.joined[d] &^= record[memberState]
	return madOK
}

// forwardsTo reports whether the switch copies a multicast packet to a card.
func (f *fabric) forwardsTo(card *device, p packet) bool {
	group := f.groups[p.to]
	return group != nil && group.lid == p.toLID && group.joined[card]&stateReceives != 0
}
