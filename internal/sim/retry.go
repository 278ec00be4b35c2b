package sim

import (
	"time"

	"github.com/pureverbs/pureverbs/abi"
)

// A stall is what the oldest request of a send queue waits for.
type stall uint8

const (
	running          stall = iota
	awaitingAnswer         // the peer is silent
	awaitingReceiver       // the peer had no receive posted
	awaitingNothing        // the queue pair's attributes forbid the request for good
)

const (
	// forever is the retry count that never runs out. rxe reads both counts so.
	forever = 7
	// tick is the kernel's shortest timeout.
	tick        = 4 * time.Millisecond
	timeoutUnit = 4096 * time.Nanosecond
	rnrUnit     = 10 * time.Microsecond
)

// rnrDelay decodes an RNR timer: 1, 2, 3, 4, 6, 8, 12 units and so on, with 0 after 31.
func rnrDelay(code uint8) time.Duration {
	code %= 32
	switch code {
	case 0:
		code = 32
	case 1:
		return rnrUnit
	}
	return rnrUnit * time.Duration(2+code%2) << (code/2 - 1)
}

func (q *queuePair) ackTimeout() time.Duration { return max(timeoutUnit<<q.attr.Timeout, tick) }

func (q *queuePair) awaitAnswer() status {
	if q.attr.Timeout == 0 {
		q.stall, q.due = awaitingAnswer, time.Time{}
	} else {
		q.await(awaitingAnswer, q.ackTimeout())
	}
	return pending
}

func (q *queuePair) awaitReceiver(peer *queuePair) status {
	peer.device.counters[sentRNR]++
	q.device.counters[receivedRNR]++
	if !spend(&q.rnrRetried, q.attr.RNRRetry) {
		q.device.counters[rnrRetriesExceeded]++
		return abi.WCStatusRNRRetryExcErr
	}
	// rxe lets its timer for acknowledgements run on through the delay.
	delay := rnrDelay(peer.attr.MinRNRTimer)
	if q.attr.Timeout != 0 && delay > q.ackTimeout() && !spend(&q.retriesUsed, q.attr.RetryCnt) {
		q.device.counters[retriesExceeded]++
		return abi.WCStatusRetryExcErr
	}
	q.await(awaitingReceiver, delay)
	return pending
}

// spend uses up a retry, if one is left.
func spend(used *uint8, allowed uint8) bool {
	*used++
	return allowed == forever || *used <= allowed
}

func (q *queuePair) await(reason stall, delay time.Duration) {
	q.stall, q.due = reason, time.Now().Add(delay)
	if q.timer == nil {
		q.timer = time.AfterFunc(delay, q.expire)
	} else {
		q.timer.Reset(delay)
	}
}

func (q *queuePair) stopWaiting() {
	q.stall, q.due = running, time.Time{}
	if q.timer != nil {
		q.timer.Stop()
	}
}

// resume tries the oldest request again.
func (q *queuePair) resume() {
	q.stopWaiting()
	q.advance()
}

func (q *queuePair) expire() {
	fabric := q.device.fabric
	fabric.mu.Lock()
	defer fabric.mu.Unlock()
	if q.due.IsZero() || time.Now().Before(q.due) {
		return // the timer was stopped or set again while this call waited for the lock
	}
	if q.stall == awaitingAnswer {
		if !spend(&q.retriesUsed, q.attr.RetryCnt) {
			q.device.counters[retriesExceeded]++
			q.completeSend(abi.WCStatusRetryExcErr)
			fabric.settle()
			return
		}
		q.device.counters[retries]++
	}
	q.resume()
}
