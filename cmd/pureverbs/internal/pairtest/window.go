package pairtest

import (
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// windows has each host write through two bindings of the other's window.
// The window's owner revokes the first binding, and its peer the second.
func (r *rail) windows(s *stage) error {
	write := request{op: work.OpWrite, size: r.settings.MTU + 1}
	l, err := r.openLane(s, laneConfig{transport: uverbs.RC, depth: shallowDepth, area: 2 * strideFor(write.size), windows: true})
	if err != nil {
		return err
	}
	window, err := l.qp.PD().NewMW()
	if err != nil {
		return err
	}
	key, err := l.writeThrough(window, write)
	if err != nil {
		return err
	}
	if err := l.do(work.Send{Op: work.OpInvalidate, Invalidate: key}); err != nil {
		return err
	}
	if key, err = l.writeThrough(window, write); err != nil {
		return err
	}
	return l.revokeEachOther(key)
}

// writeThrough binds the window to the whole region, and uses the peer's in place of its region. It returns the window's key.
func (l *lane) writeThrough(window *uverbs.MW, write request) (key uint32, err error) {
	bind, err := window.Bind(l.mr, 0, 2*l.area, uverbs.RemoteWrite)
	if err != nil {
		return 0, err
	}
	if err := l.do(bind); err != nil {
		return 0, err
	}
	if l.remote, err = swap(l.stage, bind.Remote); err != nil {
		return 0, err
	}
	return bind.Remote.Key, l.exchange(&batch{requests: []request{write}})
}

func (l *lane) revokeEachOther(ownKey uint32) error {
	if _, err := l.postRecv(work.Recv{}); err != nil {
		return err
	}
	if err := l.stage.sync(); err != nil {
		return err
	}
	if _, err := l.qp.PostSend(work.Send{Op: work.OpSendInvalidate, Invalidate: l.remote.Key}); err != nil {
		return err
	}
	for range 2 { // the send and the receive
		done, err := l.wait(l.stage.ctx, make([]work.Completion, 1))
		if err != nil {
			return err
		}
		if c := done[0]; c.Op.IsRecv() && c.Invalidated != ownKey {
			return failf(CauseCorrupt, "the peer's send has revoked the key %#x, and should have revoked %#x", c.Invalidated, ownKey)
		}
	}
	return nil
}
