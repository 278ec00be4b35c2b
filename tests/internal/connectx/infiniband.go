package connectx

import (
	"errors"
	"slices"

	"github.com/pureverbs/pureverbs/tests/internal/connectx/ifc"
)

const (
	managerLID        = 1
	firstCardLID      = 5
	firstMulticastLID = 0xc000
	subnetPrefix      = 0xfe80 << 48

	fullMember  = 0x8000 // in a partition key
	defaultPkey = 0xffff
)

func subnetGID(guid uint64) gid {
	return gid(be.AppendUint64(be.AppendUint64(nil, subnetPrefix), guid))
}

func (d *device) lid() uint16  { return uint16(firstCardLID + d.index) }
func (d *device) portGID() gid { return subnetGID(d.guid()) }

func (d *device) queryInfiniBandPort(c *command) status {
	const down, active, polling, linkUp, hasCM = 1, 4, 2, 5, 1 << 16
	if !d.infiniBand() {
		return statusBadOpcode
	}
	state, physical := uint64(active), uint64(linkUp)
	if d.unplugged {
		state, physical = down, polling
	}
	ifc.Values{
		ifc.HCAVportContextVportState: state, ifc.HCAVportContextPortState: state, ifc.HCAVportContextPortPhysicalState: physical,
		ifc.HCAVportContextSystemImageGUID: d.guid(), ifc.HCAVportContextNodeGUID: d.guid(), ifc.HCAVportContextPortGUID: d.guid(),
		ifc.HCAVportContextLID: uint64(d.lid()), ifc.HCAVportContextSMLID: managerLID, ifc.HCAVportContextSubnetTimeout: packetLifetime,
		ifc.HCAVportContextCapMask1: hasCM, ifc.HCAVportContextCapMask1FieldSelect: hasCM,
		ifc.HCAVportContextGRHRequired: bit(d.options.InfiniBand.GRHRequired),
	}.Fill(ifc.QueryHCAVportContextOutHCAVportContext.From(c.out))
	return statusOK
}

// queryGID gives an unused entry the subnet prefix and no GUID, as firmware does.
func (d *device) queryGID(c *command) status {
	entry := subnetGID(0)
	if ifc.QueryHCAVportGIDInGIDIndex.Get(c.in) == 0 {
		entry = d.portGID()
	}
	copy(c.out[headSize:], entry[:])
	return statusOK
}

func (d *device) queryPkey(c *command) status {
	ifc.QueryHCAVportPkeyOutPkeyPkey.Set(c.out, uint64(d.pkey(ifc.QueryHCAVportPkeyInPkeyIndex.Get(c.in))))
	return statusOK
}

// pkey returns an entry of the partition table. An unused one is zero.
func (d *device) pkey(index uint64) uint16 {
	switch {
	case !d.infiniBand():
		return defaultPkey
	case index < uint64(len(d.partitions)):
		return d.partitions[index]
	}
	return 0
}

func (q *qp) pkey() uint16 { return q.card.pkey(q.get(ifc.QPCPrimaryAddressPathPkeyIndex)) }

// mayTalk applies the rule of partitions: the same one, and not two limited members.
func mayTalk(a, b uint16) bool {
	return a&^fullMember != 0 && a&^fullMember == b&^fullMember && (a|b)&fullMember != 0
}

// admits reports whether any of the port's keys lets in a packet with this one.
func (d *device) admits(pkey uint16) bool {
	return !d.infiniBand() || slices.ContainsFunc(d.partitions, func(own uint16) bool { return mayTalk(own, pkey) })
}

// The kinds of eventPortChange.
const (
	portDown       = 1
	portActive     = 4
	portPartitions = 7
)

var errNotInfiniBand = errors.New("the port is not an InfiniBand one")

func (d *device) setPartitions(pkeys []uint16) error {
	if !d.infiniBand() {
		return errNotInfiniBand
	}
	if err := checkPartitions(pkeys); err != nil {
		return err
	}
	d.partitions = pkeys
	d.announcePort(portPartitions)
	return nil
}

func (d *device) setLink(up bool) error {
	if !d.infiniBand() {
		return errNotInfiniBand
	}
	d.unplugged = !up
	if up {
		d.announcePort(portActive)
	} else {
		d.announcePort(portDown)
	}
	return nil
}

func (d *device) announcePort(change byte) {
	const subtype, portNumber = 3, eqeData + 8
	if !d.halted {
		d.postEntry(d.listener(eventPortChange), [eqeSize]byte{1: byte(eventPortChange), subtype: change, portNumber: 1 << 4})
	}
}
