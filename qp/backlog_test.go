package qp_test

import (
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/uverbs"
)

// dialAll starts count dials, and returns how many have returned and the function that waits for them all.
func dialAll(t *testing.T, node *testbed.Node, listener *qp.Listener, count int) (*atomic.Int32, func() error) {
	var (
		all      sync.WaitGroup
		returned atomic.Int32
	)
	errs := make([]error, count)
	for i := range errs {
		all.Go(func() {
			var conn *qp.Conn
			if conn, errs[i] = qp.Dial(t.Context(), listener.Addr().String(), on(node, qp.Config{Spin: -1})); errs[i] == nil {
				keep(t, conn, nil)
			}
			returned.Add(1)
		})
	}
	return &returned, func() error {
		all.Wait()
		return errors.Join(errs...)
	}
}

func acceptAll(t *testing.T, listener *qp.Listener, count int) {
	for range count {
		conn, err := listener.Accept(t.Context())
		keep(t, conn, err)
	}
}

func TestDialersBeyondTheBacklogWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		nodes := testbed.InProcess(t, 2)
		listener := listen(t, nodes[1], qp.Config{Backlog: 3, Spin: -1})
		returned, wait := dialAll(t, nodes[0], listener, 8)
		time.Sleep(30 * time.Second)
		if got := returned.Load(); got != 3 {
			t.Errorf("%d dials have returned before any Accept", got)
		}
		acceptAll(t, listener, 8)
		expect.OK(t, wait())
	})
	_, err := qp.Listen(":0", on(testbed.One(t), qp.Config{Backlog: 1 << 20}))
	expect.Error(t, err, uverbs.ErrInvalid, "Backlog", "65536")
}

// slowMachine takes longer for a question about its device than a listener gives a dialer for anything.
type slowMachine struct{ kernel.System }

func (m slowMachine) CurrentName(dev kernel.Device) (string, error) {
	time.Sleep(11 * time.Second)
	return m.System.CurrentName(dev)
}

func TestSlowListenerDropsNobody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		nodes := testbed.InProcess(t, 2)
		listener := listen(t, nodes[1].Through(t, slowMachine{nodes[1].System}), qp.Config{Backlog: 2, Spin: -1})
		_, wait := dialAll(t, nodes[0], listener, 6)
		accepted := background(func() error { acceptAll(t, listener, 6); return nil })
		expect.OK(t, errors.Join(wait(), accepted()))
	})
}

func TestListenerThatClosesTellsItsWaitingDialers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		nodes := testbed.InProcess(t, 2)
		listener := listen(t, nodes[1], qp.Config{Backlog: 1, Spin: -1})
		_, wait := dialAll(t, nodes[0], listener, 4)
		synctest.Wait()
		expect.OK(t, listener.Close())
		err := wait()
		expect.Error(t, err, uverbs.ErrRejected, "the listener has closed", "the listener is closed")
		if strings.Contains(err.Error(), "no reason") {
			t.Error(err)
		}
	})
}
