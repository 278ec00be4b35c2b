package efa

import (
	"slices"
)

const opSend, opRead, opWrite = 0, 1, 2

// A status is that of a completion.
type status byte

const (
	success         status = 0
	flushed         status = 1
	badOperation    status = 3
	badAH           status = 4
	badLocalKey     status = 5
	badLength       status = 6
	badRemoteKey    status = 7
	badDestination  status = 9
	notReady        status = 10
	badRemoteLength status = 11
	badResponse     status = 12
	unknownPeer     status = 14
	unreachable     status = 15
	featureMismatch status = 18
)

// A wqe is a request as it lies in a send queue.
type wqe struct {
	ID                 uint16
	Control1, Control2 byte
	QP                 uint16
	Length             uint16 // of inline data, or else the number of elements
	Immediate          uint32
	AH                 uint16
	Zero1              uint16
	QKey               uint32
	Zero2              [12]byte
	Data               [32]byte // inline data, two elements, or a remote and a local element
}

func (w *wqe) operation() byte    { return w.Control1 & 15 }
func (w *wqe) hasImmediate() bool { return w.Control1&16 != 0 }
func (w *wqe) inline() bool       { return w.Control1&32 != 0 }

func (w *wqe) element(i int) span {
	b := w.Data[16*i:]
	return span{le.Uint64(b[8:]), le.Uint32(b), le.Uint32(b[4:])}
}

// A request is a wqe under way.
type request struct {
	*fabric
	wqe
	from    *qp
	handle  *ah
	local   []span
	remote  span
	length  uint32
	retries byte
	over    bool
}

func (q *qp) start(w wqe) {
	q.device.Tracef("%v: request %x", q, pack(w))
	// The flags are: a meta descriptor without extension; first, last, completion wanted.
	if w.Control1&0xc0 != 0x80 || w.Control2&^1 != 0x1c || w.Zero1&^3 != 0 || w.Zero2 != [12]byte{} {
		q.device.Misusef("%v: request with bad flags or reserved bits: %x", q, pack(w))
	}
	if q.state < stateRTS {
		q.device.Misusef("%v: request in state %d", q, q.state)
		return
	}
	if slices.ContainsFunc(q.sends, func(r *request) bool { return r.ID == w.ID }) {
		q.device.Misusef("%v: request id %#x is still in flight", q, w.ID)
	}
	r := &request{fabric: q.device.fabric, wqe: w, from: q, handle: q.device.ahs[w.AH]}
	q.sends = append(q.sends, r)
	result := r.parse()
	switch {
	case result != success:
		r.finish(result)
	case r.operation() == opSend:
		r.hop(jitter, r.send)
	default:
		r.transfer()
	}
}

func (r *request) parse() status {
	q, op, limit := r.from, r.operation(), uint64(maxMessage)
	switch {
	case q.state >= stateSendError:
		return flushed
	case op == opSend && r.inline():
		r.length = uint32(r.Length)
		if r.length > maxInline {
			return badLength
		}
		return success
	case op == opSend && r.Length <= maxSendSGEs:
		for i := range int(r.Length) {
			r.local = append(r.local, r.element(i))
		}
	case !q.reliable || r.inline() || r.Length != 1:
		return badOperation
	case op == opRead && !r.NoReads && !r.hasImmediate(), op == opWrite && r.writes():
		r.remote, r.local, limit = r.element(0), []span{r.element(1)}, maxRDMA
		if r.remote.length != r.local[0].length {
			return badLength
		}
	default:
		return badOperation
	}
	if total(r.local) > limit {
		return badLength
	}
	r.length = uint32(total(r.local))
	return success
}

// finish completes a request, once. A local error stops the send queue; a remote one does not.
func (r *request) finish(result status) {
	if r.over {
		return
	}
	r.over = true
	q, op := r.from, r.operation()
	i := slices.Index(q.sends, r)
	q.sends = slices.Delete(q.sends, i, i+1)
	q.device.stats.countRequest(op, r.length, result)
	q.complete(sendQueue, cqe{ID: r.ID, Status: result, Flags: op & 7 << cqeOperationShift})
	if result >= badOperation && result <= badLength && q.state < stateSendError {
		q.state = stateSendError
		q.flush()
	}
}
