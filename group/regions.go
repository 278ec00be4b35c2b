package group

import (
	"context"

	"github.com/pureverbs/pureverbs/internal/engine/bufpool"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/mesh"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// Exchange lets some members tell each other of one region each, and returns the regions by rank. Each of those members
// calls it with the same ranks in any order, or with nil for the whole group. A member that offers no region passes nil,
// and is left out of the result. If ctx ends first, repeating the call resumes the exchange.
func (g *Group) Exchange(ctx context.Context, members []int, region *uverbs.MR) (map[int]work.Remote, error) {
	remotes, err := g.exchange(ctx, members, region)
	return remotes, g.callError(err, "exchange regions")
}

func (g *Group) exchange(ctx context.Context, members []int, region *uverbs.MR) (map[int]work.Remote, error) {
	team, err := g.mesh.Team("exchange", members)
	if err != nil {
		return nil, err
	}
	var mine []byte
	if region != nil {
		if _, err := g.locate(region, 0, 0, false); err != nil {
			return nil, err
		}
		mine, _ = region.Remote().MarshalBinary() // which never fails
	}
	all, err := team.Gather(ctx, mine)
	if err != nil {
		return nil, err
	}
	remotes := make(map[int]work.Remote, len(all))
	for i, rank := range team.Ranks() {
		if len(all[i]) == 0 {
			continue
		}
		var remote work.Remote
		if err := remote.UnmarshalBinary(all[i]); err != nil {
			return nil, team.Expel(rank, mesh.Violation("%v", err))
		}
		remotes[rank] = remote
	}
	return remotes, nil
}

// locate checks a range of the caller's region and returns its SGE. write says whether the device will write to the range.
func (g *Group) locate(region *uverbs.MR, offset, length int, write bool) (work.SGE, error) {
	if region == nil {
		if offset != 0 || length != 0 {
			return work.SGE{}, fault.Invalid("the region is nil, but offset and length are not 0")
		}
		return work.SGE{}, nil
	}
	b, size := region.Bytes(), region.Remote().Len
	if offset < 0 || length < 0 || uint64(offset)+uint64(length) > size {
		return work.SGE{}, fault.Invalid("%d bytes at offset %d are outside the region of %d", length, offset, size)
	}
	if write && region.Access()&uverbs.LocalWrite == 0 {
		return work.SGE{}, fault.Invalid("the region lacks uverbs.LocalWrite")
	}
	// Device memory has no bytes to look up, so the device is left to check its key.
	if _, ours := g.mesh.Domain().Locate(b[:min(len(b), 1)], bufpool.Direction(write)); !ours && len(b) > 0 {
		return work.SGE{}, fault.Invalid("the region is closed or belongs to another PD; register it in Group.PD")
	}
	return region.Slice(offset, offset+length), nil
}
