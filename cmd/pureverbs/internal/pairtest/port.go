package pairtest

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/portcounters"
	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/rendezvous"
	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/uverbs"
)

// PortInfo describes a port for a report.
type PortInfo struct {
	// Name is that of the device, with "/2" after it for its second port.
	Name      string     `json:"name"`
	Driver    string     `json:"driver"`
	Firmware  string     `json:"firmware,omitempty"`
	GUID      string     `json:"guid"`
	PCI       string     `json:"pci,omitempty"`
	Model     string     `json:"model,omitempty"` // the IDs of the vendor and the part
	LinkLayer string     `json:"link_layer,omitempty"`
	Address   netip.Addr `json:"address,omitzero"` // its preferred GID
	MTU       int        `json:"mtu,omitempty"`
	Gbps      float64    `json:"gbps,omitempty"` // the speed of its link
	// Error says why the port cannot be tested, and what to do about it.
	Error string `json:"error,omitempty"`
}

// A Port is one end of a host's rails.
type Port struct {
	PortInfo
	device   *uverbs.Device // nil if it cannot be opened
	number   int
	counters portcounters.Reading // from before the tests
}

// PortsOf returns the ports of a device, which stays the caller's. pkey, unless it is 0, selects the partition.
func PortsOf(device *uverbs.Device, pkey uint16) (ports []*Port) {
	for i := range max(device.Info().Ports, 1) {
		p := &Port{PortInfo: describe(device.Info()), device: device, number: i + 1}
		if p.number > 1 {
			p.Name += fmt.Sprint("/", p.number)
		}
		if err := p.survey(pkey); err != nil {
			p.Error = err.Error()
		}
		ports = append(ports, p)
	}
	return ports
}

// UnusablePort stands for a device that cannot be opened.
func UnusablePort(info uverbs.DeviceInfo, cause error) *Port {
	p := &Port{PortInfo: describe(info)}
	p.Error = cause.Error()
	return p
}

func describe(info uverbs.DeviceInfo) PortInfo {
	return PortInfo{Name: info.Name, Driver: info.Driver, Firmware: info.Firmware, GUID: fmt.Sprintf("%016x", info.GUID), PCI: info.PCI}
}

func (p *Port) survey(pkey uint16) error {
	attr, err := p.device.Attr()
	if err != nil {
		return err
	}
	port, err := p.device.Port(p.number)
	if err != nil {
		return err
	}
	p.Model = fmt.Sprintf("%04x:%04x", attr.VendorID, attr.PartID)
	p.LinkLayer, p.Gbps = rendezvous.LinkLayer(p.device, port), port.Gbps
	p.counters, _ = p.device.Counters(p.number) // a container may hide them, and then none is seen to rise
	if _, err := session.OfferPort(p.device, p.number, pkey); err != nil {
		return err
	}
	source, mtu, err := p.device.Source(p.number, uverbs.GID{}, netip.Addr{})
	p.Address, p.MTU = source.Addr, mtu
	return err
}

// RisenErrors returns the port's error counters that have risen since PortsOf.
func (p *Port) RisenErrors() []portcounters.Change {
	if p.device == nil {
		return nil
	}
	now, _ := p.device.Counters(p.number) // a lost device has failed its tests already
	return portcounters.RisenErrors(p.counters, now)
}

// An offer is what the peer is told of a port: its addresses, or why it has none.
type offer struct {
	Name      string `json:"name"`
	LinkLayer string `json:"link_layer"`
	Advert    []byte `json:"advert,omitempty"`
	Error     string `json:"error,omitempty"`

	ends *session.Port // of a local port
}

// makeOffers looks at the ports anew, as one may have gone down since an earlier round.
func makeOffers(ports []*Port, pkey uint16) (offers []offer) {
	for _, p := range ports {
		o := offer{Name: p.Name, LinkLayer: p.LinkLayer, Error: p.Error}
		if p.device != nil {
			var err error
			o.ends, err = session.OfferPort(p.device, p.number, pkey)
			if err != nil {
				o.Error = err.Error()
			} else {
				o.Advert, o.Error = o.ends.Advert(), ""
			}
		}
		offers = append(offers, o)
	}
	return offers
}

func (o offer) usable() bool { return len(o.Advert) > 0 }

// namesake returns the index of the offer with the given name, or -1.
func namesake(offers []offer, name string) int {
	return slices.IndexFunc(offers, func(o offer) bool { return o.Name == name })
}

// summary is for the message that two ports cannot reach each other.
func (o offer) summary() string {
	return fmt.Sprintf("%s (%s)", o.Name, cmp.Or(o.Error, o.LinkLayer))
}

var errNoPorts = errors.New("a host has offered no port")
