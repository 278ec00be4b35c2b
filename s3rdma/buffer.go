package s3rdma

import (
	"errors"
	"fmt"
	"math"
	"sync"
	"sync/atomic"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A Buffer is a client's registered memory, which servers can read and write. It is safe for concurrent use.
type Buffer struct {
	region   *region
	from, to int
	// receiving is set from the start of a GET until its body is closed.
	receiving atomic.Bool
}

// A region is the registration that a buffer and its slices share.
type region struct {
	client *Client
	memory []byte

	mu sync.Mutex
	mr *uverbs.MR // nil if there is no token
}

const clientAccess = uverbs.RemoteRead | uverbs.RemoteWrite

// Register makes buf a Buffer. It must be shorter than 4 GiB, which is the most that a token can state, and stays
// locked in memory until the Buffer is closed. A client that cannot use RDMA returns a Buffer without a token, whose
// requests use HTTP alone.
func (c *Client) Register(buf []byte) (*Buffer, error) {
	if size := uint64(len(buf)); size > math.MaxUint32 {
		return nil, fault.Exceeded("Len", size, uint64(math.MaxUint32), "s3rdma: the buffer has %d bytes, but must be shorter than 4 GiB; register it in parts", size)
	}
	r := &region{client: c, memory: buf}
	if c.adapter.pd != nil && len(buf) > 0 {
		var err error
		r.mr, err = c.adapter.pd.Register(buf, clientAccess)
		if err != nil {
			return nil, fmt.Errorf("s3rdma: %w", err)
		}
	}
	return &Buffer{region: r, to: len(buf)}, nil
}

// Bytes returns the buffer's memory.
func (b *Buffer) Bytes() []byte { return b.region.memory[b.from:b.to:b.to] }

// Slice returns bytes from to to-1 of the buffer, such as one part of a multipart upload. It shares the
// buffer's key, and closing either closes both. Slice panics on the bounds that slicing Bytes would.
func (b *Buffer) Slice(from, to int) *Buffer {
	size := len(b.Bytes()[from:to])
	return &Buffer{region: b.region, from: b.from + from, to: b.from + from + size}
}

// Token returns the buffer's token, for a program that sets TokenHeader itself. It returns the zero Token if the buffer
// is empty or closed, or if its client cannot use RDMA.
//
// The token changes when a Transport gives up on a request, so that no late write of that request can land.
func (b *Buffer) Token() Token {
	r := b.region
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.mr == nil || b.from == b.to || r.client.closed.Load() {
		return Token{}
	}
	target := &r.client.target
	return Token{Remote: r.mr.Remote().Slice(b.from, b.to), Target: target.QPN, GID: target.GID.WithZone(""), LID: target.LID}
}

// Close revokes the buffer's key. Once it returns, no server can reach the memory.
func (b *Buffer) Close() error {
	r := b.region
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.deregister()
}

func (r *region) deregister() error {
	mr := r.mr
	if mr == nil {
		return nil
	}
	r.mr = nil
	return mr.Close()
}

// revoke replaces a key that a server may still be using. If the memory cannot be registered again, later requests use
// HTTP alone.
func (r *region) revoke(key uint32) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.mr == nil || r.mr.Remote().Key != key {
		return nil
	}
	// The new key is made first, so that it differs from the old. That fails if the limit on locked memory has no room for both.
	next, _ := r.client.adapter.pd.Register(r.memory, clientAccess)
	err := r.deregister()
	if next == nil {
		next, _ = r.client.adapter.pd.Register(r.memory, clientAccess)
	}
	if next != nil && next.Remote().Key == key {
		return errors.Join(err, next.Close())
	}
	r.mr = next
	return err
}
