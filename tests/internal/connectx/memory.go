package connectx

import (
	"sync/atomic"
	"unsafe"
)

// dma returns guest memory, or reports misuse and returns nil if it is not all RAM.
func (d *device) dma(address, size uint64) []byte {
	memory := d.pci.DMA(address, size)
	if memory == nil {
		d.Misusef("DMA of %d bytes at %#x is outside RAM", size, address)
	}
	return memory
}

// descriptor is dma for small, word-aligned structures. In place of bad memory it returns zeros.
func (d *device) descriptor(address, size uint64) []byte {
	if address%4 != 0 {
		d.Misusef("the descriptor at %#x is not aligned", address)
	} else if b := d.dma(address, size); b != nil {
		return b
	}
	return make([]byte, size)
}

func word(b []byte) *uint32 { return (*uint32)(unsafe.Pointer(&b[:4][0])) }

// record reads a word of a doorbell record in one access, as the guest may be changing it.
func (d *device) record(address uint64) uint32 {
	var b [4]byte
	native.PutUint32(b[:], atomic.LoadUint32(word(d.descriptor(address, 4))))
	return be.Uint32(b[:])
}

// publish copies an entry to the guest, writing last the word that holds the ownership bit.
func publish(to, entry []byte) {
	last := len(entry) - 4
	copy(to, entry[:last])
	atomic.StoreUint32(word(to[last:]), native.Uint32(entry[last:]))
}

// A buffer is the memory of a queue, given as a list of pages.
type buffer struct {
	pages        []uint64
	shift, start uint64
}

// newBuffer takes the page size relative to 4 KiB and the start in 64ths of a
// page, as contexts give them. It fails unless the pages hold size bytes.
func newBuffer(pages []uint64, logPage, start, size uint64) (buffer, bool) {
	b := buffer{pages: pages, shift: logPage + 12, start: start << (logPage + 6)}
	return b, size == 0 || (b.start+size-1)>>b.shift < uint64(len(pages))
}

// entry returns an entry of a queue. The offset lies within the size given to newBuffer.
func (d *device) entry(b buffer, offset, size uint64) []byte {
	offset += b.start
	return d.descriptor(b.pages[offset>>b.shift]+offset&(1<<b.shift-1), size)
}

// A scatter list is memory in pieces, none of them empty.
type scatter [][]byte

// add appends a piece, or lengthens the last one if the new piece follows it in RAM.
func (s scatter) add(piece []byte) scatter {
	if len(piece) == 0 {
		return s
	}
	if len(s) > 0 {
		last := s[len(s)-1]
		if n := len(last); cap(last)-n >= len(piece) && &last[:n+1][n] == &piece[0] {
			s[len(s)-1] = last[:n+len(piece)]
			return s
		}
	}
	return append(s, piece)
}

func (s scatter) size() (n uint64) {
	for _, piece := range s {
		n += uint64(len(piece))
	}
	return n
}

// fill copies from into s, which is at least as large. The last 8 bytes land
// last, because programs poll the end of a message and copy keeps no order.
func (s scatter) fill(from scatter) {
	const tail = 8
	var to []byte
	left := from.size()
	for _, piece := range from {
		for len(piece) > 0 {
			if len(to) == 0 {
				to, s = s[0], s[1:]
			}
			limit := uint64(len(piece))
			if left > tail {
				limit = min(limit, left-tail)
			}
			n := copy(to, piece[:limit])
			to, piece, left = to[n:], piece[n:], left-uint64(n)
		}
	}
}

// bytes returns a copy in one piece.
func (s scatter) bytes() []byte {
	b := make([]byte, s.size())
	scatter{b}.fill(s)
	return b
}
