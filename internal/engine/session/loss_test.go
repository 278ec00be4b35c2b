package session

import (
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// likeRxe returns foreign connections whose devices claim rxe's faults.
func likeRxe(t *testing.T) (a, b *Conn) {
	a, b = joined(t, Config{Foreign: true}, Config{Foreign: true, MaxMessage: 64})
	for _, c := range []*Conn{a, b} {
		c.attachment.Poller().Exclusively(func() { verbs.Caps(c.domain.Device()).FailsOnRepeats = true })
	}
	return a, b
}

// An overrun stands in for a message that rxe has garbled, which ends with the same statuses.
func TestAgreedSizesAreNotBlamed(t *testing.T) {
	for _, agreed := range []bool{false, true} {
		a, b := likeRxe(t)
		if agreed {
			a.AgreeOnSizes()
			b.AgreeOnSizes()
		}
		ctx := testbed.Context(t)
		for _, err := range []error{a.Send(ctx, work.OpSend, make([]byte, 65), 0), b.Recv(ctx, nil).Err} {
			if err == nil || strings.Contains(err.Error(), "a fault of Soft-RoCE") != agreed || strings.Contains(err.Error(), "buffer") == agreed {
				t.Errorf("with sizes agreed %t: got %v", agreed, err)
			}
		}
	}
}

func TestRefusedReadNamesTheFaultOfRxe(t *testing.T) {
	a, b := likeRxe(t)
	region, err := b.domain.pd.Alloc(8, uverbs.LocalWrite)
	expect.OK(t, err)
	remote := region.Remote()
	remote.Len = 8
	expect.Error(t, a.Transfer(testbed.Context(t), work.OpRead, remote, make([]byte, 8), 0), work.StatusRemoteAccess)
	expect.Error(t, a.qp.Err(), work.StatusRemoteAccess, "sent again after an empty write")
}
