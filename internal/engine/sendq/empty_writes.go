package sendq

import "github.com/pureverbs/pureverbs/work"

// The responder of Linux's rxe remembers one length for all reads and writes. If a read request arrives
// again, as it does after its answer was lost, and the last write was empty, it answers without looking
// up the key: it warns, and fails the connection. The faulty device is the peer's, so on every device an
// empty write stays staged, with all that follows it, until the reads before it have completed.

// A hold keeps an empty write from the device.
type hold struct {
	request Ticket // its ID
	read    Ticket // of the last one before it
}

func isEmptyWrite(r *work.Send) bool {
	return (r.Op == work.OpWrite || r.Op == work.OpWriteImm) && Length(r) == 0
}

// postable returns how many of the staged requests may go to the device now. mu is held.
func (q *Queue) postable() int {
	for q.holds.Len() > 0 {
		if first := q.holds.At(0); first.read > q.retired {
			return len(q.next) - int(q.staged-first.request)
		}
		q.holds.Pop()
	}
	return len(q.next)
}
