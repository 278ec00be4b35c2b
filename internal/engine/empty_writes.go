package engine

import "github.com/pureverbs/pureverbs/work"

// The responder of Linux's rxe remembers one length for all reads and writes. If a read request arrives
// again, as it does after its answer was lost, and the last write was empty, it answers without looking
// up the key: it warns, and fails the connection. The faulty device is the peer's, so these rules hold
// on every device.
//
//   - Control messages are empty sends, if the peer takes those.
//   - Any other empty write waits here, with all that follows it, until the reads before it have completed.
//   - A probe needs neither: it goes only after a tick without any request.

// A hold keeps an empty write from the device.
type hold struct {
	request uint64 // its number
	read    ticket // the last one before it
}

func isEmptyWrite(r *work.Send) bool {
	return (r.Op == work.OpWrite || r.Op == work.OpWriteImm) && length(r) == 0
}

// mustHold reports whether r has to wait for a read. mu is held, here and below.
func (q *sendQueue) mustHold(r *work.Send) bool { return q.lastRead > q.retired && isEmptyWrite(r) }

// postable returns how many of the staged requests may go to the device now.
func (q *sendQueue) postable() int {
	for q.holds.Len() > 0 {
		if first := q.holds.At(0); first.read > q.retired {
			return len(q.next) - int(q.staged-first.request)
		}
		q.holds.Pop()
	}
	return len(q.next)
}

// takeBatch removes the first count of the staged requests.
func (q *sendQueue) takeBatch(count int) []work.Send {
	batch := q.next
	q.next = q.spare[:0]
	for i := count; i < len(batch); i++ {
		// A swap, because each request owns its memory.
		held := q.extendBatch()
		*held, batch[i] = batch[i], *held
	}
	return batch[:count]
}
