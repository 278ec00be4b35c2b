package sim

import (
	"encoding/binary"
	"net/netip"
	"slices"
	"syscall"

	"github.com/pureverbs/pureverbs/abi"
)

const (
	datagramHeaderSize = 40
	multicastQPN       = 0xffffff
)

func (f *file) attach(in abi.AttachMcast) error {
	q, group := lookup[*queuePair](f, in.QPHandle), netip.AddrFrom16(in.GID).Unmap()
	if q == nil || q.transport != abi.QPTUD || !group.IsMulticast() {
		return syscall.EINVAL
	}
	members := f.device.groups[group]
	switch {
	case slices.Contains(members, q):
		return nil
	case len(members) == maxGroupMembers, members == nil && len(f.device.groups) == maxGroups:
		return syscall.ENOMEM
	}
	f.device.groups[group], q.groups = append(members, q), append(q.groups, group)
	return nil
}

func (f *file) detach(in abi.DetachMcast) error {
	q, group := lookup[*queuePair](f, in.QPHandle), netip.AddrFrom16(in.GID).Unmap()
	if q == nil || !slices.Contains(q.groups, group) {
		return syscall.EINVAL
	}
	q.leave(group)
	return nil
}

func (q *queuePair) leave(group netip.Addr) {
	groups := q.device.groups
	q.groups = slices.DeleteFunc(q.groups, func(g netip.Addr) bool { return g == group })
	groups[group] = slices.DeleteFunc(groups[group], func(m *queuePair) bool { return m == q })
	if len(groups[group]) == 0 {
		delete(groups, group)
	}
}

// sendDatagram succeeds whether or not anybody receives the message.
func (q *queuePair) sendDatagram(m *message) status {
	fabric, to := q.device.fabric, m.wr.UD()
	r := q.device.routes.items[to.AHNum]
	switch {
	case r == nil || r.domain != q.domain:
		return abi.WCStatusLocQPOpErr
	case m.length > portMTU:
		return success
	}
	m.header, m.sourceQPN = fabric.header[:], q.number
	r.writeHeader(&fabric.header, m.length)
	q.device.countSent(traffic{1, m.length})
	if !r.dest.IsMulticast() {
		if d := r.device(); d != nil {
			d.qps.items[to.RemoteQPN].receiveDatagram(m)
		}
		return success
	}
	for _, d := range fabric.devices {
		if to.RemoteQPN == multicastQPN && fabric.connected(q.device, d) {
			for _, member := range d.groups[r.dest] {
				member.receiveDatagram(m)
			}
		}
	}
	return success
}

// receiveDatagram drops m if q is nil or cannot take it.
func (q *queuePair) receiveDatagram(m *message) {
	if q == nil || q.transport != abi.QPTUD || !q.receiving() || q.attr.QKey != m.wr.UD().RemoteQKey {
		return
	}
	q.device.countReceived(traffic{1, m.length})
	if q.recvs.ring.count() == 0 {
		return
	}
	if wqe, _ := split[abi.RxeRecvWQE](q.recvs.ring.head()); wqe.DMA.Length >= datagramHeaderSize+m.length {
		q.receive(m)
	} else if q.shared != nil { // a receive of the queue pair's own would be kept for the next datagram
		q.completeRecv(abi.WC{Status: abi.WCStatusRemInvReqErr}, m)
	}
}

// writeHeader writes the IPv6 header of a datagram, or its IPv4 header after 20 zeros.
func (r *route) writeHeader(header *[datagramHeaderSize]byte, payload uint32) {
	const (
		ipv4Size    = 20
		udp         = 17
		overhead    = 8 + 12 + 8 + 4 // UDP, base and datagram transport headers, and the checksum
		noFragments = 0x40
	)
	be, length := binary.BigEndian, uint16(overhead+(payload+3)&^3)
	source, dest := r.source.As16(), r.dest.As16()
	clear(header[:])
	if !r.source.Is4() {
		be.PutUint32(header[:], 6<<28|uint32(r.grh.TrafficClass)<<20|r.grh.FlowLabel&0xfffff)
		be.PutUint16(header[4:], length)
		header[6], header[7] = udp, r.grh.HopLimit
		copy(header[8:], source[:])
		copy(header[24:], dest[:])
		return
	}
	ip := header[datagramHeaderSize-ipv4Size:]
	ip[0], ip[1], ip[6], ip[8], ip[9] = 4<<4|ipv4Size/4, r.grh.TrafficClass, noFragments, r.grh.HopLimit, udp
	be.PutUint16(ip[2:], ipv4Size+length)
	copy(ip[12:], source[12:])
	copy(ip[16:], dest[12:])
	var sum uint32
	for i := 0; i < ipv4Size; i += 2 {
		sum += uint32(be.Uint16(ip[i:]))
	}
	sum = sum>>16 + sum&0xffff
	be.PutUint16(ip[10:], ^uint16(sum+sum>>16))
}
