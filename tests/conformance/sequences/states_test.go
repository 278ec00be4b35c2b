package sequences

import (
	"errors"
	"fmt"
	"time"

	"github.com/pureverbs/pureverbs/uverbs"
)

func (r *run) connect() { r.connectSome(uverbs.RC) }

// connectSome connects two queue pairs to each other, if they let it. It first resets those that have failed.
func (r *run) connectSome(transport uverbs.Transport) {
	idle := func(q *qp) bool { return q.transport == transport && !q.linked() }
	a := pick(r, r.qps, idle)
	b := pick(r, r.qps, func(q *qp) bool { return idle(q) && q != a })
	if a == b {
		return
	}
	for _, q := range []*qp{a, b} {
		if q.state != uverbs.StateInit && !r.oneIn(6) {
			r.reset(q)
		}
	}
	toA, toB := a.real.Endpoint(), b.real.Endpoint()
	r.connectTo(a, b, toB)
	r.connectTo(b, a, toA)
}

func (r *run) connectTo(q, peer *qp, remote uverbs.Endpoint) {
	err := q.real.Connect(remote, uverbs.ConnectConfig{RNRRetries: uverbs.NoRetries})
	if r.judge(fmt.Sprintf("%v.Connect(%v)", q, peer), err, closed(q.object), invalid(q.transport == uverbs.UD), q.notIn(uverbs.StateInit, uverbs.StateReset)) {
		q.state, q.peer = uverbs.StateReadyToSend, peer
	}
}

func (r *run) activate() {
	q := pick(r, r.qps, func(q *qp) bool { return q.transport == uverbs.UD })
	if q != nil && r.judge(q.name+".Activate", q.real.Activate(), closed(q.object), invalid(q.transport != uverbs.UD), q.notIn(uverbs.StateInit, uverbs.StateReset)) {
		q.state = uverbs.StateReadyToSend
	}
}

// reset gives q a new Endpoint, so whoever was connected to it is no longer.
func (r *run) reset(q *qp) {
	if !r.judge(q.name+".Reset", q.real.Reset(), closed(q.object)) {
		return
	}
	q.state, q.own, q.peer = uverbs.StateReset, nil, nil
	r.unbind(func(w *mw) bool { return w.qp == q })
	for _, other := range r.qps {
		if other.peer == q {
			other.peer = nil
		}
	}
}

func (r *run) drain(q *qp) {
	if r.judge(q.name+".Drain", q.real.Drain(r.ctx), closed(q.object)) {
		q.fail()
	}
}

func (r *run) transition() {
	q := pick(r, r.qps)
	if q == nil {
		return
	}
	switch gone := closed(q.object); r.IntN(7) {
	case 0:
		r.reset(q)
	case 1:
		r.drain(q)
	case 2:
		if r.judge(q.name+".Fail", q.real.Fail(), gone) {
			q.fail()
		}
	case 3:
		if r.judge(q.name+".Init", q.real.Init(uverbs.InitAttr{}), gone, q.notIn(uverbs.StateReset, uverbs.StateInit)) {
			q.state = uverbs.StateInit
		}
	case 4:
		r.judge(q.name+".ReadyToSend", q.real.ReadyToSend(uverbs.SendAttr{}), gone, q.notIn(uverbs.StateReadyToReceive))
	case 5:
		err := q.real.Update(uverbs.UpdateAttr{RNRDelay: time.Millisecond})
		r.judge(q.name+".Update", err, gone, invalid(q.transport != uverbs.RC), q.notIn(uverbs.StateReadyToSend))
	case 6:
		r.judge(q.name+".Resume", q.real.Resume(), gone, q.notIn(uverbs.StatePaused))
		r.pause(q)
	}
}

// pause pauses and resumes.
func (r *run) pause(q *qp) {
	cannot := unsupported(!r.node.Device.Features().Pause)
	if r.judge(q.name+".Pause", q.real.Pause(), closed(q.object), q.notIn(uverbs.StateReadyToSend), cannot) {
		var err error
		for err = q.real.Resume(); errors.Is(err, uverbs.ErrState) && r.ctx.Err() == nil; err = q.real.Resume() {
			time.Sleep(time.Millisecond) // until the device has paused
		}
		r.judge(q.name+".Resume", err)
	}
}

func (r *run) query() {
	q := pick(r, r.qps)
	if q == nil {
		return
	}
	attr, err := q.real.Query()
	if r.judge(q.name+".Query", err, closed(q.object)) && (attr.State != q.state || (q.real.Err() != nil) != (q.state == uverbs.StateError)) {
		r.fatalf("it is in state %q with the error %v, but should be in %q", attr.State, q.real.Err(), q.state)
	}
}
