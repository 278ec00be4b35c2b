package session

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/routing"
	"github.com/pureverbs/pureverbs/uverbs"
)

// An offer lists the local ends that a connection could use. It keeps their devices open until it is closed.
type offer struct {
	system   kernel.System
	ends     []localEnd
	borrowed []func() error
}

// A localEnd is a port and one of its GIDs.
type localEnd struct {
	advert
	device *uverbs.Device
	port   uverbs.PortAttr
	gid    uverbs.GID
}

func (e localEnd) String() string { return fmt.Sprintf("%v on %s", e.addr, e.device.Name()) }

// newOffer lists the active ports that config allows, the fastest first. streamAddr,
// if valid, is the local address of the stream over which the peer is met.
func newOffer(config Config, streamAddr netip.Addr) (*offer, error) {
	o := &offer{system: config.system()}
	devices, errs := o.devices(config)
	addrs, err := o.system.Addresses()
	if err != nil {
		return nil, errors.Join(err, o.close())
	}
	for _, device := range devices {
		_, listed := verbs.Kernel(device)
		for _, port := range listed.Ports {
			if config.Port == 0 || config.Port == port.Number {
				ends, err := portEnds(config, device, port.Number, addrs, streamAddr)
				o.ends, errs = append(o.ends, ends...), append(errs, err)
			}
		}
	}
	if len(o.ends) == 0 {
		return nil, errors.Join(cmp.Or(errors.Join(errs...), fault.Invalid("Port is %d, and no device has such a port", config.Port)), o.close())
	}
	o.sort()
	return o, nil
}

// devices returns the devices that config allows and that can be opened, and the errors of the others.
func (o *offer) devices(config Config) (devices []*uverbs.Device, errs []error) {
	if device := config.device(); device != nil {
		if err := checkOrdered(device); err != nil {
			return nil, []error{err}
		}
		return []*uverbs.Device{device}, nil
	}
	listed, err := uverbs.Devices()
	if err != nil {
		return nil, []error{err}
	}
	if len(listed) == 0 {
		listed = append(listed, uverbs.DeviceInfo{}) // opening the unnamed device fails with advice on how to get one
	}
	for _, info := range listed {
		device, giveBack, err := BorrowDevice(info.Name, nil)
		switch {
		case err == nil && checkOrdered(device) != nil:
			errs = append(errs, checkOrdered(device), giveBack())
		case err == nil:
			devices, o.borrowed = append(devices, device), append(o.borrowed, giveBack)
		case errors.Is(err, uverbs.ErrNoDevice):
			errs = append(errs, err)
		default:
			errs = append(errs, fmt.Errorf("%w: %w", uverbs.ErrNoDevice, err))
		}
	}
	return devices, errs
}

// portEnds returns the GIDs of a port that config allows.
func portEnds(config Config, device *uverbs.Device, number int, addrs []kernel.IPAddress, streamAddr netip.Addr) ([]localEnd, error) {
	port, err := device.Port(number)
	if err != nil {
		return nil, err
	}
	if port.State != uverbs.PortActive {
		return nil, fmt.Errorf("%w: port %d of %s is %v; bring its link up, or see what `pureverbs doctor` says", uverbs.ErrNoDevice, number, device.Name(), port.State)
	}
	want := config.Source
	want.Addr = cmp.Or(config.localIP(), want.Addr)
	if !port.Ethernet {
		return infiniBandEnds(config, device, port, want, streamAddr)
	}
	if config.QP.Path.PKey != 0 && !routing.SamePartition(config.QP.Path.PKey, rocePKey) {
		return nil, fault.Invalid("PKey is %#04x, but %s is a RoCE device, which has only %#04x", config.QP.Path.PKey, device.Name(), rocePKey)
	}
	best, _, err := device.Source(number, want, netip.Addr{})
	if err != nil {
		return nil, err
	}
	gids, err := device.GIDs(number)
	if err != nil {
		return nil, err
	}
	narrowed := want.Addr.IsValid() || want.Ifindex != 0 || want.Netdev != ""
	others := slices.DeleteFunc(gids, func(g uverbs.GID) bool {
		return g.Index == best.Index || g.Type != best.Type || !(routing.Source{Addr: g.Addr, Ifindex: g.Ifindex}).Owned(addrs) ||
			narrowed && (want.Addr.IsValid() || g.Ifindex != best.Ifindex)
	})
	var ends []localEnd
	for _, gid := range slices.Concat([]uverbs.GID{best}, others) {
		onStream := gid.Addr == routing.Plain(streamAddr) && (streamAddr.Zone() == "" || streamAddr.Zone() == gid.Netdev)
		ends = append(ends, localEnd{advert{kind: gid.Type, addr: gid.Addr, onStream: onStream}, device, port, gid})
	}
	return ends, nil
}

const rocePKey = 0xffff

// infiniBandEnds returns the port's one end. An IP address of its IPoIB interface stands for the port.
func infiniBandEnds(config Config, device *uverbs.Device, port uverbs.PortAttr, want uverbs.GID, streamAddr netip.Addr) ([]localEnd, error) {
	system, listed := verbs.Kernel(device)
	survey := sync.OnceValues(func() (*routing.Host, error) { return routing.Survey(system, []kernel.Device{listed}) })
	isIPoIB := func(addr netip.Addr) bool {
		if !addr.IsValid() {
			return false
		}
		host, err := survey()
		if err != nil {
			return false
		}
		local, found := host.Having(addr)
		return found && local.Port.Number == port.Number
	}
	if isIPoIB(want.Addr) {
		want.Addr = netip.Addr{}
	}
	gid, _, err := device.Source(port.Number, want, netip.Addr{})
	if err != nil {
		return nil, err
	}
	table, err := device.PKeys(port.Number)
	keys := routing.Partitions(table)
	if err != nil { // without sysfs a queue pair uses the table's first key, which usually is the default key
		keys = routing.Partitions{rocePKey}
	}
	if key := config.QP.Path.PKey; key != 0 {
		i := keys.Index(key)
		if i < 0 {
			return nil, fault.Invalid("PKey is %#04x, but %s is only in the partitions %v; choose one of those, or have the subnet manager add it", key, device.Name(), keys)
		}
		keys = keys[i : i+1]
	}
	keys = keys.Used()
	return []localEnd{{advert{kind: gid.Type, addr: gid.Addr, onStream: isIPoIB(streamAddr), keys: keys[:min(len(keys), maxKeys)]}, device, port, gid}}, nil
}

// sort puts the ends in order of preference, numbers their ports, and drops those that do not fit a frame.
func (o *offer) sort() {
	weak := func(e localEnd) int {
		if e.port.Ethernet && (e.addr.IsLinkLocalUnicast() || e.gid.Netdev == "") && !e.onStream {
			return 1
		}
		return 0
	}
	slices.SortStableFunc(o.ends, func(a, b localEnd) int { return cmp.Compare(b.port.Gbps, a.port.Gbps) })
	for i := 1; i < len(o.ends); i++ {
		o.ends[i].rail = o.ends[i-1].rail
		if o.ends[i].device != o.ends[i-1].device || o.ends[i].port.Number != o.ends[i-1].port.Number {
			o.ends[i].rail++
		}
	}
	slices.SortStableFunc(o.ends, func(a, b localEnd) int { return weak(a) - weak(b) })
	o.ends = o.ends[:min(len(o.ends), maxEnds)]
}

// toward chooses the local end for a peer of the first release, which offers no ports. hint, if valid, is an address of
// that peer on any network.
func (o *offer) toward(hint netip.Addr) localEnd {
	if i := slices.IndexFunc(o.ends, func(e localEnd) bool { return e.onStream }); i >= 0 {
		return o.ends[i]
	}
	sources := make([]routing.Source, len(o.ends))
	for i, e := range o.ends {
		if e.port.Ethernet {
			sources[i] = routing.Source{Addr: e.addr, Ifindex: e.gid.Ifindex}
		}
	}
	if hint.IsValid() {
		if i, reach := routing.Choose(o.system, sources, hint); reach > kernel.NoRoute {
			return o.ends[i]
		}
	}
	return o.ends[0]
}

// newConn creates a connection at one of the offer's ends. It is not connected yet.
func (e localEnd) newConn(config Config) (*Conn, error) {
	config, err := config.on(e.device.Name())
	if err != nil {
		return nil, err
	}
	return newConn(config, uverbs.QPConfig{Port: e.port.Number, Source: e.gid}, e.device.Name())
}

func (o *offer) close() error {
	var errs []error
	for _, giveBack := range o.borrowed {
		errs = append(errs, giveBack())
	}
	return errors.Join(errs...)
}

// UsableDevices returns the names of the devices that have an active port, the fastest first.
func UsableDevices(config Config) (names []string, err error) {
	o, err := newOffer(config, netip.Addr{})
	if err != nil {
		return nil, err
	}
	for _, e := range o.ends {
		if !slices.Contains(names, e.device.Name()) {
			names = append(names, e.device.Name())
		}
	}
	return names, o.close()
}
