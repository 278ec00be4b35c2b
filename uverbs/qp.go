package uverbs

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/pureverbs/pureverbs/internal/provider"
)

// A QP is a queue pair: a send queue and a receive queue. A new queue pair is in [StateInit], in which the program
// can post receives. It can send after [QP.Connect], or on a transport without connections after [QP.Activate].
type QP struct {
	send    gate[sender]
	failure atomic.Pointer[failure]
	// Posting sends and posting receives often happen on different CPUs.
	_    [cacheLine]byte
	recv gate[receiver]

	node    node
	pd      *PD
	queue   provider.QP
	config  QPConfig
	service provider.Service // of config.Transport
	handle  uint64
	number  uint32
	// connection is the latest connection. It is atomic because pollers read it, and they cannot take mu.
	connection atomic.Pointer[connection]
	// mayHoldShared is set while the adapter may be receiving into a buffer of the SRQ: from StateReadyToReceive
	// until EventQPLastReceive or a reset.
	mayHoldShared atomic.Bool

	// mu serializes transitions, and guards the rest.
	mu    sync.Mutex
	state State // the last that we set; the device may have moved on to an error state
	init  InitAttr
	port  PortAttr
	psn   uint32
	// wasReset is set once the queue pair has been reset. From then on, an event may concern an earlier connection.
	wasReset bool
	// doubted is the cause from an event that found the queue pair healthy. It counts only if the error state follows.
	doubted *failure
	// source is the local address. Once settled is true, a peer may know that address, so it must not change.
	source    GID
	settled   bool
	mtu       int // of source
	peerReads int
	// receiveAttr and sendAttrs are those of the last transitions, for Recover.
	receiveAttr ReceiveAttr
	sendAttrs   modification
	groups      map[multicastGroup]struct{}
	replies     replyCache
}

// NewQP creates a queue pair.
func (p *PD) NewQP(config QPConfig) (*QP, error) {
	config, err := p.completeQPConfig(config)
	if err != nil {
		return nil, p.node.wrap("create QP", err)
	}
	q := &QP{pd: p, config: config, service: p.Device().caps.Services[provider.Transport(config.Transport)], handle: p.Device().events.newHandle()}
	q.node = node{kind: kindQP, stop: func() { q.kill(ErrClosed) }, release: q.release}
	q.send.init(refusal{&q.send.dead, errNotReadyToSend})
	q.recv.init(refusal{&q.recv.dead, errResetState})
	if config.SRQ != nil {
		q.recv.init(refusal{&q.recv.dead, errHasSRQ})
	}
	if q.service.SendOnly {
		q.recv.init(refusal{&q.recv.dead, errSendOnly})
	}
	if q.service.Target {
		q.send.init(refusal{&q.send.dead, errTargetSends})
	}
	if config.SingleGoroutine {
		q.send.lock.Bias()
		q.recv.lock.Bias()
	}
	parents := []*node{&config.SendCQ.node, &config.RecvCQ.node}
	if config.SRQ != nil {
		parents = append(parents, &config.SRQ.node)
	}
	if err := p.node.create("create QP", &q.node, parents, q.build); err != nil {
		return nil, err
	}
	return q, nil
}

func (q *QP) build() (err error) {
	d := q.node.device
	if q.queue, err = q.newQueue(); err != nil {
		return d.explainRings(err)
	}
	target := &q.config.Target
	err = q.toInit(InitAttr{Deny: target.Deny, PKey: target.Path.PKey})
	if err == nil && q.service.Target {
		attr := ReceiveAttr{Path: target.Path, MTU: target.MTU, RNRDelay: target.RNRDelay}
		attr.Path.PKey, attr.Path.Global = 0, true // it is in its partition, and any initiator may send a routing header
		err = q.toReadyToReceive(attr)
	}
	if err != nil {
		return errors.Join(err, destroy(q.queue))
	}
	q.number, q.psn = q.queue.Number(), randomPSN()
	q.node.name = fmt.Sprintf("%s QP %d", d.node.name, q.number)
	q.listAsBinder(true)
	d.adopt(q.handle, q)
	return nil
}

// newQueue creates the provider's queue pair. It skips the number of a closed queue pair whose completions for an
// SRQ still wait in one of q's CQs, because they would be taken for q's, and dropped when q is closed.
func (q *QP) newQueue() (provider.QP, error) {
	var passed []provider.QP
	queue, err := q.node.device.provider.NewQP(q.spec())
	for err == nil && (q.config.SendCQ.holdsLeftovers(queue.Number()) || q.config.RecvCQ.holdsLeftovers(queue.Number())) {
		passed = append(passed, queue)
		queue, err = q.node.device.provider.NewQP(q.spec())
	}
	made := err == nil
	for _, other := range passed {
		err = errors.Join(err, destroy(other))
	}
	if made && err != nil {
		return nil, errors.Join(err, destroy(queue))
	}
	return queue, err
}

func destroy(queue provider.Object) error { return errors.Join(queue.Destroy(), queue.Free()) }

func (q *QP) release() error {
	if q.config.SRQ != nil {
		q.config.RecvCQ.outlivedSharer.Store(true)
	}
	errs := []error{q.unbindWindows(), q.detachAll()}
	q.listAsBinder(false)
	// Once the queue pair is destroyed, its number can go to another, whose
	// completions must not be cleaned away. So it is reset and cleaned first.
	// A target cannot be reset, and has none to clean away.
	cleaned := q.service.Target
	if !cleaned && q.resetToClose() {
		q.cleanCQs()
		cleaned = true
	}
	errs = append(errs, q.queue.Destroy())
	if !cleaned {
		q.cleanCQs()
	}
	for _, cq := range q.cqs() {
		_ = cq.stash() // what the device wrote meanwhile; a dead queue is never polled again
		cq.discard()
	}
	q.node.device.events.disown(q.handle)
	return errors.Join(append(errs, q.queue.Free(), q.replies.close())...)
}

// resetToClose reports whether it could reset the device's queue pair.
func (q *QP) resetToClose() bool {
	if q.node.device.caps.RacyReset { // that driver goes through a million numbers in turn, so an early reuse is most unlikely
		return false
	}
	// Even a paused queue pair does not go by way of the error state, because the flush could overrun a CQ.
	if resetter, is := q.queue.(provider.Resetter); is && resetter.BeforeReset(false) != nil {
		return false
	}
	return q.modify(StateReset, modification{}) == nil
}

func (q *QP) cqs() []*CQ { return slices.Compact([]*CQ{q.config.SendCQ, q.config.RecvCQ}) }

func (q *QP) cleanCQs() {
	for _, cq := range q.cqs() {
		cq.clean(q)
		cq.discard()
	}
}

// Number returns the queue pair's number, which its completions carry.
func (q *QP) Number() uint32 { return q.number }

// PD returns the queue pair's protection domain.
func (q *QP) PD() *PD { return q.pd }

// Config returns the settings that the queue pair was made with, with the defaults filled in.
func (q *QP) Config() QPConfig { return q.config }

// Close destroys the queue pair, and returns the buffers of all its requests to the program. Its completions that
// have not been polled are dropped, except those for the buffers of an SRQ. Close is safe while the peer is sending.
// On Soft-RoCE before Linux 6.4, pending requests can make it block for one AckTimeout, at most 50 s; Drain avoids that.
//
// A ConnectX takes a buffer from the SRQ at a message's first packet. If the queue pair is closed or reset before
// the last packet, that buffer never completes, and the SRQ stays one short. To get the buffer back, call
// [QP.Drain] first.
func (q *QP) Close() error { return q.node.close() }

func (q *QP) kill(reason error) {
	q.send.kill(reason)
	q.recv.kill(reason)
}
