package connectx

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/pureverbs/pureverbs/tests/internal/connectx/control"
	"github.com/pureverbs/pureverbs/tests/internal/connectx/ifc"
)

func (g gid) addr() netip.Addr { return netip.AddrFrom16(g).Unmap() }

// path describes a connected QP for package control.
func (q *qp) path() control.Path {
	p, _ := q.packet() // a path that leads nowhere is still worth seeing
	path := control.Path{
		Card: q.card.index, QPN: uint32(q.number), RemoteQPN: uint32(p.qpn),
		SourceIndex: int(q.get(ifc.QPCPrimaryAddressPathSrcAddrIndex)), Source: p.from.gid.addr(),
		DestinationLID: p.toLID, RoCEv2: p.from.routable, PKey: p.pkey, VLAN: p.from.vlan,
		TrafficClass: uint8(q.get(ifc.QPCPrimaryAddressPathTClass)), DSCP: uint8(q.get(ifc.QPCPrimaryAddressPathDSCP)),
		HopLimit: uint8(q.get(ifc.QPCPrimaryAddressPathHopLimit)), FlowLabel: uint32(q.get(ifc.QPCPrimaryAddressPathFlowLabel)),
		MTU: 128 << q.get(ifc.QPCMTU), AckTimeout: q.ackTimeout(), RetryCount: int(q.get(ifc.QPCRetryCount)),
	}
	if p.global {
		path.Destination = p.to.addr()
	}
	if q.card.infiniBand() {
		path.ServiceLevel = p.level
	} else {
		path.Priority = p.level
	}
	return path
}

// keptPaths bounds the memory of a run in which no test takes the paths.
const keptPaths = 10000

// notePath records a QP when it is ready to receive, and completes that record when it is ready to send.
func (f *fabric) notePath(q *qp) {
	if q.state() == stateReadyToSend {
		for i, path := range slices.Backward(f.paths) {
			if path.QPN == uint32(q.number) {
				f.paths[i] = q.path()
				return
			}
		}
	}
	if len(f.paths) == 2*keptPaths {
		f.paths = slices.Delete(f.paths, 0, keptPaths)
	}
	f.paths = append(f.paths, q.path())
}

// regions leaves out windows, the kernel's keys for all memory, and those in its cache.
func (f *fabric) regions() (list []control.Region) {
	for _, card := range f.cards {
		for index, m := range card.mkeys {
			if m.mode() == modePages && m.get(ifc.MKCFree) == 0 {
				list = append(list, control.Region{
					Card: card.index, Key: uint32(index<<8 | m.get(ifc.MKCMkey70)),
					Address: m.get(ifc.MKCStartAddr), Length: m.get(ifc.MKCLen),
					RemoteWrite: m.get(remoteWrite) != 0, RelaxedOrdering: m.get(ifc.MKCRelaxedOrderingWrite) != 0,
				})
			}
		}
	}
	slices.SortFunc(list, func(a, b control.Region) int { return cmp.Compare(a.Key, b.Key) })
	return list
}
