package sim

import (
	"encoding/binary"
	"net/netip"
	"slices"
	"syscall"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/kernel"
)

// Linux's defaults for ip_local_port_range and rdma_ucm.max_backlog.
const (
	firstFreePort, lastFreePort = 32768, 60999

	maxBacklog = 1024
)

// onDevice reports whether the identifier is tied to the device, which a wildcard is not.
func (id *cmID) onDevice() bool { return id.local.Addr.IsValid() && !id.local.Addr.IsUnspecified() }

func (id *cmID) setOption(option abi.UCMSetOption, value []byte) error {
	switch {
	case option.Level == abi.OptionIB && option.Optname == abi.OptionIBPath:
		return id.setPath(value)
	case option.Level == abi.OptionID && option.Optname == abi.OptionIDTOS && len(value) == 1:
		id.path.TrafficClass = value[0]
		return nil
	case option.Level != abi.OptionID || option.Optname != abi.OptionIDAFOnly:
		return syscall.ENOSYS
	case option.Optlen != sizeOf[int32]() || id.state > cmBound:
		return syscall.EINVAL
	}
	id.oneFamily = decode[int32](value) != 0
	return nil
}

func lacksScope(a kernel.SockAddr) bool {
	return a.Addr.Is6() && a.Addr.IsLinkLocalUnicast() && a.Scope == 0
}

func (id *cmID) bind(local kernel.SockAddr) error {
	d := id.file.device
	switch {
	case id.state != cmIdle || !local.Addr.IsValid() || lacksScope(local):
		return syscall.EINVAL
	case local.Addr.IsUnspecified():
	case !slices.Contains(d.gids[:], local.Addr):
		return syscall.EADDRNOTAVAIL
	case !d.hasManager() || local.Scope != 0 && local.Scope != ifindex:
		return syscall.ENODEV
	}
	if local.Port == 0 {
		local.Port = d.cm.freePort()
		if local.Port == 0 {
			return syscall.EADDRNOTAVAIL
		}
	}
	id.oneFamily = id.oneFamily || local.Addr.Is4()
	for _, other := range d.cm.bound[local.Port] {
		switch taken := other.local.Addr; {
		case id.oneFamily && other.oneFamily && taken.Is4() != local.Addr.Is4():
		case taken.IsUnspecified() || local.Addr.IsUnspecified():
			return syscall.EADDRNOTAVAIL
		case taken == local.Addr:
			return syscall.EADDRINUSE
		}
	}
	id.local, id.state = local, cmBound
	d.cm.bound[local.Port] = append(d.cm.bound[local.Port], id)
	return nil
}

// freePort returns 0 if there is none.
func (m *manager) freePort() uint16 {
	for range lastFreePort - firstFreePort + 1 {
		m.lastPort++
		if m.lastPort < firstFreePort || m.lastPort > lastFreePort {
			m.lastPort = firstFreePort
		}
		if len(m.bound[m.lastPort]) == 0 {
			return m.lastPort
		}
	}
	return 0
}

func (id *cmID) listen(backlog int) error {
	if id.state != cmBound {
		return syscall.EINVAL
	}
	if backlog <= 0 || backlog > maxBacklog {
		backlog = maxBacklog
	}
	id.state, id.backlog = cmListening, backlog
	return nil
}

// listener returns who takes requests for addr, or else the reason for rejecting
// them. Linux reports no listener only if no address of the device has one on that port.
func (m *manager) listener(addr kernel.SockAddr) (listener *cmID, reason int32) {
	reason = kernel.RejectNoListener
	for _, id := range m.bound[addr.Port] {
		if id.state != cmListening {
			continue
		}
		own := id.local.Addr
		if own == addr.Addr || own.IsUnspecified() && (!id.oneFamily || own.Is4() == addr.Addr.Is4()) {
			return id, 0
		}
		reason = kernel.RejectByProgram
	}
	return nil, reason
}

// resolveAddr succeeds across a partition, as it does while the neighbour is cached.
func (id *cmID) resolveAddr(local, remote kernel.SockAddr) error {
	if id.state == cmIdle {
		if !local.Addr.IsValid() {
			local = kernel.SockAddr{Addr: netip.IPv6Unspecified(), Scope: remote.Scope}
			if remote.Addr.Is4() {
				local.Addr = netip.IPv4Unspecified()
			}
		}
		if err := id.bind(local); err != nil {
			return err
		}
	}
	if id.state != cmBound || !remote.Addr.IsValid() || id.local.Addr.Is4() != remote.Addr.Is4() {
		return syscall.EINVAL
	}
	d := id.file.device
	switch source := d.sourceFor(remote.Addr); {
	case !source.IsValid() || remote.Addr.IsMulticast() || lacksScope(remote) || remote.Scope != 0 && remote.Scope != ifindex:
		id.raise(abi.CMEventAddrError, -int32(syscall.ENETUNREACH), nil)
	case !d.hasManager():
		id.raise(abi.CMEventAddrError, -int32(syscall.ENODEV), nil)
	default:
		if !id.onDevice() {
			id.local.Addr = source
		}
		id.remote, id.state = remote, cmAddrResolved
		id.raise(abi.CMEventAddrResolved, 0, nil)
	}
	return nil
}

func (id *cmID) resolveRoute() error {
	const hopLimit = 64
	return id.takePath(abi.PathRec{MTU: abi.MTU4096, PKey: abi.ToBE16(0xffff), HopLimit: hopLimit, TrafficClass: id.path.TrafficClass})
}

// setPath reads the fields of a PathRecord that show in a queue pair.
func (id *cmID) setPath(value []byte) error {
	const flowOffset, classOffset, levelOffset, mtuOffset = 44, 48, 53, 54
	data := decode[abi.PathRecData](value)
	if data.Flags != abi.PathGMP|abi.PathPrimary|abi.PathBidirectional {
		return syscall.EINVAL
	}
	record := kernel.Bytes(&data.PathRec)
	flow := binary.BigEndian.Uint32(record[flowOffset:])
	return id.takePath(abi.PathRec{
		PKey: abi.ToBE16(0xffff), FlowLabel: abi.ToBE32(flow >> 8 & 0xfffff), HopLimit: uint8(flow),
		TrafficClass: record[classOffset], SL: record[levelOffset] & 0xf, MTU: uint32(record[mtuOffset] & 0x3f),
	})
}

func (id *cmID) takePath(path abi.PathRec) error {
	if id.state != cmAddrResolved {
		return syscall.EINVAL
	}
	id.state, id.path = cmRouteResolved, path
	id.raise(abi.CMEventRouteResolved, 0, nil)
	return nil
}

func (id *cmID) route() abi.UCMQueryRouteResp {
	resp := abi.UCMQueryRouteResp{SrcAddr: id.local.Encode(), DstAddr: id.remote.Encode(), IBRoute: [2]abi.PathRec{id.path}}
	if d := id.file.device; id.onDevice() {
		resp.NodeGUID, resp.IBDevIndex, resp.PortNum = uint64(abi.ToBE64(d.guid)), uint32(d.index), portNumber
	}
	return resp
}
