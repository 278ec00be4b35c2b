package sim

import (
	"math"

	"github.com/pureverbs/pureverbs/abi"
)

// The limits of Linux's rxe_param.h.
const (
	maxObjects      = 1 << 20
	maxWR           = 1 << 20
	maxSGE          = 32
	maxSRQSGE       = 27
	maxInline       = 512
	maxCQE          = 1<<15 - 1
	maxAH           = 1<<15 - 1
	maxReads        = 128
	maxGroups       = 8192
	maxGroupMembers = 56
	maxMessage      = 1 << 31
	maxTimeout      = 31
	firstQP         = 16
	firstSRQ        = 0x20001
	firstWindow     = maxObjects/2 + 1
	gidTableLen     = 1024

	pageSize    = 4096
	portMTU     = 4096
	wordSize    = 8
	compVectors = 1
)

func (d *Device) attributes() abi.ExQueryDeviceResp {
	const capabilities = abi.DeviceBadPKeyCntr | abi.DeviceBadQKeyCntr | abi.DeviceAutoPathMig | abi.DeviceChangePhyPort |
		abi.DeviceUDAVPortEnforce | abi.DevicePortActiveEvent | abi.DeviceSysImageGUID | abi.DeviceRCRNRNAKGen |
		abi.DeviceSRQResize | abi.DeviceMemMgtExtensions | abi.DeviceMemWindow | abi.DeviceMemWindowType2B |
		abi.DeviceFlushGlobal | abi.DeviceFlushPersistent | abi.DeviceAtomicWrite
	return abi.ExQueryDeviceResp{
		Base: abi.QueryDeviceResp{
			NodeGUID: abi.ToBE64(d.guid), SysImageGUID: abi.ToBE64(d.guid), VendorID: 0xffffff,
			DeviceCapFlags: capabilities & math.MaxUint32, AtomicCap: abi.AtomicHCA,
			MaxMRSize: math.MaxUint64, PageSizeCap: 0xfffff000, MaxMR: firstWindow - 2, MaxMW: maxObjects - firstWindow,
			MaxQP: maxObjects - firstQP, MaxQPWR: maxWR, MaxSGE: maxSGE, MaxSGERd: maxSGE,
			MaxCQ: maxObjects, MaxCQE: maxCQE, MaxPD: maxObjects, MaxAH: maxAH,
			MaxQPRdAtom: maxReads, MaxQPInitRdAtom: maxReads, MaxResRdAtom: 0x3f000,
			MaxMcastGrp: maxGroups, MaxMcastQPAttach: maxGroupMembers, MaxTotalMcastQPAttach: maxGroups * maxGroupMembers,
			MaxSRQ: maxObjects - firstSRQ, MaxSRQWR: maxWR, MaxSRQSGE: maxSRQSGE,
			MaxPKeys: 64, LocalCAAckDelay: 15, PhysPortCnt: 1,
		},
		ResponseLength: sizeOf[abi.ExQueryDeviceResp](), DeviceCapFlagsEx: capabilities,
	}
}

var portAttributes = abi.QueryPortResp{
	State: abi.PortStateActive, PhysState: abi.PortPhysStateLinkUp, LinkLayer: abi.LinkLayerEthernet,
	MaxMTU: abi.MTU4096, ActiveMTU: abi.MTU4096, MaxMsgSz: maxMessage, GIDTblLen: gidTableLen, PKeyTblLen: 1,
	MaxVLNum: 1, ActiveWidth: 1, ActiveSpeed: 1, Flags: abi.QPFGRHRequired,
}

// A pool gives objects numbers from a range. Like the kernel it goes round the
// range, so that a stale number finds nothing.
type pool[T any] struct {
	items             map[uint32]*T
	first, last, next uint32
	lowestFirst       bool
}

func newPool[T any](first, last uint32) pool[T] {
	return pool[T]{items: map[uint32]*T{}, first: first, last: last, next: first}
}

// add returns the number of item, or false if the pool is full.
func (p *pool[T]) add(item *T) (uint32, bool) {
	if p.lowestFirst {
		p.next = p.first
	}
	for uint32(len(p.items)) <= p.last-p.first {
		number := p.next
		p.next++
		if p.next > p.last {
			p.next = p.first
		}
		if p.items[number] == nil {
			p.items[number] = item
			return number, true
		}
	}
	return 0, false
}
