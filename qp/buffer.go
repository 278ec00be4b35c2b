package qp

import (
	"fmt"

	"github.com/pureverbs/pureverbs/internal/engine/bufpool"
	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/lease"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// A Buffer is registered memory from one of the library's pools. Operations on its Bytes, or on a part of them, make no
// copy. The peer cannot reach a Buffer. Copies of a Buffer value refer to the same memory.
type Buffer struct {
	_ struct{}

	// Bytes has the length that was asked for, and holds whatever its last user left there.
	Bytes []byte

	whole work.SGE
	lease lease.Lease[*bufpool.Buffer]
}

var bufferLeases lease.Pool[*bufpool.Buffer]

// Buffer returns a registered buffer of size bytes, from 1 byte to 1 GiB. The buffer works with this connection, and with
// the other connections of its Domain. Buffer never waits: the pool grows as needed, in sizes that are powers of two. The
// pool keeps its memory until the Domain is closed, or the connection if it has no Domain.
func (c *Conn) Buffer(size int) (Buffer, error) { return lend(c.conn.Domain(), size) }

// Buffer is like Conn.Buffer. The buffer works with all of the domain's connections.
func (d *Domain) Buffer(size int) (Buffer, error) { return lend(d.domain, size) }

func lend(d *session.Domain, size int) (Buffer, error) {
	b, err := d.Lend(size)
	if err != nil {
		return Buffer{}, fmt.Errorf("get a buffer: %w", err)
	}
	return Buffer{Bytes: b.Bytes[:size:size], whole: b.SGE(size), lease: bufferLeases.Grant(b)}, nil
}

// Slice returns the SGE for Bytes[from:to], for use with Do and Start. If the bounds lie outside the buffer, it returns an
// SGE that every request refuses.
func (b Buffer) Slice(from, to int) work.SGE {
	if from < 0 || to < from || uint64(to) > uint64(b.whole.Len) {
		return work.SGE{Len: provider.BadSliceLen}
	}
	return work.SGE{Addr: b.whole.Addr + uint64(from), Len: uint32(to - from), Key: b.whole.Key}
}

// Release returns the buffer to its pool. No operation may still be using the buffer. A second call does nothing.
func (b Buffer) Release() {
	if buffer, held := b.lease.End(); held {
		buffer.Release()
	}
}
