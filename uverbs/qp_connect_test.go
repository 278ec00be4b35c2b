package uverbs

import (
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/work"
)

func openWithCQ(t *testing.T) (*Device, *PD, *CQ) {
	device, err := openByName(diagnosedMachine(t), "")
	expect.OK(t, err)
	t.Cleanup(func() { device.Close() })
	pd, err := device.NewPD()
	expect.OK(t, err)
	cq, err := device.NewCQ(CQConfig{})
	expect.OK(t, err)
	return device, pd, cq
}

func TestHardwareIsHeldToItsPortsLongestMessage(t *testing.T) {
	device, pd, cq := openWithCQ(t)
	qp, err := pd.NewQP(QPConfig{SendCQ: cq})
	expect.OK(t, err)

	device.caps.MaxMessage, qp.port.MaxMessage = 0, 1<<30 // as a ConnectX states it
	expect.OK(t, qp.Connect(qp.Endpoint(), ConnectConfig{}))
	_, err = qp.PostSend(work.Send{Local: []work.SGE{{Len: 1<<30 + 1}}})
	expect.Error(t, err, ErrInvalid, "limit of 1073741824")
}
