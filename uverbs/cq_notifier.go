package uverbs

import (
	"io"
	"time"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/provider"
)

// A notifier tells a CQ's event reader of completions. It gives one event each time that it is armed.
type notifier interface {
	// arm asks for an event, and acknowledge is called after each event. The caller of either holds the CQ's lock,
	// and has checked that the CQ is not dead.
	arm(solicitedOnly bool) error
	acknowledge()
	// await blocks until the event, or until Close.
	await() error
	io.Closer
}

// openNotifier sets q.notifier, and returns the descriptor for CQSpec.Channel.
func (q *CQ) openNotifier() (int, error) {
	d := q.node.device
	if d.caps.NoInterrupts {
		q.notifier = &pacedPolling{cq: q, armed: make(chan struct{}, 1), closed: make(chan struct{}), pause: time.NewTimer(firstPollPause)}
		return provider.NoChannel, nil
	}
	fd, err := d.kernel.CreateCompChannel()
	if err != nil {
		return fd, err
	}
	channel, err := d.kernel.File.Events(fd)
	q.notifier = &interrupts{cq: q, ReadCloser: channel}
	return fd, err
}

// interrupts is the notifier of a device that raises them. They come through a completion channel, on which the
// reader parks in Go's netpoller.
type interrupts struct {
	io.ReadCloser
	cq    *CQ
	event abi.CompEventDesc
}

func (n *interrupts) arm(solicitedOnly bool) error { return n.cq.queue.Arm(solicitedOnly) }
func (n *interrupts) acknowledge()                 { n.cq.queue.EventRead() }

func (n *interrupts) await() error {
	_, err := n.Read(kernel.Bytes(&n.event))
	return err
}

// pacedPolling is the notifier of a device without interrupts. While it is armed, the reader looks at the ring
// after pauses that double up to a limit. A completion is therefore noticed about as late as it has been waited
// for.
type pacedPolling struct {
	cq            *CQ
	armed, closed chan struct{}
	pause         *time.Timer
}

const (
	firstPollPause   = 20 * time.Microsecond
	longestPollPause = time.Millisecond
)

func (n *pacedPolling) arm(bool) error {
	select {
	case n.armed <- struct{}{}:
	default:
	}
	return nil
}

func (*pacedPolling) acknowledge() {}

func (n *pacedPolling) await() error {
	select {
	case <-n.armed:
	case <-n.closed:
		return ErrClosed
	}
	for pause := firstPollPause; ; pause = min(2*pause, longestPollPause) {
		n.pause.Reset(pause)
		select {
		case <-n.pause.C:
		case <-n.closed:
			return ErrClosed
		}
		// An event without a watcher ends the polling. That loses nothing, because every watcher arms again after
		// an event.
		if !n.cq.watched() || n.cq.hasNews() {
			return nil
		}
	}
}

func (n *pacedPolling) Close() error {
	close(n.closed)
	return nil
}

func (q *CQ) watched() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return len(q.watchers) > 0 || q.takeEvent.Load() != nil
}

// hasNews reports whether Poll would return a completion or an error. Unlike ready, it may be called beside the
// queue's poller.
func (q *CQ) hasNews() bool {
	q.gate.lock.Lock()
	defer q.gate.lock.Unlock()
	ready, err := q.readyLocked()
	return ready || err != nil
}
