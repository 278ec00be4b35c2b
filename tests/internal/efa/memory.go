package efa

import "github.com/pureverbs/pureverbs/tests/internal/pci"

// Permissions of a region.
const (
	localWrite  = 1
	remoteWrite = 2
	remoteRead  = 4
)

const keyMask = 1<<24 - 1

type region struct {
	pd           uint16
	access       byte
	iova, length uint64
	pageBytes    uint64
	pages        []uint64
}

func (d *device) register(c []byte) ([]byte, verdict) {
	r := &region{pd: le.Uint16(c[4:]), length: le.Uint64(c[40:]), pageBytes: 1 << (c[48] & 31), access: c[49], iova: le.Uint64(c[56:])}
	// The driver leaves the command's count of pages at 0.
	n := (r.iova%r.pageBytes + r.length + r.pageBytes - 1) / r.pageBytes
	if d.pds[r.pd] == nil || r.pageBytes < page || n > maxPages {
		return nil, illegal
	}
	if len(d.regions) == maxRegions {
		return nil, exhausted
	}
	r.pages = d.pageList(c, n)
	if uint64(len(r.pages)) != n {
		return nil, illegal
	}
	for taken := true; taken; taken = d.regions[d.lastKey] != nil {
		d.lastKey = (d.lastKey + 1) & keyMask
	}
	d.regions[d.lastKey] = r
	return pack([2]uint32{d.lastKey, d.lastKey}), done
}

// pageList reads up to n addresses, which are in the command itself, in one list, or in a chain of lists.
func (d *device) pageList(c []byte, n uint64) (pages []uint64) {
	const listed, chained = 2, 4
	const linkBytes = 12 // a length of 4 bytes and an address of 8
	add := func(list []byte) {
		for ; len(list) >= 8 && uint64(len(pages)) < n; list = list[8:] {
			pages = append(pages, le.Uint64(list))
		}
	}
	follow := func(link []byte) []byte { return d.dma(le.Uint64(link[4:]), uint64(le.Uint32(link))) }
	switch link := c[8:][:linkBytes]; {
	case c[3]&chained != 0: // each chunk lists the pages that hold the list
		for le.Uint32(link) > linkBytes {
			chunk := follow(link)
			end := len(chunk) - linkBytes
			for at := 0; at < end; at += 8 {
				add(d.dma(le.Uint64(chunk[at:]), page))
			}
			link = chunk[end:]
		}
	case c[3]&listed != 0:
		add(follow(link))
	default:
		add(c[8:40])
	}
	return pages
}

// A span is a scatter-gather element, or the remote end of a read or write.
type span struct {
	address uint64
	length  uint32
	key     uint32
}

func (s span) part(offset, length uint32) span {
	return span{s.address + uint64(offset), length, s.key}
}

func total(spans []span) (n uint64) {
	for _, s := range spans {
		n += uint64(s.length)
	}
	return n
}

// allows says whether the QP may touch the spans. An empty span needs a good key too.
func (q *qp) allows(access byte, spans ...span) bool {
	for _, s := range spans {
		r := q.device.regions[s.key]
		if r == nil || r.pd != q.pd || r.access&access != access {
			return false
		}
		if at := s.address - r.iova; at > r.length || uint64(s.length) > r.length-at {
			return false
		}
	}
	return true
}

// walk visits the guest memory behind spans that are allowed.
func (d *device) walk(spans []span, visit func([]byte)) {
	for _, s := range spans {
		r := d.regions[s.key]
		at := s.address - r.iova + r.iova%r.pageBytes
		for left := uint64(s.length); left > 0; {
			n := min(left, r.pageBytes-at%r.pageBytes)
			visit(d.dma(r.pages[at/r.pageBytes]+at%r.pageBytes, n))
			at, left = at+n, left-n
		}
	}
}

func (d *device) gather(spans ...span) (data []byte) {
	d.walk(spans, func(b []byte) { data = append(data, b...) })
	if d.corruption.Strikes(uint64(len(data))) {
		return pci.Corrupted(data)
	}
	return data
}

// scatter stores data, leaving the first skip bytes of the spans alone.
func (d *device) scatter(data []byte, skip int, spans ...span) {
	d.walk(spans, func(b []byte) {
		n := min(skip, len(b))
		skip -= n
		data = data[copy(b[n:], data):]
	})
}
