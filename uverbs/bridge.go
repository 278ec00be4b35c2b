package uverbs

import (
	"time"

	"github.com/pureverbs/pureverbs/internal/bridge"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/internal/region"
)

func init() {
	bridge.Set(&bridge.Hooks[Device, PD, CQ, QP]{
		Open:    openByName,
		OpenFor: openForPeer,
		Drivers: drivers,
		Kernel:  func(d *Device) (kernel.System, kernel.Device) { return d.kernel.System, d.kernel.Device },
		Caps:    func(d *Device) *provider.Caps { return &d.caps },
		AckTimeout: func(d *Device, suggested uint8) time.Duration {
			timeout, _ := d.defaultTimers()
			if d.caps.AckTimeout != 0 {
				return timeout
			}
			return max(timeout, timeoutDuration(min(suggested, maxTimerCode)))
		},
		Regions: func(pd *PD) *region.Index { return &pd.regions },
		OnEvent: (*CQ).onEvent,
		Arm:     func(q *CQ) error { return q.node.wrap("wait", q.arm(armedForAll)) },
		Queues: func(q *QP) (qp provider.QP, sendCQ, recvCQ provider.CQ, err error) {
			err = q.node.do("reach its rings", func() error {
				qp, sendCQ, recvCQ = q.queue, q.config.SendCQ.queue, q.config.RecvCQ.queue
				return nil
			})
			return qp, sendCQ, recvCQ, err
		},
	})
}
