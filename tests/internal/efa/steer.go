package efa

import (
	"fmt"

	"github.com/pureverbs/pureverbs/tests/internal/efa/control"
)

// steer carries out a request of a test in the guest.
func (f *fabric) steer(request control.Request) (reply control.Reply, err error) {
	if request.Card < 0 || request.Card >= len(f.cards) {
		return reply, fmt.Errorf("there is no card %d", request.Card)
	}
	d := f.cards[request.Card]
	q := d.qps[request.QPN]
	switch request.Verb {
	case control.VerbBlock:
		d.blocked = request.On
	case control.VerbCorrupt:
		reply.WasOn = d.corruption.Arm(request.Number)
	case control.VerbMisuse:
		reply.Misuse = f.TakeMisuse()
	case control.VerbRecord:
		if q == nil {
			return reply, fmt.Errorf("%v has no QP %d", d, request.QPN)
		}
		reply.Recording, q.recording = q.recording, nil
		if request.On {
			q.recording = new(control.Recording)
		}
	default:
		return reply, fmt.Errorf("no verb %q", request.Verb)
	}
	return reply, nil
}
