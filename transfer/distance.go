package transfer

import (
	"fmt"
	"slices"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/numa"
)

// distances says how far a segment is from each port of its engine. Only their order matters.
type distances [maxRails]uint8

const (
	// Below one PCIe host bridge, a distance is the number of PCIe links between the two devices. These two are larger
	// than any such number.
	sameNode  = 32
	otherNode = 64
)

func nodeDistance(a, b int) uint8 {
	if a >= 0 && b >= 0 && a != b {
		return otherNode
	}
	return sameNode
}

// distancesTo compares each port's NUMA node with that of the memory's first page. Nil memory is equally far from every
// port.
func (e *Engine) distancesTo(memory []byte) *distances {
	var d distances
	node := numa.NodeOf(memory)
	for i, p := range e.ports {
		d[i] = nodeDistance(node, p.info.NUMANode)
	}
	return &d
}

// Near says that the segment's memory is on the PCI device with the given address, such as a GPU's "0000:3b:00.0", or
// "00000000:3B:00.0" as nvidia-smi prints it. The segment's transfers then prefer the ports with the fewest PCIe links
// to that device, and next those on its NUMA node.
//
// Without Near or Prefer, they prefer the ports on the NUMA node of the segment's first page.
func (s *Segment) Near(pciAddress string) error {
	memory, err := numa.FindPCI(pciAddress)
	if err != nil {
		return fmt.Errorf("transfer: place segment %q: %w", s.name, err)
	}
	var d distances
	for i, p := range s.engine.ports {
		d[i] = nodeDistance(memory.Node, p.info.NUMANode)
		card, err := numa.FindPCI(p.info.PCI)
		if links, shared := memory.LinksTo(card); err == nil && shared {
			d[i] = uint8(min(links, sameNode-1))
		}
	}
	s.distances.Store(&d)
	s.announce()
	return nil
}

// Prefer makes the segment's transfers prefer the local devices with the given names, whichever side submits them. It
// replaces an earlier Near or Prefer. Without names, all devices are equal.
func (s *Segment) Prefer(devices ...string) error {
	ports := s.engine.ports
	for _, name := range devices {
		if !slices.ContainsFunc(ports, func(p *port) bool { return p.info.Name == name }) {
			return fault.Invalid("transfer: place segment %q: the engine has no device %q; it has %v", s.name, name, ports)
		}
	}
	var d distances
	for i, p := range ports {
		if !slices.Contains(devices, p.info.Name) {
			d[i] = otherNode
		}
	}
	s.distances.Store(&d)
	s.announce()
	return nil
}
