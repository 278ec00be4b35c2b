package session

import (
	"context"
	"fmt"
	"net/netip"

	"github.com/pureverbs/pureverbs/uverbs"
)

// A Port holds the ends that one port offers. It is for package transfer, which connects its own queue pairs on every
// port.
type Port struct{ offer offer }

// OfferPort lists the GIDs of an active port. pkey, unless it is 0, selects the partition.
func OfferPort(device *uverbs.Device, number int, pkey uint16) (*Port, error) {
	config := Config{Device: device}
	config.QP.Path.PKey = pkey
	o := offer{system: config.system()}
	addrs, err := o.system.Addresses()
	if err != nil {
		return nil, err
	}
	if o.ends, err = portEnds(config, device, number, addrs, netip.Addr{}); err != nil {
		return nil, err
	}
	o.sort()
	return &Port{o}, nil
}

// Advert returns the description of the port that a peer passes to WayTo.
func (p *Port) Advert() []byte {
	var own proposal
	for _, end := range p.offer.ends {
		own.adverts = append(own.adverts, end.advert)
	}
	return own.bytes()
}

// A Way is a pair of a Port's GID and a peer's GID. Ways can be compared with ==.
type Way struct {
	Rating Rating // 0 if the two cannot reach each other
	Source uverbs.GID
	Peer   netip.Addr
	PKey   uint16
}

// IsGuess reports whether there is no route for the way. If such a way does not work, trying it takes seconds.
func (w Way) IsGuess() bool { return w.Rating < rateDefaultRoute }

// WayTo returns the likeliest way to the port that has made the advert.
func (p *Port) WayTo(advert []byte) (best Way, err error) {
	theirs, err := parseProposal(advert)
	if err != nil {
		return best, err
	}
	for _, own := range p.offer.ends {
		for _, peer := range theirs.adverts {
			if rating := p.offer.rate(own, peer); rating > best.Rating {
				best = Way{rating, own.gid, peer.addr, own.keys.Shared(peer.keys)}
			}
		}
	}
	return best, nil
}

// WayBack returns the reverse of a way that the peer has chosen, from its GID peer to this side's GID own.
func (p *Port) WayBack(own, peer netip.Addr, pkey uint16) (Way, error) {
	for _, end := range p.offer.ends {
		if end.addr == own {
			return Way{Source: end.gid, Peer: peer, PKey: pkey}, nil
		}
	}
	return Way{}, fmt.Errorf("%s no longer has the address %v", p.offer.ends[0].device.Name(), own)
}

// Complete fills the zero fields of config with the way's partition and the kernel's path. It may lower the MTU.
func (w Way) Complete(ctx context.Context, device *uverbs.Device, config uverbs.ConnectConfig) uverbs.ConnectConfig {
	config.Path.PKey = w.PKey
	return withKernelPath(ctx, config, device, w.Source, w.Peer, true)
}
