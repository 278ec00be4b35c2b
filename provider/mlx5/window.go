package mlx5

import (
	"math/bits"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/token"
	"github.com/pureverbs/pureverbs/work"
)

// A window is a memory key, and a UMR request rewrites the fields of a key that
// its mask selects. After the control segment come three segments of UMR
// control, four of key context and, for a bind, four of translation list.
//
// maxWindow is the most that the one entry of the list can span.
const maxWindow = 1 << 31

// The flags of the UMR control.
const (
	umrCheckQPN  = 1 << 3 // fail unless this queue pair bound the window
	umrHasOffset = 1 << 4
	umrCheckFree = 1 << 5 // fail if the window is bound
	umrInline    = 1 << 7
)

// The mask of the UMR control.
const (
	maskLength = 1 << 0
	maskStart  = 1 << 6
	maskTag    = 1 << 13
	maskQPN    = 1 << 14
	maskRights = 0xf << 18
	maskFree   = 1 << 29

	maskOwnership = maskTag | maskQPN | maskFree
)

// The key context.
const (
	keyFree         = 1 << 6
	keyLocalWrite   = 1 << 3
	keyRemoteRead   = 1 << 4
	keyRemoteWrite  = 1 << 5
	keyRemoteAtomic = 1 << 6
	keyNoQPN        = 0xffffff << 8
)

type (
	invalidateWQE struct {
		control segment
		umr     [3]segment
		key     [4]segment
	}
	bindWQE struct {
		invalidateWQE
		list [4]segment
	}
)

// put frees the window that the control segment names.
func (w *invalidateWQE) put() {
	w.umr = [3]segment{}
	w.key = [4]segment{}
	w.umr[0] = segment{umrInline | umrHasOffset | umrCheckQPN, abi.BE64(bits.ReverseBytes64(maskOwnership))}
	w.key[0].high = abi.BE64(bits.ReverseBytes64(keyFree<<56 | keyNoQPN))
}

// putter returns the function that binds that window to a queue pair, with a new tag, which is a
// key's lowest byte. Like provider.Copier, it is inlined if it is called at once.
func (w *bindWQE) putter() func(qpn uint32, r *work.Send) {
	return func(qpn uint32, r *work.Send) {
		const listSegments = uint64(len(w.list))
		window, binding := &r.Remote, token.Binding(r.Binding)
		// In one assignment, these would each be copied from a temporary.
		w.umr = [3]segment{}
		w.key = [4]segment{}
		w.list = [4]segment{}
		w.umr[0].set((umrInline|umrHasOffset|umrCheckFree)<<56|listSegments<<16, maskOwnership|maskLength|maskStart|maskRights)
		w.key[0].high = swap(uint64(keyRights[binding.Access()%uint32(len(keyRights))])<<40 | uint64(qpn)<<8 | uint64(uint8(window.Key)))
		w.key[1].set(window.Addr, window.Len)
		w.list[0].set(window.Len<<32|uint64(binding.RegionKey()), window.Addr)
	}
}

// keyRights translates each combination of the verbs' four rights.
var keyRights = func() (table [16]uint8) {
	for verbs, key := range map[int]uint8{
		abi.AccessLocalWrite: keyLocalWrite, abi.AccessRemoteRead: keyRemoteRead,
		abi.AccessRemoteWrite: keyRemoteWrite, abi.AccessRemoteAtomic: keyRemoteAtomic,
	} {
		for access := range table {
			if access&verbs != 0 {
				table[access] |= key
			}
		}
	}
	return table
}()
