package uverbs

import (
	"fmt"
	"strings"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
)

// Access is a set of rights to a memory region. With no rights, the region can only be the source of this side's
// sends and writes.
type Access uint32

const (
	// LocalWrite lets this side's receives, reads and atomics put their results into the region.
	LocalWrite Access = abi.AccessLocalWrite
	// RemoteWrite lets peers write to the region. It implies LocalWrite.
	RemoteWrite Access = abi.AccessRemoteWrite
	// RemoteRead lets peers read the region.
	RemoteRead Access = abi.AccessRemoteRead
	// RemoteAtomic lets peers use fetch-add and compare-swap on the region. It implies LocalWrite.
	RemoteAtomic Access = abi.AccessRemoteAtomic
	// RemoteFlush lets peers use work.OpFlush.
	RemoteFlush Access = abi.AccessFlushGlobal
	// RemotePersist lets peers flush with work.Persistent. The memory must be persistent.
	RemotePersist Access = abi.AccessFlushPersistent
	// BindWindows lets memory windows be bound to the region.
	BindWindows Access = abi.AccessMWBind
	// OnDemand has the device fault pages in when it needs them, so that none counts against the limit on locked
	// memory. It needs Features.OnDemandPaging.
	OnDemand Access = abi.AccessOnDemand
	// RelaxedOrdering lets the bus reorder the device's writes to the region, which is faster on some machines. The
	// program may then read the data only after a completion, and must not poll the region for a flag. A device
	// that lacks the feature ignores this right.
	RelaxedOrdering Access = abi.AccessRelaxedOrdering

	remoteAccess = RemoteWrite | RemoteRead | RemoteAtomic | RemoteFlush | RemotePersist
	knownAccess  = LocalWrite | remoteAccess | BindWindows | OnDemand | RelaxedOrdering
)

var accessNames = map[Access]string{
	LocalWrite: "LocalWrite", RemoteWrite: "RemoteWrite", RemoteRead: "RemoteRead", RemoteAtomic: "RemoteAtomic",
	RemoteFlush: "RemoteFlush", RemotePersist: "RemotePersist", BindWindows: "BindWindows", OnDemand: "OnDemand", RelaxedOrdering: "RelaxedOrdering",
}

// String returns the rights as they are written in Go, or "0".
func (a Access) String() string {
	var names []string
	for bit := Access(1); bit != 0; bit <<= 1 {
		if a&bit&knownAccess != 0 {
			names = append(names, accessNames[bit])
		}
	}
	if unknown := a &^ knownAccess; unknown != 0 {
		names = append(names, fmt.Sprintf("%#x", uint32(unknown)))
	}
	if names == nil {
		return "0"
	}
	return strings.Join(names, "|")
}

// regionAccess checks the rights of a region, and adds the implied ones.
func (d *Device) regionAccess(access Access) (Access, error) {
	switch {
	case access&^knownAccess != 0:
		return 0, fault.Invalid("access %v has unknown flags", access)
	case access&RemoteRead != 0 && !d.features.Reads:
		return 0, fault.Unsupported("the device has no RDMA reads (see Features.Reads); leave RemoteRead out")
	case access&RemoteWrite != 0 && !d.features.Writes:
		return 0, fault.Unsupported("the device has no RDMA writes (see Features.Writes); leave RemoteWrite out")
	case access&RemoteAtomic != 0 && !d.features.Atomics && !d.features.Ordered: // with RC, drivers take the flag regardless
		return 0, fault.Unsupported("the device has no atomics (see Features.Atomics); leave RemoteAtomic out")
	case access&OnDemand != 0 && !d.features.OnDemandPaging:
		return 0, fault.Unsupported("the device has no on-demand paging (see Features.OnDemandPaging); leave OnDemand out")
	case access&(RemoteFlush|RemotePersist) != 0 && !d.features.Flush:
		return 0, fault.Unsupported("the device cannot flush (see Features.Flush); leave RemoteFlush and RemotePersist out")
	case access&BindWindows != 0 && !d.features.Windows:
		return 0, errNoWindows
	}
	if access&(RemoteWrite|RemoteAtomic) != 0 {
		access |= LocalWrite
	}
	if !d.kernel.OptionalAccess {
		access &^= RelaxedOrdering
	}
	return access, nil
}
