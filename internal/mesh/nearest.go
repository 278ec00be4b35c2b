package mesh

import (
	"cmp"
	"errors"
	"math"
	"slices"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/numa"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A candidate is a device that a member could use.
type candidate struct {
	name     string
	gbps     float64 // of its fastest active port
	distance int     // from the member's CPUs
}

// preferredDevices lists this host's usable devices, best first. localRank is the member's number among those on the host.
func (c Config) preferredDevices(localRank int) ([]string, error) {
	if c.Device != nil {
		return []string{c.Device.Name()}, nil
	}
	usable, err := session.UsableDevices(c.lane())
	if err != nil || len(usable) == 1 {
		return usable, err
	}
	listed, err := uverbs.Devices()
	if err != nil {
		return nil, err
	}
	distances, err := numa.Distances()
	if err != nil {
		return nil, err
	}
	var candidates []candidate
	for _, info := range listed {
		if !slices.Contains(usable, info.Name) {
			continue
		}
		gbps, err := fastestPort(info)
		if err != nil {
			return nil, err
		}
		candidates = append(candidates, candidate{info.Name, gbps, cmp.Or(distances[info.NUMANode], math.MaxInt)})
	}
	if len(candidates) == 0 { // the devices have changed meanwhile
		return usable, nil
	}
	return byPreference(candidates, localRank), nil
}

func fastestPort(info uverbs.DeviceInfo) (gbps float64, err error) {
	device, giveBack, err := session.BorrowDevice(info.Name, nil)
	if err != nil {
		return 0, err
	}
	for number := 1; number <= info.Ports && err == nil; number++ {
		var port uverbs.PortAttr
		port, err = device.Port(number)
		if port.State == uverbs.PortActive {
			gbps = max(gbps, port.Gbps)
		}
	}
	return gbps, errors.Join(err, giveBack())
}

// byPreference puts speed before distance, so that a slow management card never wins by being near.
// The members of a host take turns among devices that are equally good.
func byPreference(candidates []candidate, localRank int) (names []string) {
	compare := func(a, b candidate) int {
		return cmp.Or(cmp.Compare(b.gbps, a.gbps), cmp.Compare(a.distance, b.distance))
	}
	slices.SortStableFunc(candidates, compare)
	for len(candidates) > 0 {
		equals := 1
		for equals < len(candidates) && compare(candidates[0], candidates[equals]) == 0 {
			equals++
		}
		for i := range equals {
			names = append(names, candidates[(localRank+i)%equals].name)
		}
		candidates = candidates[equals:]
	}
	return names
}
