package portcounters

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/routing"
)

const reportFormat = 1

// A Report says what a host's ports have done since the previous one.
type Report struct {
	Format int       `json:"format"`
	Time   time.Time `json:"time"`
	Ports  []Port    `json:"ports"`
}

// A Port is one port's part of a Report. A rate is nil if the port does not count
// that kind of traffic, or if the port was not there for the previous report.
type Port struct {
	Device string `json:"device"`
	Number int    `json:"port"`
	Active bool   `json:"active"`
	// Error says why the counters could not be read.
	Error string `json:"error,omitempty"`

	Interval        float64  `json:"interval_seconds"`
	SentBytes       *float64 `json:"sent_bytes_per_second,omitempty"`
	ReceivedBytes   *float64 `json:"received_bytes_per_second,omitempty"`
	SentPackets     *float64 `json:"sent_packets_per_second,omitempty"`
	ReceivedPackets *float64 `json:"received_packets_per_second,omitempty"`

	Troubles []Change `json:"troubles"`
	Counters Reading  `json:"counters"`
}

// A Monitor reads the counters of a host's ports again and again. It opens no device, so it needs
// neither a provider nor access to the device's node, and does not hold up the removal of a device.
type Monitor struct {
	system   kernel.System
	chosen   []kernel.Device // nil for all
	previous map[portID]sample
}

// A portID tells a device from a later one of the same name, whose counters start again.
type portID struct {
	index  int
	name   string
	number int
}

type sample struct {
	Reading
	at time.Time
}

// NewMonitor takes a first reading of the devices with the given names, or of those that the network
// interfaces with those names lead to. Without names it follows all devices, as they come and go.
func NewMonitor(system kernel.System, names []string) (*Monitor, error) {
	devices, err := system.Devices()
	if err != nil {
		return nil, fmt.Errorf("list RDMA devices: %w", err)
	}
	if len(devices) == 0 {
		return nil, fault.Explain(fault.ErrNoDevice, "there is no RDMA device; `pureverbs doctor` says how to get one")
	}
	m := &Monitor{system: system}
	for _, name := range names {
		found, err := find(system, devices, name)
		if err != nil {
			return nil, err
		}
		for _, device := range found {
			if indexOf(m.chosen, device.Name) < 0 {
				m.chosen = append(m.chosen, device)
			}
		}
	}
	m.read(devices)
	return m, nil
}

func indexOf(devices []kernel.Device, name string) int {
	return slices.IndexFunc(devices, func(device kernel.Device) bool { return device.Name == name })
}

// find returns the device with that name, or else all that the interface with that name leads to, as a bond of two cards does.
func find(system kernel.System, devices []kernel.Device, name string) (found []kernel.Device, _ error) {
	if i := indexOf(devices, name); i >= 0 {
		return devices[i : i+1], nil
	}
	host, err := routing.Survey(system, devices)
	if err != nil {
		return nil, err
	}
	for _, port := range host.Named(name) {
		found = append(found, *port.Device)
	}
	if found != nil {
		return found, nil
	}
	var known []string
	for _, device := range devices {
		known = append(known, device.Name)
	}
	return nil, fmt.Errorf("%w: none is named %q or sits on such an interface; choose from %s", fault.ErrNoDevice, name, strings.Join(known, ", "))
}

// Next reads every port, and compares that with the previous reading.
func (m *Monitor) Next() (Report, error) {
	devices, err := m.system.Devices()
	if err != nil {
		return Report{}, fmt.Errorf("list RDMA devices: %w", err)
	}
	return m.read(devices), nil
}

var errGone = errors.New("the device has been removed or renamed")

func (m *Monitor) read(present []kernel.Device) Report {
	report, samples := Report{Format: reportFormat, Time: time.Now().UTC(), Ports: []Port{}}, map[portID]sample{}
	devices := m.chosen
	if devices == nil {
		devices = present
	}
	for _, device := range devices {
		i := indexOf(present, device.Name)
		if i >= 0 {
			device = present[i]
		}
		for _, listed := range device.Ports {
			port := Port{Device: device.Name, Number: listed.Number, Active: listed.Active && i >= 0, Troubles: []Change{}, Counters: Reading{}}
			counters, err := Reading(nil), errGone
			if i >= 0 {
				counters, err = m.system.Counters(device, listed.Number)
			}
			if err == nil {
				// Each port has its own time, since a card may take milliseconds to answer.
				id := portID{device.Index, device.Name, listed.Number}
				samples[id] = sample{counters, time.Now()}
				port.compare(m.previous[id], samples[id])
			} else {
				port.Error = err.Error()
			}
			report.Ports = append(report.Ports, port)
		}
	}
	m.previous = samples
	return report
}

func (p *Port) compare(before, after sample) {
	if before.Reading == nil {
		before = after
	}
	p.Counters, p.Interval = after.Reading, after.at.Sub(before.at).Seconds()
	p.Troubles = append(p.Troubles, Troubles(before.Reading, after.Reading)...)
	rate := func(amount *uint64) *float64 {
		if amount == nil || p.Interval <= 0 {
			return nil
		}
		return new(float64(*amount) / p.Interval)
	}
	traffic := TrafficBetween(before.Reading, after.Reading)
	p.SentBytes, p.ReceivedBytes = rate(traffic.SentBytes), rate(traffic.ReceivedBytes)
	p.SentPackets, p.ReceivedPackets = rate(traffic.SentPackets), rate(traffic.ReceivedPackets)
}
