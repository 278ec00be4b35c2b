//go:build kernel && linux

package main

import (
	"encoding/json"
	"errors"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/portcounters"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/internal/test/testlink"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// betweenReports runs the command on the kernel, and calls act between its two reports. It returns the second.
func betweenReports(t *testing.T, act func(), devices ...string) portcounters.Report {
	t.Helper()
	out := &reportLog{afterFirst: act}
	w := counterWatch{devices: devices, interval: shortestInterval, reports: 2, json: true}
	expect.OK(t, w.run(testbed.Context(t), kernel.Host(), out))
	return out.reports[1]
}

type reportLog struct {
	afterFirst func()
	reports    []portcounters.Report
}

func (l *reportLog) Write(line []byte) (int, error) {
	var report portcounters.Report
	err := json.Unmarshal(line, &report)
	l.reports = append(l.reports, report)
	if len(l.reports) == 1 {
		l.afterFirst()
	}
	return len(line), err
}

func TestCountersSeeTrafficAndLoss(t *testing.T) {
	a, b := testbed.Pair(t)
	ctx := testbed.Context(t)
	listener, err := qp.Listen(b.Addr.String()+":0", qp.Config{Device: b.Device})
	expect.OK(t, err)
	defer listener.Close()
	sender, err := qp.Dial(ctx, listener.Addr().String(), qp.Config{Device: a.Device, QP: uverbs.ConnectConfig{AckTimeout: 100 * time.Millisecond, Retries: 2}})
	expect.OK(t, err)
	defer sender.Close()
	receiver, err := listener.Accept(ctx)
	expect.OK(t, err)
	defer receiver.Close()

	const messages, size = 50, 4000 // of one packet each
	message := make([]byte, size)
	busy := betweenReports(t, func() {
		for range messages {
			expect.OK(t, sender.Send(ctx, message))
			_, err := receiver.Recv(ctx, message)
			expect.OK(t, err)
		}
	}, a.Name).Ports[0]
	if packets := math.Round(*busy.SentPackets * busy.Interval); packets < messages || packets > 4*messages {
		t.Errorf("%d messages took %v packets: %+v", messages, packets, busy)
	}
	if !a.IsRxe() {
		if bytes := math.Round(*busy.SentBytes * busy.Interval); bytes < messages*size || bytes > 2*messages*size {
			t.Errorf("%d bytes count as %v: %+v", messages*size, bytes, busy)
		}
		return
	}

	lossy := betweenReports(t, func() {
		defer testbed.Cut(t, a, b)()
		unsent := sender.Send(ctx, message)
		_, unanswered := sender.Recv(ctx, message)
		expect.Error(t, errors.Join(unsent, unanswered), work.StatusRetryExceeded)
	}, a.Name).Ports[0]
	if !slices.ContainsFunc(lossy.Troubles, func(c portcounters.Change) bool { return c.Name == "retry_exceeded_err" && c.Increase > 0 }) {
		t.Errorf("the failure does not show in %+v", lossy)
	}
	execute(ctx, "counters", "-i", "0.1", "-d", a.Device.Info().Netdev).want(t, 0, a.Name, "active", "the peer never answered")
}

func TestCountersHoldNoDeviceOpen(t *testing.T) {
	link := testlink.Rxe(t, "watched")
	report := betweenReports(t, func() { execute(t.Context(), "link", "del", link.Name).want(t, 0) }, link.Name)
	execute(t.Context(), "link", "add", link.Name, "watchednic").want(t, 0)
	if port := report.Ports[0]; port.Active || !strings.Contains(port.Error, "removed") {
		t.Errorf("a deleted device shows as %+v", port)
	}
}
