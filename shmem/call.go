package shmem

import (
	"bytes"
	"context"
	"encoding/binary"
	"slices"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/mesh"
)

// The versions of the protocol, which docs/wire.md describes. Every heap is created in the first.
const (
	firstVersion  = 1
	newestVersion = 2
)

type callKind byte

const (
	callRefused callKind = iota // stands for any call whose arguments this member has refused
	callAlloc
	callFree
	callBroadcast
	callAllReduce
	// Version 1 lacks the rest.
	callReduceScatter
	callAllGather
	callCollect
	callAllToAll
	callSplitStrided
	callSplit2D
)

// A call is a collective and its arguments, which the members compare before they act. One
// member's mistake is thus an error for all, and neither a hang nor heaps that differ.
type call struct {
	kind      callKind
	arguments [3]uint64
}

func callOn(kind callKind, block Block, argument uint64) call {
	return call{kind, [...]uint64{uint64(block.offset), uint64(block.size), argument}}
}

const version1CallSize = 26

func (c call) version1() []byte {
	b := []byte{1, byte(c.kind)}
	for _, argument := range c.arguments {
		b = binary.BigEndian.AppendUint64(b, argument)
	}
	return b
}

// version2 is more compact, because every round repeats it.
func (c call) version2() []byte {
	b := []byte{2, byte(c.kind)}
	for _, argument := range c.arguments {
		b = binary.AppendUvarint(b, argument)
	}
	return b
}

// isShort reports whether so many bytes travel in the messages that compare the call, rather than by reads and writes afterwards.
func (t *team) isShort(size int) bool {
	const inAll, forEachMember = 1024, 16
	return size <= inAll || t.heap.version > firstVersion && size <= forEachMember*t.size()
}

// A secondPass decides, from what the first pass has brought, whether the members exchange more, and what.
type secondPass = func(parts [][]byte) (pass mesh.Pass, wanted bool)

// agree waits until all members have made the same call, and returns what each has given to this one in the last
// pass. Members are named by their index in the team. If ctx ends first, the same call can be repeated.
func (t *team) agree(ctx context.Context, c call, first mesh.Pass, second secondPass) ([][]byte, error) {
	switch {
	case t.heap.version == firstVersion:
		return t.agreeInVersion1(ctx, c, first)
	case !t.isReversed():
		return t.mesh.Relay(ctx, c.version2(), first, second)
	}
	parts, err := t.mesh.Relay(ctx, c.version2(), t.mirror(first), func(parts [][]byte) (pass mesh.Pass, wanted bool) {
		if second != nil {
			pass, wanted = second(reversed(parts))
		}
		return t.mirror(pass), wanted
	})
	return reversed(parts), err
}

// refuse takes part in a collective whose arguments are invalid, so that the others fail instead of waiting. It returns why.
func (t *team) refuse(ctx context.Context, why error) error {
	_, _ = t.agree(ctx, call{kind: callRefused}, mesh.Pass{}, nil) // its error is a consequence of why, or comes again in the next call
	return why
}

// mirror translates a pass of a reversed team for the mesh, which orders members by their rank in the group.
func (t *team) mirror(pass mesh.Pass) mesh.Pass {
	if size, last := pass.Size, t.size()-1; size != nil {
		pass.Size = func(from, to int) int { return size(last-from, last-to) }
	}
	pass.ToEach = reversed(pass.ToEach)
	return pass
}

func reversed(parts [][]byte) [][]byte {
	parts = slices.Clone(parts)
	slices.Reverse(parts)
	return parts
}

// giveToAll is the pass in which every member gives the same number of bytes to all.
func giveToAll(mine []byte) mesh.Pass {
	return mesh.Pass{ToAll: mine, Size: func(_, _ int) int { return len(mine) }}
}

// giveToEach is the pass in which every member gives each one the block that partFor returns for it.
func (t *team) giveToEach(partFor func(member int) Block) mesh.Pass {
	pass := mesh.Pass{Size: func(_, to int) int { return partFor(to).size }}
	for member := range t.size() {
		pass.ToEach = append(pass.ToEach, partFor(member).Bytes())
	}
	return pass
}

// agreeInVersion1 is agree for a heap with a member of an older release. Each member sends its call and data to all.
func (t *team) agreeInVersion1(ctx context.Context, c call, pass mesh.Pass) ([][]byte, error) {
	offers, err := t.mesh.Gather(ctx, append(c.version1(), pass.ToAll...))
	if err == nil {
		err = compareOffers(t.groupRanks, offers, version1CallSize)
	}
	if err != nil {
		return nil, err
	}
	parts := make([][]byte, len(offers))
	for i, offer := range offers {
		if pass.Size == nil || pass.Size(i, t.self) == 0 {
			continue // bytes that follow a call without data are ignored
		}
		parts[i] = offer[version1CallSize:]
		if due := pass.Size(i, t.self); len(parts[i]) != due {
			return nil, t.mesh.Expel(t.groupRanks[i], mesh.Violation("it offered %d bytes for a block of %d", len(parts[i]), due))
		}
	}
	return parts, nil
}

// compareOffers returns an error unless the offers of all ranks are in version 1, and agree in their first size bytes.
func compareOffers(ranks []int, offers [][]byte, size int) error {
	for i, offer := range offers {
		if len(offer) > 0 && offer[0] != firstVersion {
			return fault.Explain(session.ErrProtocol, "rank %d speaks version %d of the heap's protocol, and this member version %d; upgrade the older", ranks[i], offer[0], firstVersion)
		}
	}
	for i, offer := range offers {
		if len(offer) < size || len(offers[0]) < size || !bytes.Equal(offer[:size], offers[0][:size]) {
			return mesh.Mismatch(ranks[0], ranks[i])
		}
	}
	return nil
}
