package sequences

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// windowStart is where in its region a window begins. It is one slot long.
const windowStart = firstSendSlot * slotSize

// unbind forgets the bindings that match.
func (r *run) unbind(matches func(*mw) bool) {
	for _, w := range r.mws {
		if matches(w) {
			w.qp = nil
		}
	}
}

// useWindow has a peer write through a window, which it binds if need be and may then revoke.
// Otherwise the window stays bound, through whatever later steps close, reset or register again.
func (r *run) useWindow() {
	q := choose(r, r.qps, func(q *qp) bool { return q.answered() && q.windows })
	if q == nil {
		return
	}
	fits := func(w *mw) bool { return !w.closed() && w.pd == q.pd && (!w.bound() || w.qp == q) }
	if !slices.ContainsFunc(r.mws, fits) {
		r.newMW()
	}
	w, region := choose(r, r.mws, fits), r.region(q.pd)
	if w == nil || region == nil {
		return
	}
	if !w.bound() {
		request, err := w.real.Bind(region.real, windowStart, windowStart+slotSize, uverbs.RemoteWrite)
		r.judge(fmt.Sprintf("%v.Bind(%v)", w, region), err)
		r.postAlone(q, request)
		w.qp, w.region, w.remote = q, region, request.Remote
	}
	write := work.Send{Op: work.OpWrite, Inline: binary.BigEndian.AppendUint64(nil, r.Uint64()), Remote: w.remote}
	r.postAlone(q.peer, write)
	copy(w.region.bytes[windowStart:], write.Inline)

	switch {
	case r.oneIn(2):
		return
	case q.nextReceive():
		revoke := work.Send{Op: work.OpSendInvalidate, Invalidate: w.remote.Key}
		q.take(revoke, 0)
		r.postAlone(q.peer, revoke)
	default:
		r.postAlone(q, work.Send{Op: work.OpInvalidate, Invalidate: w.remote.Key})
	}
	if w.qp = nil; r.oneIn(3) {
		write.Inline = []byte("too late")
		r.doom(q.peer, write, work.StatusRemoteAccess)
	}
}
