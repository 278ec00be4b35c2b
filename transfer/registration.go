package transfer

import (
	"cmp"
	"errors"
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

// A registration is a segment on one adapter. It never changes.
type registration struct {
	local, remote keyTable
	mrs           []*uverbs.MR
}

// softwareRegionShift keeps clear of the 1 GiB that Soft-RoCE can pin in one region, however that is aligned.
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

// readable reports whether a peer's device can read the segment. Where writes are made by the peer's reads, it can all.
func (s *Segment) readable() bool { return s.access&uverbs.RemoteRead != 0 || !s.engine.writes }

func (a *adapter) register(s *Segment) (*registration, error) {
	shift, access := a.regionShift(), a.port.rights(s.access)
	if s.readable() {
		access |= uverbs.RemoteRead
	}
	size := uint64(s.size)
	if (size-1)>>shift >= maxRegions {
		most := uint64(maxRegions) << shift
		return nil, fault.Exceeded("size", size, most, "it has %d bytes, and on %v a segment holds at most %d; make several", size, a.port, most)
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

// announce tells the peers that hold the segment of a change.
func (s *Segment) announce() {
	s.engine.mu.Lock()
	defer s.engine.mu.Unlock()
	for p := range s.holders {
		p.out.send(kindKeys, s.describe())
	}
}
