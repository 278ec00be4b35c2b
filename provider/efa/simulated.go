package efa

import (
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// A simulated device cannot see a store to a doorbell, and must be told. These wrappers tell it, so that real devices pay nothing for that.

func (c *context) simulated() bool { return c.Kernel.Device.Stored != nil }

type simulatedQP struct{ *QP }

func (q simulatedQP) PostSend(reqs []work.Send) (int, error) {
	return q.sendInParts(reqs, q.context.Kernel.Device.Stored)
}

func (q simulatedQP) PostRecv(reqs []work.Recv) (int, error) {
	posted, err := q.QP.PostRecv(reqs)
	if posted > 0 {
		q.context.Kernel.Device.Stored(q.recvRing.doorbell)
	}
	return posted, err
}

type simulatedCQ struct{ *CQ }

func (q simulatedCQ) Poll(dst []work.Completion) (int, error) {
	consumed := q.consumed
	n, err := q.CQ.Poll(dst)
	if q.consumed != consumed {
		q.context.Kernel.Device.Stored(q.doorbell)
	}
	return n, err
}

func (q simulatedCQ) Arm(solicited bool) error {
	err := q.CQ.Arm(solicited)
	q.context.Kernel.Device.Stored(q.doorbell)
	return err
}

// ownCQ returns the CQ behind a result of NewCQ.
func ownCQ(cq provider.CQ) *CQ {
	if wrapped, is := cq.(simulatedCQ); is {
		return wrapped.CQ
	}
	return cq.(*CQ)
}
