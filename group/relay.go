package group

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/pureverbs/pureverbs/internal/engine/bufpool"
	"github.com/pureverbs/pureverbs/internal/engine/sendq"
	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/mesh"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// The most blocks that a member has in flight in each direction. Moves begin in the order of the
// schedule, so the earliest move among all members can always proceed, and no size of window can deadlock.
const (
	sendWindow = 4
	recvWindow = 8
)

// blockCopies are the buffers for messages in plain memory. Each direction has a pool, so that neither can starve the other.
type blockCopies struct {
	sendPool, recvPool *bufpool.Pool
	sent, received     bufpool.Account
}

func (c *blockCopies) init(pd *uverbs.PD, blockSize int) {
	newPool := func(window int64) *bufpool.Pool {
		return bufpool.New(pd, nil, bufpool.Config{Largest: blockSize, Budget: int(min(window*int64(blockSize), math.MaxInt))})
	}
	c.sendPool, c.recvPool = newPool(sendWindow), newPool(recvWindow)
	c.sent, c.received = c.sendPool.NewAccount(), c.recvPool.NewAccount()
}

func (c *blockCopies) close() error { return errors.Join(c.sendPool.Close(), c.recvPool.Close()) }

// A transit is a move that has been posted to the device and has not completed.
type transit struct {
	move
	relay  *relay
	sends  bool
	buffer *bufpool.Buffer // or nil, if the message's own memory is registered
}

type blockResult struct {
	*transit
	session.Result
}

func (t *transit) Complete(_ uint64, err error) { t.Received(session.Result{Err: err}) }

func (t *transit) Received(result session.Result) {
	m := t.relay.Multicast
	m.mu.Lock()
	defer m.mu.Unlock()
	m.results.Push(blockResult{t, result})
	m.changed.Broadcast()
}

// A relay is a member's progress through one message. Its methods run in the caller's goroutine, with mu held.
type relay struct {
	*Multicast
	message            []byte
	have               []bool // by block
	left               plan   // the moves that have not begun
	sending, receiving int
}

// relay makes this member's moves for a message. When it returns, the device has finished with the message's memory.
func (m *Multicast) relay(ctx context.Context, message []byte) error {
	blocks := (len(message) + m.config.BlockSize - 1) / m.config.BlockSize
	if blocks != m.planned {
		m.plan, m.planned = m.schedule.plan(m.position, blocks), blocks
	}
	r := &relay{Multicast: m, message: message, have: make([]bool, blocks), left: m.plan}
	if err := r.run(ctx); err != nil {
		if ctx.Err() == nil || !errors.Is(err, ctx.Err()) {
			return m.abort(err)
		}
		// Later calls must not get this context's error, since their own contexts have not ended.
		_ = m.abort(fault.Explain(uverbs.ErrClosed, "the multicast ended when a call was cancelled halfway through a message"))
		return fmt.Errorf("%w halfway through the message, which ends the multicast", err)
	}
	if m.position != 0 {
		m.team.Notify(m.Root(), notice{kind: noticeDone, first: m.finished}.bytes())
	}
	m.finished, m.announced = m.finished+1, false
	return nil
}

func (r *relay) run(ctx context.Context) error {
	for {
		for r.results.Len() > 0 {
			if err := r.settle(r.results.Pop()); err != nil {
				return err
			}
		}
		// After Close this message must not count as finished, because Close has told the others how many are.
		if len(r.left.sends)+len(r.left.recvs)+r.sending+r.receiving+r.lagging == 0 && !r.closed {
			return nil
		}
		if err := cmp.Or(r.obstacle(), ctx.Err()); err != nil {
			return err
		}
		if err := r.postReceives(); err != nil {
			return err
		}
		if err := r.postSends(); err != nil {
			return err
		}
		if err := r.wait(ctx); err != nil {
			return err
		}
	}
}

// wait waits for a completion or a notice, and counts the time as a stall if only a credit keeps the next block back.
func (r *relay) wait(ctx context.Context) error {
	if peer := r.nextReceiver(); peer == nil || peer.credits > 0 {
		return r.changed.Wait(ctx, r.group.mesh.Set(), &r.mu)
	}
	start := time.Now()
	err := r.changed.Wait(ctx, r.group.mesh.Set(), &r.mu)
	r.group.mesh.CountStall(time.Since(start))
	return err
}

// nextReceiver returns the peer for the next block to send, or nil unless this member has that block and room to post it.
func (r *relay) nextReceiver() *castPeer {
	if len(r.left.sends) == 0 || r.sending == sendWindow || r.position != 0 && !r.have[r.left.sends[0].block] {
		return nil
	}
	return &r.peers[r.left.sends[0].peer]
}

func (r *relay) block(index int) []byte {
	rest := r.message[index*r.config.BlockSize:]
	return rest[:min(len(rest), r.config.BlockSize)]
}

func (r *relay) postReceives() error {
	for len(r.left.recvs) > 0 && r.receiving < recvWindow {
		next := r.left.recvs[0]
		if begun, err := r.begin(next, false); !begun {
			return err
		}
		r.team.Notify(r.peers[next.peer].rank, notice{kind: noticeCredit, first: 1}.bytes())
		r.left.recvs = r.left.recvs[1:]
		r.receiving++
	}
	return nil
}

func (r *relay) postSends() error {
	for peer := r.nextReceiver(); peer != nil && peer.credits > 0; peer = r.nextReceiver() {
		if begun, err := r.begin(r.left.sends[0], true); !begun {
			return err
		}
		peer.credits--
		r.left.sends = r.left.sends[1:]
		r.sending++
	}
	return nil
}

// begin posts a move. If it returns false without an error, the caller tries again after the next completion or notice.
func (r *relay) begin(next move, sends bool) (begun bool, err error) {
	t, peer, block := &transit{move: next, relay: r, sends: sends}, &r.peers[next.peer], r.block(next.block)
	if peer.connErr != nil {
		return false, r.linkFailed(peer, peer.connErr)
	}
	copies := &r.copies.received
	if sends {
		copies = &r.copies.sent
	}
	mapping, err := copies.Map(context.Background(), block, bufpool.Direction(!sends), false)
	if mapping.SGE.Len == 0 {
		return false, err
	}
	t.buffer = mapping.Buffer
	if sends {
		var mode sendq.Mode
		if t.buffer != nil {
			mode = sendq.Copied
		}
		err = peer.conn.Queue().Submit(&work.Send{Op: work.OpSendImm, Imm: uint32(next.block), Local: []work.SGE{mapping.SGE}}, t, 0, mode)
	} else {
		err = peer.conn.SubmitRecv(t, mapping.SGE)
	}
	if err == nil {
		return true, nil
	}
	if t.buffer != nil {
		t.buffer.Release()
	}
	if errors.Is(err, uverbs.ErrQueueFull) {
		return false, nil // the link is being torn down, and connErr follows
	}
	return false, r.linkFailed(peer, err)
}

// settle handles the completion of a move.
func (r *relay) settle(result blockResult) error {
	peer, block := &r.peers[result.peer], r.block(result.block)
	if result.buffer != nil {
		defer result.buffer.Release()
	}
	if result.Err != nil {
		// A peer that has the whole message may have closed before its acknowledgement came through.
		if err := r.linkFailed(peer, result.Err); !result.sends || peer.finished <= r.finished {
			return err
		}
	}
	if result.sends {
		r.sending--
		return nil
	}
	if !result.HasImm || result.Imm != uint32(result.block) || result.Len != len(block) {
		return &MemberError{Rank: peer.rank, Err: mesh.Violation("it sent %d bytes as block %d, in place of %d as block %d", result.Len, result.Imm, len(block), result.block)}
	}
	if result.buffer != nil {
		copy(block, result.buffer.Bytes)
	}
	r.group.mesh.CountReceived(len(block), result.buffer != nil)
	r.have[result.block] = true
	r.receiving--
	return nil
}

// linkFailed returns the error that names the member at fault. A peer that ends its links because of
// a third member first sends a notice that says so, and the ping waits for that notice.
func (r *relay) linkFailed(peer *castPeer, cause error) error {
	if r.obstacle() == nil {
		r.mu.Unlock()
		r.team.Sound(peer.rank)
		r.mu.Lock()
	}
	return cmp.Or[error](r.obstacle(), &MemberError{Rank: peer.rank, Err: cause})
}
