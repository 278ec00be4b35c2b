package qp

import (
	"fmt"

	"github.com/pureverbs/pureverbs/internal/engine/bufpool"
	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/lease"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// A Buffer is registered memory from a pool of the library's. Calls that are given its Bytes,
// or a part of them, make no copy. The peer cannot reach it. Copies of a Buffer are the same buffer.
type Buffer struct {
	_ struct{}

	// Bytes has the length that was asked for, and holds whatever its last user left there.
	Bytes []byte

	whole work.SGE
	lease lease.Lease[*bufpool.Buffer]
}

var bufferLeases lease.Pool[*bufpool.Buffer]

// Buffer returns a registered buffer of 1 byte to 1 GiB for this connection, and the others of its Domain.
// It never waits. The pool grows as needed, in sizes that are powers of two,
// and keeps its memory until the Domain or a connection without one is closed.
func (c *Conn) Buffer(size int) (Buffer, error) { return lend(c.conn.Domain(), size) }

// Buffer is Conn.Buffer for all the domain's connections.
func (d *Domain) Buffer(size int) (Buffer, error) { return lend(d.domain, size) }

func lend(d *session.Domain, size int) (Buffer, error) {
	b, err := d.Lend(size)
	if err != nil {
		return Buffer{}, fmt.Errorf("get a buffer: %w", err)
	}
	return Buffer{Bytes: b.Bytes[:size:size], whole: b.SGE(size), lease: bufferLeases.Grant(b)}, nil
}

// Slice returns the element for bytes from to to-1, for Do and Start. For bounds outside the buffer it returns one that no request accepts.
func (b Buffer) Slice(from, to int) work.SGE {
	if from < 0 || to < from || uint64(to) > uint64(b.whole.Len) {
		return work.SGE{Len: provider.BadSliceLen}
	}
	return work.SGE{Addr: b.whole.Addr + uint64(from), Len: uint32(to - from), Key: b.whole.Key}
}

// Release puts the buffer back into its pool. No operation may still be using it. It does nothing the second time.
func (b Buffer) Release() {
	if buffer, held := b.lease.End(); held {
		buffer.Release()
	}
}
