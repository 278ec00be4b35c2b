package cm_test

import (
	"context"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pureverbs/pureverbs/cm"
	"github.com/pureverbs/pureverbs/internal/sim"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestDeviceRemoval(t *testing.T) {
	nodes := testbed.InProcess(t, 2)
	a, b := nodes[0], nodes[1]
	ctx := testbed.Context(t)
	_, server := connect(t, a, b)
	bound, wildcard := listen(t, b), listenOn(t, ":0", cm.Config{Device: b.Device})
	resolved := resolve(t, b.Device, at(a.Addr, 7471))
	client := resolve(t, a.Device, bound.Addr().String())
	connected := client.start(ctx, cm.Params{})
	request := next(t, b.Device, bound)

	b.System.(*sim.Device).Unplug()
	expect.Error(t, ended(t, server.Conn), uverbs.ErrDeviceLost)
	expect.Error(t, ended(t, resolved.Conn), uverbs.ErrDeviceLost)
	expect.Error(t, request.Accept(ctx, request.qp, cm.Params{}), uverbs.ErrDeviceLost)
	for _, listener := range []*cm.Listener{bound, wildcard} {
		_, err := listener.Next(ctx)
		expect.Error(t, err, uverbs.ErrDeviceLost)
	}
	_, err := cm.Listen(":0", cm.Config{Device: b.Device})
	expect.Error(t, err, uverbs.ErrDeviceLost)
	expect.OK(t, client.Close())
	expect.Error(t, <-connected, uverbs.ErrClosed)
}

func TestAddressChange(t *testing.T) {
	nodes := testbed.InProcess(t, 2)
	client, server := connect(t, nodes[0], nodes[1])
	nodes[0].System.(*sim.Device).FailOver()
	expect.Error(t, ended(t, client.Conn), syscall.ENETRESET, "address moved")
	client.wantState(t, uverbs.StateError)
	expect.Error(t, ended(t, server.Conn), cm.ErrDisconnected)
}

// The clock is virtual, because the connection manager keeps trying for over a minute.
func TestPartition(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		nodes := testbed.InProcess(t, 2)
		a, b := nodes[0], nodes[1]
		listener := listen(t, b)
		leaver, stayer := connect(t, a, b)
		heal := testbed.Cut(t, a, b)

		client := resolve(t, a.Device, listener.Addr().String())
		expect.Error(t, client.Connect(t.Context(), client.qp, cm.Params{}), syscall.ETIMEDOUT, "4791")
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		client = resolve(t, a.Device, listener.Addr().String())
		expect.Error(t, client.Connect(ctx, client.qp, cm.Params{}), context.DeadlineExceeded, "4791")

		expect.OK(t, leaver.Disconnect())
		client = resolve(t, a.Device, listener.Addr().String())
		connected := client.start(t.Context(), cm.Params{})
		time.Sleep(10 * time.Second)
		expect.OK(t, stayer.Err())
		heal()
		expect.Error(t, ended(t, stayer.Conn), cm.ErrDisconnected)
		server := next(t, b.Device, listener)
		expect.OK(t, server.Accept(t.Context(), server.qp, cm.Params{}))
		expect.OK(t, <-connected)
	})
}
