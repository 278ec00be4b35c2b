package uverbs

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/work"
)

func TestDrainOnHardwareAwaitsTheLastSharedReceive(t *testing.T) {
	device, pd, cq := openWithCQ(t)
	srq, err := pd.NewSRQ(SRQConfig{})
	expect.OK(t, err)
	qp, err := pd.NewQP(QPConfig{SendCQ: cq, SRQ: srq})
	expect.OK(t, err)
	device.caps.HoldsSharedReceives = true
	expect.OK(t, qp.Connect(qp.Endpoint(), ConnectConfig{}))

	device.events.disown(qp.handle) // holds the event back
	expect.OK(t, qp.Fail())
	if drained, err := qp.drainStep(); drained || err != nil {
		t.Fatalf("ahead of the event, drained is %v and the error %v", drained, err)
	}
	qp.react(&Event{Type: EventQPLastReceive})
	if drained, err := qp.drainStep(); !drained || err != nil {
		t.Fatalf("after the event, drained is %v and the error %v", drained, err)
	}
}

func TestAnEventFlushesReceivesThatWerePostedAheadOfIt(t *testing.T) {
	_, pd, cq := openWithCQ(t)
	qp, err := pd.NewQP(QPConfig{SendCQ: cq})
	expect.OK(t, err)
	expect.OK(t, qp.Connect(qp.Endpoint(), ConnectConfig{}))
	expect.OK(t, qp.modify(StateError, modification{})) // as the device does by itself, without telling the library
	_, err = qp.PostRecv(work.Recv{ID: 7})
	expect.OK(t, err)

	qp.react(&Event{Type: EventQPAccessError})
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var done [1]work.Completion
	_, err = cq.Wait(ctx, done[:])
	expect.OK(t, err)
	if done[0].ID != 7 || done[0].Status != work.StatusFlushed {
		t.Errorf("got %+v", done[0])
	}
}

func TestEventsOfAnEarlierConnectionAreIgnored(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		device, pd, cq := openWithCQ(t)
		srq, err := pd.NewSRQ(SRQConfig{})
		expect.OK(t, err)
		qp, err := pd.NewQP(QPConfig{SendCQ: cq, SRQ: srq})
		expect.OK(t, err)
		device.caps.HoldsSharedReceives = true
		device.events.disown(qp.handle) // holds the events back
		expect.OK(t, qp.Fail())
		expect.OK(t, qp.Reset())
		expect.OK(t, qp.Connect(qp.Endpoint(), ConnectConfig{}))

		qp.react(&Event{Type: EventQPAccessError})
		qp.react(&Event{Type: EventQPLastReceive})
		time.Sleep(time.Minute)
		expect.OK(t, qp.Err())
		qp.react(&Event{Type: EventQPAccessError})
		expect.OK(t, qp.Fail())
		time.Sleep(time.Minute)
		expect.Error(t, qp.Err(), ErrState, "Fail or Drain")
		if drained, err := qp.drainStep(); drained || err != nil {
			t.Fatalf("ahead of this connection's event, drained is %v and the error %v", drained, err)
		}

		qp.react(&Event{Type: EventQPAccessError})
		qp.react(&Event{Type: EventQPLastReceive})
		expect.Error(t, qp.Err(), ErrState, EventQPAccessError.String())
		if drained, err := qp.drainStep(); !drained || err != nil {
			t.Fatalf("after this connection's event, drained is %v and the error %v", drained, err)
		}
	})
}

func TestAnEventCountsThatComesAheadOfTheErrorState(t *testing.T) {
	for _, drain := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			_, pd, cq := openWithCQ(t)
			qp, err := pd.NewQP(QPConfig{SendCQ: cq})
			expect.OK(t, err)
			expect.OK(t, qp.Reset())
			expect.OK(t, qp.Init(InitAttr{}))
			expect.OK(t, qp.ReadyToReceive(ReceiveAttr{Remote: qp.Endpoint()}))

			qp.react(&Event{Type: EventQPAccessError})
			expect.OK(t, qp.modify(StateError, modification{}))
			if drain {
				expect.OK(t, qp.Drain(t.Context()))
			} else {
				time.Sleep(time.Second)
			}
			expect.Error(t, qp.Err(), ErrState, EventQPAccessError.String())
		})
	}
}

func TestAnOldEventIsNotBlamedOnALaterConnection(t *testing.T) {
	for _, connected := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			_, pd, cq := openWithCQ(t)
			qp, err := pd.NewQP(QPConfig{SendCQ: cq})
			expect.OK(t, err)
			expect.OK(t, qp.Reset())
			if connected {
				expect.OK(t, qp.Connect(qp.Endpoint(), ConnectConfig{}))
			}

			qp.react(&Event{Type: EventQPAccessError})
			if connected {
				expect.OK(t, qp.Reset())
			}
			expect.OK(t, qp.Connect(qp.Endpoint(), ConnectConfig{}))
			expect.OK(t, qp.modify(StateError, modification{})) // a failure whose own cause is still on its way
			time.Sleep(time.Minute)
			expect.OK(t, qp.Err())
		})
	}
}
