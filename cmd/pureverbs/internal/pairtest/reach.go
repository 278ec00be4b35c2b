package pairtest

import (
	"errors"
	"fmt"

	"github.com/pureverbs/pureverbs/internal/tuning"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// probe passes one request each way. It gives up sooner than the other tests do, since a broken rail fails it in every round.
func (r *rail) probe(s *stage, mtu int, req request) error {
	l, err := r.newLane(s, laneConfig{transport: r.reliable, depth: 2, area: 2 * strideFor(req.size)})
	if err != nil {
		return err
	}
	settings := r.settings
	settings.MTU, settings.AckTimeout = mtu, r.config.Timeout/40
	err = l.connect(settings)
	if err == nil {
		err = l.exchange(&batch{requests: []request{req}})
	}
	if cause := causeOf(err); err == nil || errors.Is(err, errPeerEnded) || cause == CauseCorrupt || cause == CauseIncomplete {
		return err
	}
	return causedError{CauseUnreachable, err}
}

func (r *rail) reach(s *stage) error {
	err := r.probe(s, r.settings.MTU, request{op: work.OpSend, size: wordSize})
	if causeOf(err) == CauseUnreachable && (errors.Is(err, work.StatusRetryExceeded) || errors.Is(err, errSilence)) {
		// The library's text guesses at causes that this test rules out, such as a peer that has exited.
		return failf(CauseUnreachable, "a message of %d bytes between %v and %v got no answer", wordSize, r.route.Leader.GID, r.route.Follower.GID)
	}
	return err
}

// findMTU sends the longest packet that the two ports allow. If that is lost, it finds the longest that arrives.
func (r *rail) findMTU() *Failure {
	op := work.OpSend
	if r.reliable == uverbs.RC {
		op = work.OpWriteImm // which has the longest header
	}
	try := func(mtu int) *Failure {
		return r.runStage(func(s *stage) error { return r.probe(s, mtu, request{op: op, size: mtu}) })
	}
	failure := try(r.settings.MTU)
	if failure == nil || failure.Cause != CauseUnreachable {
		return failure
	}
	passes := 0
	for _, mtu := range tuning.MTUs {
		if mtu == r.settings.MTU || try(mtu) != nil {
			break
		}
		passes = mtu
	}
	if passes > 0 { // or else the rail has failed altogether since the small message
		failure.Cause = CauseMTU
		failure.Detail = fmt.Sprintf("the ports have an MTU of %d bytes, but the path between them carries packets of only up to %d", r.settings.MTU, passes)
	}
	return failure
}
