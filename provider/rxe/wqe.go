package rxe

import (
	"encoding/binary"
	"unsafe"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/internal/token"
	"github.com/pureverbs/pureverbs/work"
)

var opcodes = [16]uint32{
	work.OpSend: abi.WRSend, work.OpSendImm: abi.WRSendWithImm,
	work.OpWrite: abi.WRRDMAWrite, work.OpWriteImm: abi.WRRDMAWriteWithImm, work.OpRead: abi.WRRDMARead,
	work.OpFetchAdd: abi.WRAtomicFetchAndAdd, work.OpCompareSwap: abi.WRAtomicCmpAndSwp,
	work.OpSendInvalidate: abi.WRSendWithInv, work.OpInvalidate: abi.WRLocalInv, work.OpBind: abi.WRBindMW,
	work.OpFlush: abi.WRFlush, work.OpAtomicWrite: abi.WRAtomicWrite,
}

// A head is a WQE's Opcode and SendFlags, which are adjacent.
type head [2]uint32

// heads is indexed by four bits of operation and four of flags.
var heads = func() (table [256]head) {
	sendFlags := provider.FlagTable[uint32](abi.SendSignaled, abi.SendFence, abi.SendSolicited)
	for i := range table {
		table[i] = head{opcodes[i>>4], sendFlags[i&15]}
	}
	return table
}()

func payloadOf(wqe *abi.RxeSendWQE) unsafe.Pointer {
	return unsafe.Add(unsafe.Pointer(wqe), sendWQESize)
}

// sendState is the working state that the kernel keeps in a WQE, from its Status on.
type sendState [sendWQESize - unsafe.Offsetof(abi.RxeSendWQE{}.Status)]byte

// beginSend returns the tagged and cleared WQE of the request that follows seq others.
func (q *QP) beginSend(seq uint32) *abi.RxeSendWQE {
	wqe := (*abi.RxeSendWQE)(unsafe.Add(q.sendRing.slots, uintptr((q.firstIndex+seq)&q.sendRing.mask)*q.sendRing.stride))
	*(*sendState)(unsafe.Pointer(&wqe.Status)) = sendState{}
	wqe.WR.WRID = q.sendTag | uint64(seq&q.sends.SlotMask)
	return wqe
}

// setRemote gives the address twice: the first transmission takes it from IOVA, and retries from the union.
func setRemote(wqe *abi.RxeSendWQE, remote *work.Remote) {
	rdma := (*abi.RxeSendWRRDMA)(unsafe.Pointer(&wqe.WR.WR))
	wqe.IOVA, rdma.RemoteAddr, rdma.RKey = remote.Addr, remote.Addr, remote.Key
}

func setAtomic(wqe *abi.RxeSendWQE, r *work.Send) {
	atomic := (*abi.RxeSendWRAtomic)(unsafe.Pointer(&wqe.WR.WR))
	wqe.IOVA, atomic.RemoteAddr, atomic.RKey = r.Remote.Addr, r.Remote.Addr, r.Remote.Key
	atomic.CompareAdd, atomic.Swap = r.Add, 0
	if r.Op == work.OpCompareSwap {
		atomic.CompareAdd, atomic.Swap = r.Compare, r.Swap
	}
}

func setBind(wqe *abi.RxeSendWQE, r *work.Send, oldKey uint32) {
	mw, binding := (*abi.RxeSendWRMW)(unsafe.Pointer(&wqe.WR.WR)), token.Binding(r.Binding)
	mw.Addr, mw.Length, mw.MRLKey, mw.MWRKey, mw.RKey, mw.Access = r.Remote.Addr, r.Remote.Len, binding.RegionKey(), oldKey, r.Remote.Key, binding.Access()
}

func setFlush(wqe *abi.RxeSendWQE, r *work.Send) {
	placement := uint8(abi.FlushGlobal)
	if r.Flags&work.Persistent != 0 {
		placement = abi.FlushPersistent
	}
	wqe.IOVA = r.Remote.Addr
	*wqe.WR.Flush() = abi.RxeSendWRFlush{RemoteAddr: r.Remote.Addr, Length: uint32(r.Remote.Len), RKey: r.Remote.Key, Type: placement, Level: abi.FlushRange}
}

func setRoute(ud *abi.RxeSendWRUD, route *provider.Vector, dest work.Dest) {
	_, ud.RemoteQPN, ud.RemoteQKey = token.Dest(dest).Fields()
	ud.PKeyIndex, ud.AHNum = 0, binary.NativeEndian.Uint32(route[:])
}

// putSGE copies an element with one store. The kernel's has the same fields.
func putSGE(dst unsafe.Pointer, sge *work.SGE) {
	*(*[sgeSize]byte)(dst) = *(*[unsafe.Sizeof(*sge)]byte)(unsafe.Pointer(sge))
}

// putList writes the elements that are not empty, and returns their number and their bytes.
// The list must not be empty.
func putList(dst unsafe.Pointer, local []work.SGE) (count uint32, length uint64) {
	for sge, left := unsafe.SliceData(local), len(local); ; sge = (*work.SGE)(unsafe.Add(unsafe.Pointer(sge), sgeSize)) {
		if sge.Len != 0 {
			length += uint64(sge.Len)
			putSGE(unsafe.Add(dst, uintptr(count)*sgeSize), sge)
			count++
		}
		left--
		if left == 0 {
			return count, length
		}
	}
}

// setRecv completes a receive whose list is written.
func setRecv(wqe *abi.RxeRecvWQE, tag uint64, count uint32, length uint64) {
	wqe.WRID = tag
	wqe.DMA = abi.RxeDMAInfo{Length: uint32(length), Resid: uint32(length), NumSGE: count}
}
