package uverbs

import (
	"errors"
	"fmt"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/memorder"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// PostSend hands requests to the device, in order and with one doorbell. It never blocks, and allocates nothing
// unless it fails. If it refuses a request, it returns the reason and the number of requests before that one. Those
// have been posted, and the device carries them out.
//
// A request keeps its slot in the send queue until its completion has been polled. Where requests complete in
// order, the completion of a later request frees the slot too. While all slots are taken, the error is
// [ErrQueueFull].
//
// A queue pair that has failed still takes requests, and completes them with [work.StatusFlushed].
func (q *QP) PostSend(reqs ...work.Send) (posted int, err error) {
	g := &q.send
	memorder.Posting()
	if !g.lock.Enter() {
		g.lock.Wait()
	}
	posted, err = g.queue.PostSend(provider.Lend(reqs))
	g.lock.Leave()
	if err != nil {
		posted, err = sendRefused(posted, err, q, len(reqs))
	}
	return posted, err
}

var (
	errNotReadyToSend = fault.Explain(ErrState, "the queue pair is not ready to send; call Connect first, or Activate for UD, SRD and DCI")
	errResetState     = fault.Explain(ErrState, "the queue pair was reset; call Init first")
	errSendOnly       = fault.Invalid("a DC initiator receives nothing; post to the SRQ of a DCT")
	errTargetSends    = fault.Invalid("a DC target sends nothing; post to a DCI")
	errHasSRQ         = fault.Invalid("the queue pair takes its buffers from an SRQ; post them there")
)

// sendRefused explains the error of a post. Its first parameters are the post's results, so that its caller can
// leave those in their registers.
func sendRefused(posted int, err error, q *QP, total int) (int, error) {
	if errors.Is(err, provider.ErrBroken) {
		q.send.kill(err)
	}
	return posted, q.node.refused("post send", posted, total, err)
}

// PostRecv hands the device buffers for incoming messages. Each message takes one work.Recv, in the order of
// posting. PostRecv never blocks, and reports a refused request as [QP.PostSend] does.
func (q *QP) PostRecv(reqs ...work.Recv) (posted int, err error) {
	g := &q.recv
	memorder.Posting()
	if !g.lock.Enter() {
		g.lock.Wait()
	}
	posted, err = g.queue.PostRecv(provider.Lend(reqs))
	g.lock.Leave()
	if err != nil || q.failure.Load() != nil {
		posted, err = recvTroubled(posted, err, q, len(reqs))
	}
	return posted, err
}

func recvTroubled(posted int, err error, q *QP, total int) (int, error) {
	if q.failure.Load() != nil && posted > 0 {
		q.flushReceives()
	}
	if err != nil {
		err = q.node.refused("post receive", posted, total, err)
	}
	return posted, err
}

// refused returns the error of a post. Programs meet a full queue in their inner
// loops, so that error is passed on without formatting or allocating.
func (n *node) refused(op string, posted, total int, err error) error {
	if errors.Is(err, ErrQueueFull) {
		return err
	}
	if total > 1 {
		op = fmt.Sprintf("%s (%d of %d posted)", op, posted, total)
	}
	return n.wrap(op, err)
}
