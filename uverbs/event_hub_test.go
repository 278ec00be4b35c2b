package uverbs

import (
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/work"
)

// A killWatcher stands among a device's queues, and runs when it is killed.
type killWatcher func()

func (killWatcher) react(*Event) {}
func (w killWatcher) kill(error) { w() }

func TestALostDeviceRefusesPostsBeforeItsCQsTellOfIt(t *testing.T) {
	device, _, cq := openWithCQ(t)
	late := 0
	for range 1000 { // the queues are kept in no order
		device.adopt(device.events.newHandle(), killWatcher(func() {
			if _, err := cq.Poll(make([]work.Completion, 1)); err != nil {
				late++
			}
		}))
	}

	device.removed()
	_, err := cq.Poll(make([]work.Completion, 1))
	expect.Error(t, err, ErrDeviceLost)
	if late > 0 {
		t.Errorf("%d queues still took posts after the CQ had reported the loss", late)
	}
}
