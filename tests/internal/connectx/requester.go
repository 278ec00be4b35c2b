package connectx

import (
	"bytes"
	"time"

	"github.com/pureverbs/pureverbs/tests/internal/connectx/control"
	"github.com/pureverbs/pureverbs/tests/internal/connectx/ifc"
	"github.com/pureverbs/pureverbs/tests/internal/pci"
)

const (
	// executionDelay is long enough for an emulated CPU to reuse a buffer too early.
	executionDelay = time.Millisecond
	// patientRetry spaces the attempts of a QP whose timeout is infinite.
	patientRetry = 50 * time.Millisecond
	// endlessRNRFloor keeps a QP that waits for ever for a receive from hogging the host.
	endlessRNRFloor = 250 * time.Microsecond
	endlessRNR      = 7
)

// A request is a WQE between its doorbell and its completion.
type request struct {
	wqe               wqe
	index, end        uint16 // its first block, and the one after its last
	due               time.Time
	malformed         bool
	timeouts, rnrNaks uint64
}

// An injection is an error that a test has ordered.
type injection struct {
	syndrome syndrome
	vendor   byte
}

// An outcome is the result of one attempt at a request. The syndromes for
// exceeded retries stand for a single timeout or RNR NAK until retry has seen them.
type outcome struct {
	syndrome syndrome
	injected *injection
	size     uint64
	payload  []byte        // a response that travels in the completion
	rnrDelay time.Duration // what the responder asked for
}

// run executes whole requests, in order, until none is left or one has to wait.
func (d *device) run(q *qp) {
	for q.state() == stateReadyToSend && q.timer == nil && len(q.requests) > 0 {
		r := q.requests[0]
		if wait := time.Until(r.due); wait > 0 {
			d.runLater(q, wait)
			return
		}
		o := d.attempt(q, r)
		if d.options.Trace != nil {
			d.Tracef("QP %#x: WQE %x: syndrome %#x", q.number, []byte(r.wqe), o.syndrome)
		}
		if !d.retry(q, r, o) {
			d.finish(q, o)
		}
		d.failBroken()
	}
	if q.state() >= stateSendError {
		d.flushSends(q)
	}
}

func (d *device) runLater(q *qp, delay time.Duration) { d.after(&q.timer, delay, func() { d.run(q) }) }

func (d *device) attempt(q *qp, r *request) outcome {
	w := r.wqe
	if !r.malformed && !bytes.Equal(w, d.fetch(q, r.index)) {
		d.Misusef("QP %#x: WQE %d changed between its doorbell and its completion", q.number, r.index)
		r.malformed = true
	}
	switch injected := q.injected; {
	case r.malformed:
		return outcome{syndrome: localOperation}
	case injected != nil:
		q.injected = nil
		return outcome{syndrome: injected.syndrome, injected: injected}
	case w.opcode() == opNop || q.service == serviceEthernet:
		return outcome{}
	case w.opcode() == opUMR:
		return outcome{syndrome: d.umr(q, w)}
	}
	right := localRead
	if w.fetches() {
		right = localWrite
	}
	local, s := d.gather(q, w[dataOffset(q.service, w.opcode()):], right)
	if s == success && !w.fetches() && d.corruption.Strikes(local.size()) {
		local = scatter{pci.Corrupted(local.bytes())}
	}
	switch {
	case s != success:
		return outcome{syndrome: s}
	case w.atomic() && local.size() != atomicSize:
		return outcome{syndrome: localLength}
	case q.service.datagram():
		return d.sendDatagram(q, w, local)
	case q.service == serviceDCI:
		return d.sendToTarget(q, w, local)
	}
	o := d.sendConnected(q, w, local)
	if q.service == serviceUC {
		return outcome{size: local.size()} // nothing is acknowledged
	}
	return o
}

// retry reports whether the request is not finished yet, and arranges what comes next.
func (d *device) retry(q *qp, r *request, o outcome) bool {
	switch {
	case o.injected != nil:
		return false
	case o.syndrome == rnrExceeded:
		d.tally(q, func(c *control.Counts) { c.RNRNaks++ })
		d.count(q, ifc.QueryQCounterOutRNRNakRetryErr)
		r.rnrNaks++
		if limit := q.get(ifc.QPCRNRRetry); limit == endlessRNR {
			o.rnrDelay = max(o.rnrDelay, endlessRNRFloor)
		} else if r.rnrNaks > limit {
			return false
		}
		d.runLater(q, o.rnrDelay)
	case o.syndrome == retryExceeded:
		d.awaitTimeout(q, r)
	default:
		return false
	}
	return true
}

// ackTimeout returns how long the QP waits for an answer, or 0 if for ever.
func (q *qp) ackTimeout() time.Duration {
	exponent := q.get(ifc.QPCPrimaryAddressPathAckTimeout)
	if exponent == 0 {
		return 0
	}
	return 4096 * time.Nanosecond << exponent
}

func (d *device) awaitTimeout(q *qp, r *request) {
	if q.ackTimeout() == 0 {
		d.runLater(q, patientRetry)
		return
	}
	d.after(&q.timer, q.ackTimeout(), func() {
		d.tally(q, func(c *control.Counts) { c.Timeouts++ })
		d.count(q, ifc.QueryQCounterOutLocalAckTimeoutErr)
		if r.timeouts++; r.timeouts > q.get(ifc.QPCRetryCount) {
			d.finish(q, outcome{syndrome: retryExceeded})
		}
		d.run(q)
	})
}

// rnrDelay decodes a responder's RNR timer: 0.01 ms, 0.02, 0.03, 0.04, 0.06, 0.08,
// 0.12 and so on up to 491.52, with 0 standing for the next step, 655.36.
func rnrDelay(code uint64) time.Duration {
	const unit = 10 * time.Microsecond
	switch code {
	case 0:
		code = 32
	case 1:
		return unit
	}
	return unit * time.Duration(2+code%2) << (code/2 - 1)
}

// finish retires the oldest request, unless a failure of the QP has flushed it meanwhile.
func (d *device) finish(q *qp, o outcome) {
	if len(q.requests) == 0 {
		return
	}
	r := q.requests[0]
	q.requests[0], q.requests = nil, q.requests[1:]
	if o.syndrome != success || r.wqe.signaled() {
		d.completeSend(q, r, o)
	}
	if o.syndrome != success && q.state() == stateReadyToSend {
		d.failSender(q)
	}
}

func (d *device) completeSend(q *qp, r *request, o outcome) {
	e := d.newCQE(q, cqeRequester, r.index, o.syndrome)
	if o.syndrome == success {
		be.PutUint32(e[cqeByteCount:], uint32(o.size))
	} else {
		e[cqeOwnership] = cqeRequesterError
		d.countError(q, ifc.QueryQCounterOutReqCQEError, requesterErrors, o.syndrome)
	}
	if o.injected != nil {
		e[cqeVendor] = o.injected.vendor
	}
	e[cqeQPN] = r.wqe.opcode()
	q.completed = r.end
	d.deliver(q, ifc.QPCCQNSnd, e, o.payload, o.syndrome != success)
}
