package session

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/routing"
	"github.com/pureverbs/pureverbs/uverbs"
)

// An advert describes a local end to the peer.
type advert struct {
	kind     uverbs.GIDType
	onStream bool  // whether the handshake's stream uses this address
	rail     uint8 // its port's position among those offered
	addr     netip.Addr
	keys     routing.Partitions // on InfiniBand
}

// A proposal is the content of a frameOffer.
type proposal struct {
	// marks holds the TrafficClass and ServiceLevel that the sender has set.
	marks   uverbs.Path
	adverts []advert
}

const (
	maxEnds = 32
	maxKeys = 128
	// maxAttempts limits the pairs that are tried. It is enough for each of eight ports to try the peer's port on the same
	// rail, and then for the first port to try all the others.
	maxAttempts = 16

	advertSize = 20 // without its keys
)

func (p proposal) bytes() []byte {
	b := []byte{p.marks.TrafficClass, p.marks.ServiceLevel, byte(len(p.adverts))}
	for _, a := range p.adverts {
		var flags byte
		if a.onStream {
			flags = 1
		}
		gid := a.addr.As16()
		b = append(append(append(b, byte(a.kind), flags, a.rail), gid[:]...), byte(len(a.keys)))
		for _, key := range a.keys {
			b = binary.BigEndian.AppendUint16(b, key)
		}
	}
	return b
}

// parseProposal ignores what a later version may append.
func parseProposal(b []byte) (p proposal, err error) {
	malformed := protocolError("its offer of ports, in %d bytes, is malformed", len(b))
	if len(b) < 3 || b[1] > 15 || b[2] == 0 || b[2] > maxEnds {
		return p, malformed
	}
	p.marks, p.adverts = uverbs.Path{TrafficClass: b[0], ServiceLevel: b[1]}, make([]advert, b[2])
	b = b[3:]
	for i := range p.adverts {
		if len(b) < advertSize || b[advertSize-1] > maxKeys || len(b) < advertSize+2*int(b[advertSize-1]) {
			return p, malformed
		}
		a := advert{kind: uverbs.GIDType(b[0]), onStream: b[1]&1 != 0, rail: b[2], addr: netip.AddrFrom16([16]byte(b[3:])).Unmap()}
		for k := range int(b[advertSize-1]) {
			a.keys = append(a.keys, binary.BigEndian.Uint16(b[advertSize+2*k:]))
		}
		p.adverts[i], b = a, b[advertSize+2*len(a.keys):]
	}
	return p, nil
}

// String lists the addresses, without the link-local ones of RoCE if there are others.
func (p proposal) String() string {
	var texts []string
	for _, a := range p.adverts {
		switch {
		case a.kind == uverbs.GIDInfiniBand:
			texts = append(texts, fmt.Sprintf("%v (%v, partitions %v)", a.addr, a.kind, a.keys))
		case len(texts) == 0 || !a.addr.IsLinkLocalUnicast():
			texts = append(texts, fmt.Sprintf("%v (%v)", a.addr, a.kind))
		}
	}
	return strings.Join(texts, ", ")
}

// A Rating is one side's estimate of how likely one of its ends is to reach one of the peer's. The values are part of the
// wire format.
type Rating uint8

const (
	rateNever Rating = iota
	rateNoRoute
	rateLinkLocal
	rateDefaultRoute
	rateRouted
	rateSameSubnet
	rateStream // the handshake's stream runs between the two ends
)

func (o *offer) rate(own localEnd, theirs advert) Rating {
	switch {
	case own.kind != theirs.kind, own.addr.Is4() != theirs.addr.Is4(), theirs.addr.IsMulticast(), theirs.addr.IsUnspecified(),
		own.kind == uverbs.GIDInfiniBand && own.keys.Shared(theirs.keys) == 0:
		return rateNever
	case own.onStream && theirs.onStream:
		return rateStream
	case own.kind == uverbs.GIDInfiniBand:
		const subnetPrefixBits = 64
		if netip.PrefixFrom(own.addr, subnetPrefixBits).Contains(theirs.addr) {
			return rateSameSubnet
		}
		return rateNoRoute
	case own.addr.IsLinkLocalUnicast() != theirs.addr.IsLinkLocalUnicast():
		return rateNever
	case own.addr.IsLinkLocalUnicast():
		return rateLinkLocal
	case own.gid.Netdev == "": // the interface is in another network namespace, whose routes are unknown
		return rateDefaultRoute
	}
	return [...]Rating{
		kernel.NoRoute: rateNoRoute, kernel.DefaultRoute: rateDefaultRoute, kernel.GatewayRoute: rateRouted, kernel.OnLink: rateSameSubnet,
	}[routing.Source{Addr: own.addr, Ifindex: own.gid.Ifindex}.Reach(o.system, theirs.addr)]
}

// A pair is an end of each side, as indices into their proposals.
type pair struct {
	own, theirs int
	rating      Rating
	// leads is set on the side whose order of ends and of partitions decides.
	leads bool
}

// agreePairs returns the pairs to try, which come out in the same order on both sides.
// Each side's ratings have a row for each of its own ends.
func agreePairs(own, theirs proposal, ownRatings, theirRatings []byte) []pair {
	leads := bytes.Compare(own.bytes(), theirs.bytes()) <= 0
	var pairs []pair
	for i := range own.adverts {
		for j := range theirs.adverts {
			if rating := Rating(min(ownRatings[i*len(theirs.adverts)+j], theirRatings[j*len(own.adverts)+i])); rating > rateNever {
				pairs = append(pairs, pair{i, j, rating, leads})
			}
		}
	}
	// Prefer ports at the same position, because clusters cable each host's nth port to the same rail.
	key := func(p pair) []int {
		crossed := 0
		if own.adverts[p.own].rail != theirs.adverts[p.theirs].rail {
			crossed = 1
		}
		if leads {
			return []int{crossed, p.own, p.theirs}
		}
		return []int{crossed, p.theirs, p.own}
	}
	slices.SortFunc(pairs, func(a, b pair) int { return cmp.Or(cmp.Compare(b.rating, a.rating), slices.Compare(key(a), key(b))) })
	// A pair without a route takes seconds to fail, so such pairs are tried only if there are no others.
	if guess := slices.IndexFunc(pairs, func(p pair) bool { return p.rating < rateDefaultRoute }); guess > 0 {
		pairs = pairs[:guess]
	}
	return pairs[:min(len(pairs), maxAttempts)]
}

// partition returns the key that both ends of a pair use, or 0 on RoCE.
func (p pair) partition(own, theirs advert) uint16 {
	if p.leads {
		return own.keys.Shared(theirs.keys)
	}
	return theirs.keys.Shared(own.keys)
}
