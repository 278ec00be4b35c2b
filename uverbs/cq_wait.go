package uverbs

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/spin"
	"github.com/pureverbs/pureverbs/work"
)

// Wait is like [CQ.Poll], but blocks until it has at least one completion. It polls for CQConfig.Spin, and then
// parks the goroutine without holding a thread.
//
// If ctx ends, Wait returns ctx.Err(). No completion is lost and no request is canceled, so the device still owns
// the buffers of pending requests.
func (q *CQ) Wait(ctx context.Context, dst []work.Completion) (int, error) {
	return q.wait(ctx, dst, armedForAll)
}

// WaitSolicited is like [CQ.Wait], but sleeps through ordinary completions. Once it has found the queue empty, it
// wakes only for a failure, or for a message that was sent with [work.Solicited]. Any completion wakes it on EFA,
// or while another goroutine is in Wait on this queue.
func (q *CQ) WaitSolicited(ctx context.Context, dst []work.Completion) (int, error) {
	return q.wait(ctx, dst, armedForSolicited)
}

func (q *CQ) wait(ctx context.Context, dst []work.Completion, mode arming) (n int, err error) {
	if n, err = q.Poll(dst); n > 0 || err != nil {
		return n, err
	}
	if len(dst) == 0 {
		return 0, q.node.wrap("wait", fault.Invalid("dst has no room for a completion"))
	}
	err = await(ctx, []*CQ{q}, mode, func() (bool, error) {
		var err error
		n, err = q.Poll(dst)
		return n > 0, err
	})
	return n, err
}

var waitAnyTurn atomic.Uint32

// WaitAny blocks until one of the queues has a completion, and returns that queue's index. Call Poll on the queue
// to fetch the completion. The queues may belong to different devices, and those that are always ready take turns.
//
// If a queue has failed or is closed, WaitAny returns its index and its error. With any other error the index is
// -1.
func WaitAny(ctx context.Context, cqs ...*CQ) (int, error) {
	if len(cqs) == 0 || slices.Contains(cqs, nil) {
		return -1, fault.Invalid("WaitAny needs at least one CQ, and none may be nil")
	}
	found, first := -1, int(waitAnyTurn.Add(1)%uint32(len(cqs)))
	err := await(ctx, cqs, armedForAll, func() (bool, error) {
		for i := range cqs {
			index := (first + i) % len(cqs)
			if ready, err := cqs[index].ready(); ready || err != nil {
				found = index
				return ready, err
			}
		}
		return false, nil
	})
	return found, err
}

// takeWake returns an empty channel on which a waiter can be woken. Each queue keeps its own spare channels,
// because a global pool would carry them out of their synctest bubble.
func (q *CQ) takeWake() chan struct{} {
	q.mu.Lock()
	defer q.mu.Unlock()
	last := len(q.spareWakes) - 1
	if last < 0 {
		return make(chan struct{}, 1)
	}
	wake := q.spareWakes[last]
	q.spareWakes = q.spareWakes[:last]
	return wake
}

func (q *CQ) returnWake(wake chan struct{}) {
	select {
	case <-wake:
	default:
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.spareWakes = append(q.spareWakes, wake)
}

// await calls check until that returns true or an error. check must return an error once a queue is dead.
func await(ctx context.Context, cqs []*CQ, mode arming, check func() (bool, error)) error {
	if mode == armedForAll {
		if done, err := spinFor(ctx, cqs[0].config.Spin, check); done || err != nil {
			return err
		}
	}
	wake := cqs[0].takeWake()
	for _, q := range cqs {
		q.watch(wake)
	}
	defer func() {
		for _, q := range cqs {
			q.unwatch(wake)
		}
		cqs[0].returnWake(wake)
	}()
	for {
		// Arming ignores the completions that are there already, so it comes before the check.
		for _, q := range cqs {
			_ = q.arm(mode) // a queue that cannot be armed is dead, which check reports
		}
		if done, err := check(); done || err != nil {
			return err
		}
		select {
		case <-wake:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func spinFor(ctx context.Context, limit time.Duration, check func() (bool, error)) (bool, error) {
	for pace := (spin.Pace{}); ; {
		if done, err := check(); done || err != nil {
			return done, err
		}
		if err := ctx.Err(); err != nil || !pace.Again(limit) {
			return false, err
		}
	}
}

// arming says which completion will raise the next event. Each level includes those below it.
type arming uint8

const (
	disarmed arming = iota
	armedForSolicited
	armedForAll
)

// arm asks for an event, unless one has been asked for already. If that one has fired, the reader is about to wake
// every watcher, and each of them then arms again.
func (q *CQ) arm(mode arming) error {
	q.gate.lock.Lock()
	defer q.gate.lock.Unlock()
	if q.gate.dead == nil && q.armed < mode {
		if err := q.notifier.arm(mode == armedForSolicited); err != nil {
			q.killLocked(fmt.Errorf("ask for a completion event: %w", err))
		}
		q.armed = mode
	}
	return q.gate.dead
}

func (q *CQ) watch(wake chan struct{}) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.watchers = append(q.watchers, wake)
	q.startReader()
}

func (q *CQ) onEvent(take func()) {
	q.takeEvent.Store(&take)
	q.mu.Lock()
	defer q.mu.Unlock()
	q.startReader()
}

// startReader expects mu to be held.
func (q *CQ) startReader() {
	if !q.reading {
		q.reading = true
		q.reader.Go(q.readEvents)
	}
}

func (q *CQ) unwatch(wake chan struct{}) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if i := slices.Index(q.watchers, wake); i >= 0 {
		q.watchers = slices.Delete(q.watchers, i, i+1)
	}
}

func (q *CQ) wakeWatchers() {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, wake := range q.watchers {
		select {
		case wake <- struct{}{}:
		default:
		}
	}
}

// readEvents waits for the queue's events on behalf of all watchers. Each watcher waits on a channel instead, which
// lets it also watch a context and other queues without allocating.
func (q *CQ) readEvents() {
	for {
		if err := q.notifier.await(); err != nil {
			q.kill(eventsEnded(err)) // a closed queue keeps its own reason
			return
		}
		q.gate.lock.Lock()
		q.armed = disarmed
		if q.gate.dead == nil {
			q.notifier.acknowledge()
		}
		q.gate.lock.Unlock()
		q.wakeWatchers()
		if take := q.takeEvent.Load(); take != nil {
			(*take)()
		}
	}
}
