package connectx

import (
	"time"

	"github.com/pureverbs/pureverbs/tests/internal/connectx/ifc"
)

type qpState uint64

const (
	stateReset          qpState = 0
	stateInit           qpState = 1
	stateReadyToReceive qpState = 2
	stateReadyToSend    qpState = 3
	stateSendError      qpState = 4
	stateError          qpState = 6
)

func (q *qp) state() qpState { return qpState(q.get(ifc.QPCState)) }

func (q *qp) setState(s qpState) {
	ifc.QPCState.Set(q.context, uint64(s))
	q.hasSent = q.hasSent || s == stateReadyToSend
}

// receiving reports whether q exists and accepts packets.
func (q *qp) receiving() bool {
	return q != nil && q.state() >= stateReadyToReceive && q.state() <= stateSendError
}

// A transition lists the fields that a change of state always takes from its command.
type transition struct {
	from, to qpState
	fields   []ifc.Field
}

var transitions = map[ifc.Opcode]transition{
	ifc.Op2RstQP: {to: stateReset},
	ifc.Op2ErrQP: {to: stateError},
	ifc.OpRst2InitQP: {stateReset, stateInit, []ifc.Field{
		ifc.QPCPD, ifc.QPCCQNSnd, ifc.QPCCQNRcv, ifc.QPCQKey, ifc.QPCRre, ifc.QPCRwe, ifc.QPCRae, ifc.QPCPMState,
		ifc.QPCCounterSetID, ifc.QPCPrimaryAddressPathVHCAPortNum, ifc.QPCPrimaryAddressPathPkeyIndex,
	}},
	ifc.OpInit2InitQP: {from: stateInit, to: stateInit},
	ifc.OpInit2RTRQP: {stateInit, stateReadyToReceive, []ifc.Field{
		ifc.QPCMTU, ifc.QPCLogMsgMax, ifc.QPCRemoteQPN, ifc.QPCNextRcvPSN, ifc.QPCLogRraMax, ifc.QPCMinRNRNak,
	}},
	ifc.OpRTR2RTSQP: {stateReadyToReceive, stateReadyToSend, []ifc.Field{
		ifc.QPCNextSendPSN, ifc.QPCLogSraMax, ifc.QPCRetryCount, ifc.QPCRNRRetry, ifc.QPCPrimaryAddressPathAckTimeout,
	}},
	ifc.OpRTS2RTSQP:   {from: stateReadyToSend, to: stateReadyToSend},
	ifc.OpSQErr2RTSQP: {from: stateSendError, to: stateReadyToSend},
}

// optionalFields holds what each bit of a transition's mask adds.
var optionalFields = map[int]ifc.Field{
	1: ifc.QPCRre, 2: ifc.QPCRae, 3: ifc.QPCRwe, 4: ifc.QPCPrimaryAddressPathPkeyIndex,
	5: ifc.QPCQKey, 6: ifc.QPCMinRNRNak, 25: ifc.QPCCounterSetID,
}

func (d *device) modifyQP(c *command, t transition) status {
	q := d.qps[c.object()]
	switch {
	case q == nil || q.service == serviceDCT:
		return statusBadResource
	case t.to == stateReset:
		d.reset(q)
		return statusOK
	case t.to == stateError:
		d.fail(q)
		return statusOK
	case q.state() != t.from:
		return statusBadQPState
	}
	// Every transition's command has the layout of the first.
	context, mask := ifc.Rst2InitQPInQPC.Bytes(c.in), ifc.Rst2InitQPInOptParamMask.Get(c.in)
	if t.to == stateReadyToReceive && (q.service.connected() || q.service == serviceDCI) {
		if !validMTU(ifc.QPCMTU.Get(context)) {
			return statusBadParam
		}
		partition := q.get(ifc.QPCPrimaryAddressPathPkeyIndex) // changes only if the mask says so
		copy(ifc.QPCPrimaryAddressPath.Bytes(q.context), ifc.QPCPrimaryAddressPath.Bytes(context))
		ifc.QPCPrimaryAddressPathPkeyIndex.Set(q.context, partition)
	}
	for _, f := range t.fields {
		// The driver names an initiator's CQs only when it creates it.
		if q.service != serviceDCI || f != ifc.QPCCQNSnd && f != ifc.QPCCQNRcv {
			f.Set(q.context, f.Get(context))
		}
	}
	for i, f := range optionalFields {
		if mask>>i&1 != 0 {
			f.Set(q.context, f.Get(context))
		}
	}
	q.setState(t.to)
	if (t.to == stateReadyToReceive || t.from == stateReadyToReceive) && q.service.connected() {
		d.notePath(q)
	}
	return statusOK
}

func validMTU(code uint64) bool {
	const mtu256, mtu4096 = 1, 5
	return code >= mtu256 && code <= mtu4096
}

func (d *device) reset(q *qp) {
	cancel(&q.timer)
	delete(d.flushing, q)
	q.progress = progress{}
	q.setState(stateReset)
}

// fail moves a QP to the error state, and flushes both its queues. A DC target has no such state.
func (d *device) fail(q *qp) {
	if q.state() == stateError || q.service == serviceDCT {
		return
	}
	q.setState(stateError)
	d.flushSends(q)
	if q.get(ifc.QPCRQType) == sharedReceives {
		d.raise(eventLastWQE, q.number)
	} else if q.receiveSize > 0 {
		d.flushReceives(q)
		d.flushing[q] = true
		d.watchFailedQPs()
	}
}

// failSender is what a failed request does to its QP. An unreliable one goes on receiving.
func (d *device) failSender(q *qp) {
	if q.state() == stateReadyToSend && (q.service == serviceUC || q.service.datagram()) {
		q.setState(stateSendError)
		d.flushSends(q)
	} else {
		d.fail(q)
	}
}

func (d *device) flushSends(q *qp) {
	cancel(&q.timer)
	for len(q.requests) > 0 {
		d.finish(q, outcome{syndrome: flushed})
	}
}

func (d *device) flushReceives(q *qp) {
	for {
		r, ok := d.takeOwn(q)
		if !ok {
			return
		}
		d.failReceive(q, r, flushed)
	}
}

// flushInterval is how often failed QPs are searched for new receives, which ring no doorbell.
const flushInterval = 5 * time.Millisecond

func (d *device) watchFailedQPs() {
	if d.flusher != nil || len(d.flushing) == 0 {
		return
	}
	d.after(&d.flusher, flushInterval, func() {
		for q := range d.flushing {
			d.flushReceives(q)
		}
		d.watchFailedQPs()
	})
}
