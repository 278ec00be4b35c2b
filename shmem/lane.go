package shmem

import (
	"cmp"
	"context"
	"sync"

	"github.com/pureverbs/pureverbs/internal/engine"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/fifo"
	"github.com/pureverbs/pureverbs/work"
)

// A lane tracks the non-blocking transfers on one connection to each member.
type lane struct {
	heap   *heap
	number int

	mu sync.Mutex
	// pending counts transfers by epoch, from firstEpoch on. A Quiet starts a new
	// epoch, so that it does not wait for what other goroutines start meanwhile.
	pending    fifo.Queue[int]
	firstEpoch uint64
	drained    engine.Cond
	err        error
	reported   bool // whether a call has returned err
}

func newLane(h *heap, number int) *lane {
	l := &lane{heap: h, number: number}
	l.pending.Push(0)
	return l
}

// target returns the way to the first length bytes of a member's block.
func (l *lane) target(rank int, b Block, length int) (*engine.Conn, work.Remote, error) {
	h := l.heap
	if err := h.checkBlock(b); err != nil {
		return nil, work.Remote{}, err
	}
	remote, isMember := h.remotes[rank]
	if !isMember {
		return nil, work.Remote{}, fault.Invalid("that is not one of the heap's members")
	}
	if length > b.size {
		return nil, work.Remote{}, fault.Invalid("%d bytes do not fit the block of %d", length, b.size)
	}
	return h.team.Lane(rank, l.number), remote.Slice(b.offset, b.offset+length), nil
}

// A piece is one request of a non-blocking transfer.
type piece struct {
	lane   *lane
	rank   int
	epoch  uint64
	buffer *engine.Buffer // or nil
	copyTo []byte         // for a get through the buffer
}

var pieces = sync.Pool{New: func() any { return new(piece) }}

// longestRequest is below every device's limit.
const longestRequest = 8 << 20

// start submits a transfer, and waits only for room and buffers.
func (l *lane) start(ctx context.Context, op work.Op, rank int, b Block, p []byte) error {
	l.heap.inUse.RLock()
	defer l.heap.inUse.RUnlock()
	conn, remote, err := l.target(rank, b, len(p))
	for offset := 0; offset < len(p) && err == nil; {
		var n int
		n, err = l.startPiece(ctx, conn, op, rank, remote.Slice(offset, len(p)), p[offset:min(offset+min(longestRequest, conn.MaxRequest(op)), len(p))])
		offset += n
	}
	return err
}

// startPiece submits as much of p as one request can move, and returns how much that is.
func (l *lane) startPiece(ctx context.Context, conn *engine.Conn, op work.Op, rank int, remote work.Remote, p []byte) (int, error) {
	h := l.heap
	request, next := work.Send{Op: op, Remote: remote}, piece{lane: l, rank: rank}
	var local [1]work.SGE
	if op == work.OpWrite && len(p) <= engine.MaxInline {
		request.Inline = p
	} else {
		var registered bool
		if local[0], registered = h.domain.Locate(p, op == work.OpRead); !registered {
			buffer, err := h.copies.Get(ctx)
			if err != nil {
				return 0, err
			}
			p = p[:min(len(p), len(buffer.Bytes))]
			if next.buffer, local[0] = buffer, buffer.SGE(len(p)); op == work.OpRead {
				next.copyTo = p
			} else {
				copy(buffer.Bytes, p)
			}
		}
		request.Local = local[:]
	}

	l.mu.Lock()
	last := l.pending.Len() - 1
	*l.pending.At(last)++
	next.epoch = l.firstEpoch + uint64(last)
	l.mu.Unlock()

	tracked := pieces.Get().(*piece)
	*tracked = next
	if err := conn.Submit(ctx, tracked, 0, request); err != nil {
		tracked.end(nil)
		return 0, h.team.Blame(rank, err)
	}
	return len(p), nil
}

// Complete implements engine.Completer.
func (p *piece) Complete(_ uint64, result engine.Result) {
	if result.Err != nil {
		p.end(wrap(p.lane.heap.team.Blame(p.rank, result.Err), "non-blocking transfer", p.rank))
		return
	}
	if p.buffer != nil {
		copy(p.copyTo, p.buffer.Bytes)
	}
	p.end(nil)
}

func (p *piece) end(err error) {
	l, epoch := p.lane, p.epoch
	if p.buffer != nil {
		p.buffer.Release()
	}
	*p = piece{}
	pieces.Put(p)

	l.mu.Lock()
	defer l.mu.Unlock()
	l.err = cmp.Or(l.err, err)
	*l.pending.At(int(epoch - l.firstEpoch))--
	l.dropDrainedEpochs()
}

func (l *lane) dropDrainedEpochs() {
	for l.pending.Len() > 1 && *l.pending.At(0) == 0 {
		l.pending.Pop()
		l.firstEpoch++
		l.drained.Broadcast()
	}
}

func (l *lane) quiet(ctx context.Context) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if *l.pending.At(l.pending.Len() - 1) > 0 {
		l.pending.Push(0)
	}
	for end := l.firstEpoch + uint64(l.pending.Len()-1); l.firstEpoch < end; {
		if err := l.drained.Wait(ctx, l.heap.domain, &l.mu); err != nil {
			return err
		}
	}
	l.reported = l.err != nil
	return l.err
}

// finish waits for every transfer, and returns a failure that no call has reported.
func (l *lane) finish() error {
	l.mu.Lock()
	reported := l.reported
	l.mu.Unlock()
	err := l.quiet(context.Background())
	if reported {
		return nil
	}
	return err
}
