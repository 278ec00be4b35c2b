package connectx

import (
	"slices"

	"github.com/pureverbs/pureverbs/tests/internal/connectx/ifc"
)

type (
	gid [16]byte
	mac [6]byte
)

// An address is an entry of the GID table. The zero value is an empty entry.
type address struct {
	gid      gid
	mac      mac
	routable bool // RoCE v2
	ipv4     bool
	tagged   bool
	vlan     uint16
}

// A port is a card's end of its cable.
type port struct {
	up          bool
	vport       []byte
	addresses   [gidTableSize]address
	groups      map[gid][]*qp
	traffic     []byte             // as QUERY_VPORT_COUNTER returns it
	counterSets map[uint64]*[]byte // as QUERY_Q_COUNTER returns them
}

const countersSize = 512

func (d *device) newPort() port {
	p := port{
		up: true, groups: map[gid][]*qp{}, traffic: make([]byte, countersSize), counterSets: map[uint64]*[]byte{},
		vport: ifc.Values{
			ifc.NICVportContextMTU:             1522,
			ifc.NICVportContextSystemImageGUID: d.guid(), ifc.NICVportContextNodeGUID: d.guid(), ifc.NICVportContextPortGUID: d.guid(),
			ifc.NICVportContextPermanentAddressMACAddr4732: 0x0200, ifc.NICVportContextPermanentAddressMACAddr310: uint64(1 + d.index),
		}.Fill(make([]byte, 256)),
	}
	if d.infiniBand() {
		p.addresses[0].gid = d.portGID()
	}
	return p
}

func (d *device) guid() uint64 { return 0x020000fffe000001 + uint64(d.index) }

func (d *device) setAddress(c *command) status {
	const roceV2, l3IPv4 = 2, 0
	index, entry := ifc.SetRoCEAddressInRoCEAddressIndex.Get(c.in), ifc.SetRoCEAddressInRoCEAddress.Bytes(c.in)
	if index >= gidTableSize {
		return statusBadParam
	}
	a := address{gid: gid(entry)}
	if a.gid != (gid{}) {
		a.mac = mac(ifc.RoCEAddrLayoutSourceMAC4732.From(entry))
		a.tagged, a.vlan = ifc.RoCEAddrLayoutVLANValid.Get(entry) != 0, uint16(ifc.RoCEAddrLayoutVLANID.Get(entry))
		a.routable = ifc.RoCEAddrLayoutRoCEVersion.Get(entry) == roceV2
		a.ipv4 = a.routable && ifc.RoCEAddrLayoutRoCEL3Type.Get(entry) == l3IPv4
	}
	d.port.addresses[index] = a
	return statusOK
}

func (d *device) queryVport(c *command) status {
	copy(ifc.QueryNICVportContextOutNICVportContext.From(c.out), d.port.vport)
	return statusOK
}

func (d *device) modifyVport(c *command) status {
	if ifc.ModifyNICVportContextInFieldSelectMTU.Get(c.in) != 0 {
		ifc.NICVportContextMTU.Set(d.port.vport, ifc.ModifyNICVportContextInNICVportContextMTU.Get(c.in))
	}
	return statusOK
}

// The access registers.
const (
	registerMTU         = 0x5003
	registerSpeed       = 0x5004
	registerStatus      = 0x5006
	registerCounters    = 0x5008
	registerLanes       = 0x500f
	registerDescription = 0x6001
)

func (d *device) accessRegister(c *command) status {
	const write, up, down, rate100G, width4X, speedEDR, eightLanes = 0, 1, 2, 1 << 20, 4, 32, 4
	in, out := ifc.AccessRegisterInRegisterData.From(c.in), ifc.AccessRegisterOutRegisterData.From(c.out)
	switch ifc.AccessRegisterInRegisterID.Get(c.in) {
	case registerMTU:
		largestMTU := uint64(10000)
		if d.infiniBand() {
			largestMTU = maxDatagram
		}
		ifc.Values{ifc.PMTURegMaxMTU: largestMTU, ifc.PMTURegAdminMTU: largestMTU, ifc.PMTURegOperMTU: largestMTU}.Fill(out)
	case registerSpeed:
		ifc.Values{
			ifc.PTYSRegEthProtoCapability: rate100G, ifc.PTYSRegEthProtoAdmin: rate100G, ifc.PTYSRegEthProtoOper: rate100G,
			ifc.PTYSRegIBLinkWidthOper: width4X, ifc.PTYSRegIBProtoOper: speedEDR,
		}.Fill(out)
	case registerLanes:
		ifc.PVLCRegVLHWCap.Set(out, eightLanes)
	case registerStatus: // the network interface writes it when it goes up or down
		if c.modifier() == write && ifc.PAOSRegASE.Get(in) != 0 {
			d.port.up = ifc.PAOSRegAdminStatus.Get(in) == up
		}
		state := down - bit(d.port.up)
		ifc.Values{ifc.PAOSRegAdminStatus: state, ifc.PAOSRegOperStatus: state}.Fill(out)
	case registerCounters, registerDescription: // zeros will do
	default:
		return statusBadParam
	}
	return statusOK
}

func (d *device) attach(c *command) status {
	q, group := d.qps[c.object()], gid(ifc.AttachToMCGInMulticastGID.Bytes(c.in))
	switch members := d.port.groups[group]; {
	case q == nil || q.service != serviceUD:
		return statusBadResource
	case slices.Contains(members, q):
	case len(members) == maxGroupMembers:
		return statusOverLimit
	default:
		d.port.groups[group] = append(members, q)
	}
	return statusOK
}

func (d *device) detach(c *command) status {
	group := gid(ifc.DetachFromMCGInMulticastGID.Bytes(c.in))
	members := d.port.groups[group]
	i := slices.Index(members, d.qps[c.object()])
	if i < 0 {
		return statusBadResource
	}
	d.port.groups[group] = slices.Delete(members, i, i+1)
	if len(members) == 1 {
		delete(d.port.groups, group)
	}
	return statusOK
}
