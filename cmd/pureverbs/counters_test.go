package main

import (
	"context"
	"errors"
	"io/fs"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A scriptedHost shows the next of its moments each time that its devices are listed.
type scriptedHost struct {
	kernel.System
	moments [][]scriptedDevice
	now     []scriptedDevice
}

type scriptedDevice struct {
	index    int
	name     string            // "x" and "x-twin" are both on the interface "on-x"
	counters map[string]uint64 // nil if they cannot be read
}

func (h *scriptedHost) Devices() (devices []kernel.Device, _ error) {
	if len(h.moments) > 0 {
		h.now, h.moments = h.moments[0], h.moments[1:]
	}
	for _, d := range h.now {
		devices = append(devices, kernel.Device{Index: d.index, Name: d.name, Ports: []kernel.Port{{Number: 1, Active: true, Netdev: "on-" + strings.TrimSuffix(d.name, "-twin")}}})
	}
	return devices, nil
}

func (h *scriptedHost) Counters(device kernel.Device, _ int) (map[string]uint64, error) {
	for _, d := range h.now {
		if d.name == device.Name && d.counters != nil {
			return d.counters, nil
		}
	}
	return nil, fs.ErrPermission
}

// watchMoments runs the command for as long as the host has moments, on a clock that starts in 2000.
func watchMoments(t *testing.T, w counterWatch, moments ...[]scriptedDevice) (output string, err error) {
	system := testbed.InProcess(t, 1)[0].System
	synctest.Test(t, func(t *testing.T) {
		var out strings.Builder
		w.interval, w.reports = 2*time.Second, len(moments)-1
		err = w.run(t.Context(), &scriptedHost{System: system, moments: moments}, &out)
		output = out.String()
	})
	return output, err
}

type counts = map[string]uint64

func TestCountersTable(t *testing.T) {
	got, err := watchMoments(t, counterWatch{}, []scriptedDevice{
		{1, "mlx5_0", counts{"port_xmit_data": 0, "port_rcv_data": 0, "symbol_error": 65535, "packet_seq_err": 3, "np_cnp_sent": 1, "out_of_buffer": 4}},
		{2, "rxe\x1b", counts{"sent_pkts": 10, "rcvd_pkts": 10, "send_err": 9}},
	}, []scriptedDevice{
		{1, "mlx5_0", counts{"port_xmit_data": 6.25e9, "port_rcv_data": 1e6, "symbol_error": 65535, "packet_seq_err": 5, "np_cnp_sent": 8, "out_of_buffer": 4}},
		{2, "rxe\x1b", counts{"sent_pkts": 30, "rcvd_pkts": 16, "send_err": 1}},
		{3, "hidden", nil},
	})
	expect.OK(t, err)
	want := `DEVICE   PORT  STATE    TX Gb/s  RX Gb/s  TX PACKETS/s  RX PACKETS/s  NEW ERRORS
mlx5_0   1     active   100.000  0.016    -             -             2
rxe\x1b  1     active   -        -        10            3             1
hidden   1     unknown  -        -        -             -             -

hidden port 1: permission denied

DEVICE   PORT  COUNTER         NEW  TOTAL  MEANING
mlx5_0   1     np_cnp_sent     7    8      notice: this port told a sender of congestion
mlx5_0   1     packet_seq_err  2    5      error: the peer reported lost packets
mlx5_0   1     symbol_error    0    65535  error: bit errors on the link; check the cable (the counter is full, and hides further events until it is cleared)
rxe\x1b  1     send_err        1    1      error: the network interface did not take a packet (the counter has started again)
`
	if got != want {
		t.Errorf("got\n%swant\n%s", got, want)
	}
}

// The device is chosen twice, once by its interface. It goes, and another takes its name.
func TestCountersJSONFollowsADeviceThatIsReplaced(t *testing.T) {
	other := scriptedDevice{9, "other", counts{}}
	got, err := watchMoments(t, counterWatch{json: true, devices: []string{"on-efa_0", " efa_0\r", ""}},
		[]scriptedDevice{other, {1, "efa_0", counts{"tx_bytes": 100, "rx_drops": 1}}},
		[]scriptedDevice{other, {1, "efa_0", counts{"tx_bytes": 105, "rx_drops": 3}}},
		[]scriptedDevice{other, {2, "efa_0", counts{"tx_bytes": 900, "rx_drops": 0}}},
		[]scriptedDevice{other})
	expect.OK(t, err)
	want := `{"format":1,"time":"2000-01-01T00:00:02Z","ports":[{"device":"efa_0","port":1,"active":true,"interval_seconds":2,"sent_bytes_per_second":2.5,` +
		`"troubles":[{"name":"rx_drops","severity":"error","meaning":"a packet arrived and was dropped","increase":2,"total":3}],"counters":{"rx_drops":3,"tx_bytes":105}}]}
{"format":1,"time":"2000-01-01T00:00:04Z","ports":[{"device":"efa_0","port":1,"active":true,"interval_seconds":0,"troubles":[],"counters":{"rx_drops":0,"tx_bytes":900}}]}
{"format":1,"time":"2000-01-01T00:00:06Z","ports":[{"device":"efa_0","port":1,"active":false,"error":"the device has been removed or renamed","interval_seconds":0,"troubles":[],"counters":{}}]}
`
	if got != want {
		t.Errorf("got\n%swant\n%s", got, want)
	}
}

func TestCountersShowEveryDeviceOfAnInterface(t *testing.T) {
	moment := []scriptedDevice{{1, "card", counts{}}, {2, "other", counts{}}, {3, "card-twin", counts{}}}
	got, err := watchMoments(t, counterWatch{devices: []string{"on-card"}}, moment, moment)
	if err != nil || strings.Count(got, "\ncard") != 2 || strings.Contains(got, "other") {
		t.Errorf("got %v and\n%s", err, got)
	}
}

func TestCountersRedrawsOnlyATerminal(t *testing.T) {
	moment := []scriptedDevice{{1, "rxe0", counts{}}}
	for redraw, clears := range map[bool]int{false: 0, true: 2} {
		got, err := watchMoments(t, counterWatch{redraw: redraw}, moment, moment, moment)
		if err != nil || strings.Count(got, "\x1b[H") != clears || strings.Count(got, ", every 2s\nDEVICE") != 2 {
			t.Errorf("with redraw %v: got %q, %v", redraw, got, err)
		}
	}
}

func TestCountersEndsOnlyWhenStopped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		stop := errors.New("stop")
		ctx, cancel := context.WithTimeoutCause(t.Context(), time.Minute+time.Millisecond, stop)
		defer cancel()
		var out strings.Builder
		err := (&counterWatch{interval: time.Second, json: true}).run(ctx, &scriptedHost{now: []scriptedDevice{{1, "rxe0", counts{}}}}, &out)
		if reports := strings.Count(out.String(), "\n"); !errors.Is(err, stop) || reports != 60 {
			t.Errorf("got %d reports and %v, want 60", reports, err)
		}
	})
}

func TestCountersExplainsMissingDevices(t *testing.T) {
	_, err := watchMoments(t, counterWatch{}, nil, nil)
	expect.Error(t, err, uverbs.ErrNoDevice, "pureverbs doctor")
	_, err = watchMoments(t, counterWatch{devices: []string{"rxe0 rxe1"}}, []scriptedDevice{{1, "rxe0", counts{}}}, nil)
	expect.Error(t, err, uverbs.ErrNoDevice, `"rxe1"`, "choose from rxe0")
}

func TestIntervalAsPeopleTypeIt(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"2": 2 * time.Second, "0.5": time.Second / 2, ".1": time.Second / 10, "250MS": time.Second / 4, "1m\r\n": time.Minute,
		"0": 0, "-1": 0, "10ms": 0, "25h": 0, "": 0, "NaN": 0, "1,5": 0,
	} {
		var w counterWatch
		if err := w.setInterval(text); w.interval != want || (err == nil) != (want != 0) {
			t.Errorf("%q gives %v, %v", text, w.interval, err)
		}
	}
	execute(t.Context(), "counters", "-i", "0").want(t, exitUsage, "from 100ms to 24h")
	execute(t.Context(), "counters", "-n", "-1").want(t, exitUsage, "whole number from 0")
}
