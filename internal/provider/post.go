package provider

import (
	"cmp"
	"unsafe"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/work"
)

// PostFitting is for a post of which only count requests fit, for the reason that Sends.Fit gave.
func PostFitting(qp QP, reqs []work.Send, count int, reason error) (int, error) {
	if count == 0 {
		return 0, reason
	}
	posted, err := qp.PostSend(Lend(reqs[:count]))
	return posted, cmp.Or(err, reason)
}

// PostStopped is for an encoder that has stopped at r, with so many requests posted and so many left.
// It returns why r is refused. A bind may only have found the windows locked, and then the post goes on.
func PostStopped(qp QP, r *work.Send, posted, left uint32) (int, error) {
	_, err := qp.Sends().Check(r) // for a bind, this waits for the lock
	switch {
	case err != nil:
		return int(posted), err
	case r.Op != work.OpBind:
		return int(posted), fault.Unsupported("the device's provider cannot post this %v", r.Op)
	}
	more, err := qp.PostSend(Lend(unsafe.Slice(r, left)))
	return int(posted) + more, err
}
