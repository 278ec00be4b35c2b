package transfer

import (
	"cmp"
	"errors"
	"fmt"
	"math/bits"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A keyTable locates a segment's bytes on one port. All its regions but the last have 1<<shift bytes.
type keyTable struct {
	shift   uint8
	regions []regionKey
}

type regionKey struct {
	addr uint64
	key  uint32
}

// A registration holds the regions of a segment on one adapter. It never changes.
type registration struct {
	local, remote keyTable
	mrs           []*uverbs.MR
}

// softwareRegionShift gives regions of 512 MiB. Soft-RoCE can pin 1 GiB in one region, but less if that is not aligned.
const softwareRegionShift = 29

func (a *adapter) regionShift() uint8 {
	shift := uint8(min(bits.Len64(a.attr.MaxMRSize)-1, maxRegionShift))
	if verbs.Caps(a.device).Software {
		shift = min(shift, softwareRegionShift)
	}
	return cmp.Or(a.port.engine.config.regionShift, shift)
}

// rights returns the access with which memory is registered on the port.
func (p *port) rights(access uverbs.Access) uverbs.Access {
	if !p.writes && access&uverbs.RemoteWrite != 0 {
		return access&^uverbs.RemoteWrite | uverbs.LocalWrite
	}
	return access
}

// readable reports whether a peer's device can read the segment. An engine that cannot write makes every segment
// readable, since its peers carry out its writes by reading.
func (s *Segment) readable() bool { return s.access&uverbs.RemoteRead != 0 || !s.engine.writes }

func (a *adapter) register(s *Segment) (*registration, error) {
	shift, access := a.regionShift(), a.port.rights(s.access)
	if s.readable() {
		access |= uverbs.RemoteRead
	}
	size := uint64(s.size)
	if (size-1)>>shift >= maxRegions {
		most := uint64(maxRegions) << shift
		return nil, fault.Exceeded("size", size, most, "it has %d bytes, and a segment there holds at most %d; make several", size, most)
	}
	r := &registration{local: keyTable{shift: shift}, remote: keyTable{shift: shift}}
	for offset := uint64(0); offset < size; offset += 1 << shift {
		mr, err := s.registerPart(a.pd, int(offset), int(min(size-offset, 1<<shift)), access)
		if err != nil {
			return nil, errors.Join(err, r.close())
		}
		local, remote := mr.Slice(0, 0), mr.Remote()
		r.mrs = append(r.mrs, mr)
		r.local.regions = append(r.local.regions, regionKey{local.Addr, local.Key})
		r.remote.regions = append(r.remote.regions, regionKey{remote.Addr, remote.Key})
	}
	return r, nil
}

// explainRegistration says on which port a registration failed, and why a segment can exceed a limit that is above its size.
func (p *port) explainRegistration(err error) error {
	if ports := len(p.engine.ports); ports > 1 && errors.Is(err, uverbs.ErrMemlock) {
		return fmt.Errorf("on %v: %w; a segment counts against that limit once for each of the engine's %d ports, which Config.Devices chooses", p, err, ports)
	}
	return fmt.Errorf("on %v: %w", p, err)
}

func (r *registration) close() error {
	if r == nil {
		return nil
	}
	var errs []error
	for _, mr := range r.mrs {
		errs = append(errs, mr.Close())
	}
	return errors.Join(errs...)
}

// describe returns what a peer needs to reach the segment.
func (s *Segment) describe() *keysMessage {
	m := &keysMessage{segment: s.id, size: uint64(s.size), access: uint32(s.access), ports: make([]portKeys, len(s.registrations))}
	distances := s.distances.Load()
	for i := range m.ports {
		m.ports[i].distance = distances[i]
		if r := s.registrations[i].Load(); r != nil {
			m.ports[i].keyTable = r.remote
		}
	}
	return m
}

// announce sends the segment's new keys and distances to the peers that have opened it.
func (s *Segment) announce() {
	s.engine.mu.Lock()
	defer s.engine.mu.Unlock()
	for p := range s.holders {
		p.out.send(kindKeys, s.describe())
	}
}
