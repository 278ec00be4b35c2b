package connectx

import "github.com/pureverbs/pureverbs/tests/internal/connectx/ifc"

// A UMR request rewrites a key from a send queue. It is how the kernel registers
// memory, and how programs bind and invalidate windows. After the control segment
// come 48 bytes of UMR control, a key context, and a table or a pointer to one.
const (
	umrFlags      = 16
	umrTableSize  = 20
	umrOffsetLow  = 22
	umrMask       = 24
	umrOffsetHigh = 32
	umrContext    = 64
	umrTable      = 128

	umrInline     = 0x80
	umrMustBeUsed = 0x40
	umrMustBeFree = 0x20
	umrHasOffset  = 0x10
	umrSameQP     = 0x08
	umrReserved   = 0x07
)

// umrFields holds the fields that each bit of the mask replaces.
var umrFields = [64][]ifc.Field{
	0: {ifc.MKCLen, ifc.MKCLength64}, 1: {ifc.MKCLogPageSize}, 6: {ifc.MKCStartAddr}, 7: {ifc.MKCPD},
	8: {ifc.MKCEnRinval}, 13: {ifc.MKCMkey70}, 14: {ifc.MKCQPN},
	17: {localRead}, 18: {localWrite}, 19: {remoteRead}, 20: {remoteWrite}, 21: {remoteAtomic},
	23: {ifc.MKCSmallFenceOnRDMAReadResponse}, 29: {ifc.MKCFree},
	25: {ifc.MKCRelaxedOrderingWrite}, 47: {ifc.MKCRelaxedOrderingRead},
}

func umrTableBytes(w wqe) uint64 { return octword * uint64(be.Uint16(w[umrTableSize:])) }

// checkUMR returns what is malformed in a UMR request, or "".
func checkUMR(w wqe) string {
	if w[umrFlags]&umrReserved != 0 || !zero(w[umrFlags+1:umrTableSize]) || !zero(w[umrOffsetHigh+4:umrContext]) {
		return "reserved bits of the UMR control segment are set"
	}
	for i, fields := range umrFields {
		if fields == nil && be.Uint64(w[umrMask:])>>i&1 != 0 {
			return "the UMR mask names a field that the device does not have"
		}
	}
	switch size := umrTableBytes(w); {
	case size%blockSize != 0:
		return "the UMR table is not a multiple of 64 bytes"
	case w[umrFlags]&umrInline == 0:
		return checkData(w[umrTable:], false)
	case size != uint64(len(w)-umrTable):
		return "the inline UMR table is not as long as the rest of the WQE"
	}
	return ""
}

func (d *device) umr(q *qp, w wqe) syndrome {
	m := d.mkeys[uint64(w.immediate()>>8)]
	if m == nil || !m.allowsUMR(q, w[umrFlags]) {
		return bindError
	}
	if s := d.updateTable(q, m, w); s != success {
		return s
	}
	for i, fields := range umrFields {
		for _, f := range fields {
			if be.Uint64(w[umrMask:])>>i&1 != 0 {
				f.Set(m.context, f.Get(w[umrContext:]))
			}
		}
	}
	return success
}

func (m *mkey) allowsUMR(q *qp, flags byte) bool {
	free := m.get(ifc.MKCFree) != 0
	switch {
	case m.get(ifc.MKCUMREn) == 0:
	case q.service != serviceUMR && m.get(ifc.MKCPD) != q.get(ifc.QPCPD):
	case flags&umrMustBeFree != 0 && !free:
	case flags&umrMustBeUsed != 0 && free:
	case flags&umrSameQP != 0 && m.get(ifc.MKCQPN) != q.number:
	default:
		return true
	}
	return false
}

func (d *device) updateTable(q *qp, m *mkey, w wqe) syndrome {
	size, offset, table := umrTableBytes(w), uint64(0), []byte(w[umrTable:])
	if size == 0 {
		return success
	}
	if w[umrFlags]&umrInline == 0 {
		list, s := d.gather(q, table, localRead)
		if s != success {
			return s
		} else if list.size() > size {
			return localLength
		}
		table = list.bytes()
	}
	if w[umrFlags]&umrHasOffset != 0 {
		offset = octword * (uint64(be.Uint32(w[umrOffsetHigh:]))<<16 | uint64(be.Uint16(w[umrOffsetLow:])))
	}
	if offset >= m.capacity {
		return bindError
	}
	end := min(offset+uint64(len(table)), m.capacity) // the padding may run past the key's table
	if have := uint64(len(m.table)); end > have {
		m.table = append(m.table, make([]byte, end-have)...)
	}
	copy(m.table[offset:end], table)
	return success
}
