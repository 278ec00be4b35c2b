package transfer

import (
	"bytes"
	"context"
	"encoding/binary"
	"sync/atomic"
	"time"
)

// MaxNotification is the most bytes in a notification.
const MaxNotification = 4096

// notificationWindow is how many uncollected notifications a peer may have at an engine.
const notificationWindow = 256

// A Notification says that a peer's batch has moved all its data.
type Notification struct {
	_ struct{}

	From *Peer
	Data []byte // the caller's to keep
}

// An inbox counts a peer's notifications at their receiver.
type inbox struct {
	received  atomic.Uint64 // Stats reads it without the engine's mu
	collected uint64
	reported  uint64 // what the peer has been told of collected
	gone      bool
}

// Notification waits for the next notification of any peer. Notifications that have arrived can still be collected
// after their peer has gone, and after Close.
//
// The engine holds at most 256 uncollected notifications of each peer. That peer's further batches with notifications
// move their data, but do not end until the program collects some.
func (e *Engine) Notification(ctx context.Context) (Notification, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for e.notifications.Len() == 0 {
		if e.ctx.Err() != nil {
			return Notification{}, errEngineClosed
		}
		if err := e.notified.Park(ctx, nil, &e.mu); err != nil {
			return Notification{}, err
		}
	}
	n := e.notifications.Pop()
	in := &n.From.inbox
	in.collected++
	switch {
	case in.gone && in.collected == in.received.Load():
		e.lingering--
	case !in.gone && in.received.Load()-in.reported >= notificationWindow/2:
		n.From.sendReceipt()
	}
	return n, nil
}

func (p *Peer) takeNotification(body []byte) error {
	e := p.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	if len(body) > MaxNotification || p.inbox.received.Load()-p.inbox.reported >= notificationWindow {
		return protocolError("it sent a notification of %d bytes that is too long, or for which it has no room", len(body))
	}
	p.inbox.received.Add(1)
	p.sendReceipt()
	e.notifications.Push(Notification{From: p, Data: bytes.Clone(body)})
	e.notified.Signal()
	return nil
}

const receiptSize = 16

// sendReceipt tells the peer how many of its notifications have reached the queue, and how many have left it. It
// encodes the frame by hand, because a message would allocate. The caller holds the engine's mu.
func (p *Peer) sendReceipt() {
	var body [receiptSize]byte
	binary.BigEndian.PutUint64(body[:], p.inbox.received.Load())
	binary.BigEndian.PutUint64(body[8:], p.inbox.collected)
	p.inbox.reported = p.inbox.collected
	p.out.sendFrame(kindReceipt, 0, body[:])
}

// A notifier is the sending side of a peer's notifications. They go over the control
// connection, whose order and reliability do not depend on any rail.
type notifier struct {
	unsent, unconfirmed        batchQueue
	sent, confirmed, collected uint64
	awaitingSince              time.Time // since when the oldest receipt is due
	stalledSince               time.Time // since when unsent has waited for room at the peer, or zero
}

func (p *Peer) sendNotifications() {
	for p.unsent.first != nil && p.sent-p.collected < notificationWindow {
		b := p.unsent.first
		b.leaveQueue()
		if p.unconfirmed.first == nil {
			p.awaitingSince = time.Now()
		}
		p.unconfirmed.push(b)
		b.state = confirming
		p.sent++
		p.out.sendFrame(kindNotify, 0, b.notification)
	}
	p.timeStall()
}

func (p *Peer) takeReceipt(body []byte) error {
	if len(body) < receiptSize {
		return protocolError("its receipt has only %d bytes", len(body))
	}
	delivered, collected := binary.BigEndian.Uint64(body), binary.BigEndian.Uint64(body[8:])
	p.mu.Lock()
	defer p.mu.Unlock()
	if delivered < p.confirmed || delivered > p.sent || collected < p.collected || collected > delivered {
		return protocolError("it has taken %d and collected %d of %d notifications", delivered, collected, p.sent)
	}
	p.collected = collected
	for ; p.confirmed < delivered; p.confirmed++ {
		p.unconfirmed.first.finish(nil)
		p.awaitingSince = time.Now()
	}
	p.sendNotifications()
	return nil
}
