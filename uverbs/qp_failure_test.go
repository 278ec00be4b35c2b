package uverbs

import (
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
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
