package transfer

import (
	"fmt"
	"sync"

	"github.com/pureverbs/pureverbs/internal/engine/reactor"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A Batch is any number of reads and writes for one peer, which run in no order and end together. Where two of them
// overlap and one changes the bytes, the result is undefined.
//
// The engine merges consecutive requests that are adjacent in both memories, and cuts large ones into slices. A batch
// takes 32 bytes for each request, and 24 more at each change of segment or direction.
//
// From Submit until the batch has ended, neither side may change the batch's memory, or rely on what it overwrites. A
// batch that fails may have moved any part of its data. Wait, Done and Cancel may be called from any goroutine.
type Batch struct {
	peer *Peer

	// The caller's goroutine builds these, and nobody changes them from Submit until Reset.
	requests      []request
	routes        []route
	bytes         uint64
	reads, writes volume // up to date from Submit on
	notification  []byte
	notifies      bool

	// Only the caller's goroutine uses these.
	current               route // of the last request, unless the batch is sealed
	localSize, remoteSize uint  // of that route's segments
	absorbed              int   // requests that were merged or empty
	sealed                bool
	mistake               error

	// The peer's mu guards the rest.
	state       batchState
	err         error
	index       int    // in the peer's batches
	todo        []span // what is neither in flight nor done
	flights     int
	strikes     int               // for the links that have failed since it last made progress
	lastOldLink uint32            // the peer's newest link when the batch began
	unfenced    bool              // the peer has gone without confirming that its requests can no longer land
	watchers    []*sync.WaitGroup // told when no device touches its memory any more
	then        func(error)       // takes the outcome of a batch that carries out a pull
	ended       reactor.Cond
	done        chan struct{}

	queue      *batchQueue
	prev, next *Batch
}

// A route is the two segments and the direction that consecutive requests share.
type route struct {
	local  *Segment
	remote *RemoteSegment
	read   bool
}

// A request moves length bytes between two offsets of its route's segments.
type request struct {
	local, remote, length uint64
	route                 int
}

// A volume is what a batch has in one direction, with requests counted as the caller added them.
type volume struct{ requests, bytes uint64 }

// attribute credits one direction with all requests that are in neither volume yet.
// It is called where the direction may change, which spares add from counting.
func (b *Batch) attribute(read bool) {
	own, other := &b.writes, &b.reads
	if read {
		own, other = other, own
	}
	*own = volume{uint64(len(b.requests)+b.absorbed) - other.requests, b.bytes - other.bytes}
}

// NewBatch returns an empty batch.
func (p *Peer) NewBatch() *Batch { return &Batch{peer: p, err: errNotSubmitted} }

// Write adds a request that copies src to dst at the peer. The two must have the same length, and the peer's segment
// needs uverbs.RemoteWrite. Submit reports a mistake.
func (b *Batch) Write(dst Remote, src Local) { b.add(src, dst, false) }

// Read adds a request that copies src at the peer to dst. The two must have the same length. The peer's segment needs
// uverbs.RemoteRead, and the local one uverbs.LocalWrite. Submit reports a mistake.
func (b *Batch) Read(dst Local, src Remote) { b.add(dst, src, true) }

// WritePages adds a write of page srcPages[i] of src to page dstPages[i] of dst, for each i.
// Page n of a range is the pageSize bytes that start n*pageSize bytes into it.
func (b *Batch) WritePages(dst Remote, dstPages []int, src Local, srcPages []int, pageSize int) {
	b.addPages(src, srcPages, dst, dstPages, pageSize, false)
}

// ReadPages adds a read of page srcPages[i] of src into page dstPages[i] of dst, for each i. Pages are as in
// WritePages.
func (b *Batch) ReadPages(dst Local, dstPages []int, src Remote, srcPages []int, pageSize int) {
	b.addPages(dst, dstPages, src, srcPages, pageSize, true)
}

// add is the fast path, for a valid request on the same route as the last one.
func (b *Batch) add(local Local, remote Remote, read bool) {
	if local.segment != b.current.local || remote.segment != b.current.remote || read != b.current.read ||
		uint(local.to) > b.localSize || uint(local.from) >= uint(local.to) ||
		uint(remote.to) > b.remoteSize || uint(remote.from) >= uint(remote.to) || local.to-local.from != remote.to-remote.from {
		b.addChecked(local, remote, read)
		return
	}
	from, to, length := uint64(local.from), uint64(remote.from), uint64(local.to-local.from)
	b.bytes += length
	last := &b.requests[len(b.requests)-1]
	if last.local+last.length == from && last.remote+last.length == to {
		last.length += length
		b.absorbed++
		return
	}
	b.requests = append(b.requests, request{from, to, length, last.route})
}

// addChecked takes a request that begins a route, is empty, or is a mistake.
func (b *Batch) addChecked(local Local, remote Remote, read bool) {
	if !b.accepts(local, remote, read) {
		return
	}
	b.attribute(b.current.read)
	switch length := local.to - local.from; {
	case length != remote.to-remote.from:
		b.refuse(fault.Invalid("its local range has %d bytes, and its remote one %d; make them equal", length, remote.to-remote.from))
	case length == 0:
		b.absorbed++
	default:
		b.current, b.localSize, b.remoteSize = route{local.segment, remote.segment, read}, uint(local.segment.size), uint(remote.segment.size)
		b.requests = append(b.requests, request{uint64(local.from), uint64(remote.from), uint64(length), len(b.routes)})
		b.routes = append(b.routes, b.current)
		b.bytes += uint64(length)
	}
	b.attribute(read)
}

// accepts checks the segments, bounds and rights of two ranges, and notes a mistake. It does not compare their lengths.
func (b *Batch) accepts(local Local, remote Remote, read bool) bool {
	l, r := local.segment, remote.segment
	switch {
	case b.mistake != nil:
	case b.sealed:
		b.refuse(errSealed)
	case l == nil || l.engine != b.peer.engine:
		b.refuse(fault.Invalid("its local range is not from a Segment of the batch's engine"))
	case r == nil || r.peer != b.peer:
		b.refuse(fault.Invalid("its remote range is not from a RemoteSegment of the batch's peer"))
	case uint(local.to) > uint(l.size) || uint(local.from) > uint(local.to):
		b.refuse(fault.Invalid("bytes %d to %d lie outside the %d of the local segment %q", local.from, local.to, l.size, l.name))
	case uint(remote.to) > uint(r.size) || uint(remote.from) > uint(remote.to):
		b.refuse(fault.Invalid("bytes %d to %d lie outside the %d of the peer's segment %q", remote.from, remote.to, r.size, r.name))
	case read && l.access&uverbs.LocalWrite == 0:
		b.refuse(fault.Invalid("it reads into the local segment %q, which lacks LocalWrite", l.name))
	case read && r.access&uverbs.RemoteRead == 0:
		b.refuse(fault.Explain(ErrRefused, "it reads the peer's segment %q, which lacks RemoteRead", r.name))
	case !read && r.access&uverbs.RemoteWrite == 0:
		b.refuse(fault.Explain(ErrRefused, "it writes to the peer's segment %q, which lacks RemoteWrite", r.name))
	}
	return b.mistake == nil
}

var errSealed = fault.Invalid("it was added after Submit; call Reset first")

// refuse keeps the first mistake, with the index of its request. Requests count from 0, and each page is one.
func (b *Batch) refuse(err error) {
	if b.mistake == nil {
		b.mistake = fmt.Errorf("request %d: %w", len(b.requests)+b.absorbed, err)
	}
}

func (b *Batch) addPages(local Local, localPages []int, remote Remote, remotePages []int, size int, read bool) {
	if len(localPages) != len(remotePages) || size <= 0 {
		b.refuse(fault.Invalid("it pairs %d local pages with %d remote ones, of %d bytes; give as many of each, and a positive size", len(localPages), len(remotePages), size))
	}
	if !b.accepts(local, remote, read) {
		return
	}
	localCount, remoteCount := (local.to-local.from)/size, (remote.to-remote.from)/size
	for i, here := range localPages {
		there := remotePages[i]
		if uint(here) >= uint(localCount) || uint(there) >= uint(remoteCount) {
			b.refuse(fault.Invalid("it pairs local page %d of %d with remote page %d of %d", here, localCount, there, remoteCount))
			return
		}
		from, to := local.from+here*size, remote.from+there*size
		b.add(Local{local.segment, from, from + size}, Remote{remote.segment, to, to + size}, read)
	}
}

// Notify adds a message of at most MaxNotification bytes, which the peer gets from Engine.Notification. It copies data.
// A batch has at most one notification, and may have nothing else.
//
// The notification is delivered exactly once, after all of the batch's data has moved, and the batch ends when it is in
// the peer's queue. A batch that fails or is canceled sends none. Only if the peer disappears before it has confirmed
// the notification is the outcome unknown, and the batch's error then says so.
func (b *Batch) Notify(data []byte) {
	switch {
	case b.sealed:
		b.refuse(errSealed)
	case b.notifies:
		b.refuse(fault.Invalid("it is a second notification, and a batch has at most one"))
	case len(data) > MaxNotification:
		b.refuse(fault.Exceeded("Notify", len(data), MaxNotification, "its notification has %d bytes, and the limit is %d", len(data), MaxNotification))
	default:
		b.notification, b.notifies = append(b.notification[:0], data...), true
	}
}

// Reset empties the batch, and keeps its storage so that building it again allocates nothing. It fails while the batch
// runs.
func (b *Batch) Reset() error {
	b.peer.mu.Lock()
	defer b.peer.mu.Unlock()
	if b.state != idle {
		return errRunning
	}
	clear(b.routes)
	b.requests, b.routes, b.bytes, b.notifies = b.requests[:0], b.routes[:0], 0, false
	b.absorbed, b.mistake, b.sealed, b.unfenced, b.err = 0, nil, false, false, errNotSubmitted
	b.reads, b.writes = volume{}, volume{}
	b.forgetRoute()
	return nil
}

// forgetRoute sends the next request through addChecked.
func (b *Batch) forgetRoute() { b.current, b.localSize, b.remoteSize = route{}, 0, 0 }
