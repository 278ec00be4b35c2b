package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"syscall"
	"time"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/tuning"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// A negotiation is the part of a handshake over a stream that follows the hellos. The two sides offer their ports, and try
// pairs of them until one pair carries traffic.
type negotiation struct {
	stream net.Conn
	config Config
	offer  *offer
	theirs hello
	clock  *dialerClock // nil, unless this side is a Listener

	peerData    []byte
	windowShare *windowShare
}

// proofTime is how long a pair may take to carry its first request while there are others to try.
const proofTime = 2 * time.Second

// A pairError is the failure of one pair of ports, after which another may work.
type pairError struct{ error }

func (e pairError) Unwrap() error { return e.error }

func (n *negotiation) run(ctx context.Context) (*Conn, error) {
	n.config.OwnBuffers = n.config.OwnBuffers || n.theirs.window == 0
	if !n.theirs.offersPorts {
		return n.runWithoutOffers(ctx)
	}
	theirs, pairs, err := n.choosePairs()
	if err != nil {
		return nil, err
	}
	n.config.QP.Path = tuning.PathOr(n.config.QP.Path, theirs.marks)
	var failures []error
	for i, p := range pairs {
		own, peer := n.offer.ends[p.own], theirs.adverts[p.theirs]
		c, err := n.try(ctx, own, peer, p.partition(own.advert, peer), i == len(pairs)-1)
		if err == nil {
			return c, closeOnError(c, n.conclude(ctx, c))
		}
		if _, others := errors.AsType[pairError](err); !others || ctx.Err() != nil {
			return nil, errors.Join(append(failures, err)...)
		}
		failures = append(failures, fmt.Errorf("from %v to %v: %w", own, peer.addr, err))
	}
	return nil, fmt.Errorf("the stream works, but the RDMA path does not; run `pureverbs doctor` on both hosts: %w", errors.Join(failures...))
}

// closeOnError closes c, which may be nil, if err is not nil.
func closeOnError(c *Conn, err error) error {
	if err == nil || c == nil {
		return err
	}
	return errors.Join(err, c.Close())
}

// swap sends a frame, and returns the body of the peer's frame of the same kind. If own is not nil, swap sends that error
// instead. A pairError abandons only the present pair of ports, and any other error abandons the handshake.
func (n *negotiation) swap(kind frameKind, body []byte, own error) (theirs []byte, err error) {
	frame := appendFrame(nil, kind, body)
	_, onlyPair := errors.AsType[pairError](own)
	switch {
	case onlyPair:
		frame = reasonFrame(frameNoPath, own)
	case own != nil:
		frame = reasonFrame(frameReject, own)
	}
	err = n.exchange(frame, func() (err error) {
		theirs, err = readFrame(n.stream, kind)
		return err
	})
	if _, theirPair := errors.AsType[pairError](err); onlyPair && err != nil && !theirPair {
		return nil, err
	}
	return theirs, cmp.Or(own, err)
}

func (n *negotiation) exchange(out []byte, read func() error) error {
	n.clock.start()
	defer n.clock.stop()
	return exchange(n.stream, out, read)
}

func (n *negotiation) choosePairs() (theirs proposal, pairs []pair, err error) {
	own := proposal{marks: uverbs.Path{TrafficClass: n.config.QP.Path.TrafficClass, ServiceLevel: n.config.QP.Path.ServiceLevel}}
	for _, end := range n.offer.ends {
		own.adverts = append(own.adverts, end.advert)
	}
	body, err := n.swap(frameOffer, own.bytes(), nil)
	if err != nil {
		return theirs, nil, err
	}
	theirs, err = parseProposal(body)
	if n.peerData, err = n.swap(frameGreeting, n.config.UserData, err); err != nil {
		return theirs, nil, err
	}
	ratings, err := n.rate(theirs)
	theirRatings, err := n.swap(frameRatings, ratings, err)
	if err != nil {
		return theirs, nil, err
	}
	if len(theirRatings) != len(ratings) {
		return theirs, nil, protocolError("it rated %d pairs of ports, and there are %d", len(theirRatings), len(ratings))
	}
	pairs = agreePairs(own, theirs, ratings, theirRatings)
	if len(pairs) == 0 {
		err = fault.Explain(syscall.ENETUNREACH, "no RDMA port of this side can reach one of the peer's: this side has %v, and the peer %v; "+
			"both need the same kind of fabric and IP version, and on InfiniBand a partition of which one is a full member", own, theirs)
	}
	return theirs, pairs, err
}

// rate rates every pair of a local end and an end of the peer's. The result has one row for each local end.
func (n *negotiation) rate(theirs proposal) ([]byte, error) {
	var ratings []byte
	byDevice := map[string]Rating{}
	for _, own := range n.offer.ends {
		for _, peer := range theirs.adverts {
			rating := rateNever
			if !n.config.PeerGID.IsValid() || n.config.PeerGID == peer.addr {
				rating = n.offer.rate(own, peer)
			}
			ratings, byDevice[own.device.Name()] = append(ratings, byte(rating)), max(rating, byDevice[own.device.Name()])
		}
	}
	if n.config.Narrow == nil {
		return ratings, nil
	}
	allowed, err := n.config.Narrow(n.peerData, byDevice)
	for i, own := range n.offer.ends {
		if !slices.Contains(allowed, own.device.Name()) {
			clear(ratings[i*len(theirs.adverts):][:len(theirs.adverts)])
		}
	}
	return ratings, err
}

// try connects a pair of ports, and proves it with a request each way.
func (n *negotiation) try(ctx context.Context, own localEnd, peer advert, partition uint16, last bool) (*Conn, error) {
	config := n.config
	config.QP.Path.PKey = partition
	config.QP, config.pathKnown = withKernelPath(ctx, config.QP, own.device, own.gid, peer.addr, true), true
	c, err := own.newConn(config)
	var endpoint []byte
	if err == nil {
		endpoint, err = c.Endpoint().AppendBinary(nil)
	}
	if endpoint, err = n.swap(frameEndpoint, endpoint, err); err != nil {
		return nil, closeOnError(c, err)
	}
	// Each side sends frameReady after it has connected its queue pair, so requests may start once the peer's has come.
	if _, err := n.swap(frameReady, nil, n.connect(c, endpoint)); err != nil {
		return nil, closeOnError(c, err)
	}
	if !last {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, proofTime)
		defer cancel()
	}
	if err = c.prove(ctx); err != nil {
		err = pairError{explainSilence(err)}
	}
	if _, err := n.swap(frameProven, nil, err); err != nil {
		c.Fail(err) // otherwise Close would wait for the answer to its goodbye
		return nil, closeOnError(c, err)
	}
	return c, nil
}

// explainSilence blames the network for a request that got no answer. The peer is alive, because it has just written to
// the stream.
func explainSilence(err error) error {
	if errors.Is(err, work.StatusRetryExceeded) || errors.Is(err, context.DeadlineExceeded) {
		return fault.Explain(work.StatusRetryExceeded, "no packet got through; check the cables, and that no firewall drops UDP port 4791")
	}
	return err
}

func (n *negotiation) connect(c *Conn, endpoint []byte) error {
	var remote uverbs.Endpoint
	if err := remote.UnmarshalBinary(endpoint); err != nil {
		return protocolError("%v", err)
	}
	if !n.config.Foreign {
		c.meet(n.theirs)
	}
	err := c.Connect(remote, uverbs.ConnectConfig{})
	if err != nil && !errors.Is(err, uverbs.ErrInvalid) {
		return pairError{err}
	}
	return err
}

// conclude runs both sides' accept hooks on a working connection, and exchanges their answers.
func (n *negotiation) conclude(ctx context.Context, c *Conn) error {
	c.peerData = n.peerData
	if n.config.overTCP {
		c.takeAddresses(n.stream)
	}
	answer, refusal := c.judge(ctx, n.clock)
	if n.config.onlyLooking && refusal == nil {
		refusal = errOnlyLooking
	}
	frame := appendFrame(nil, frameAccept, answer)
	if refusal != nil {
		frame = reasonFrame(frameReject, refusal)
	}
	err := n.exchange(frame, func() (err error) {
		c.peerData, err = readFrame(n.stream, frameAccept)
		return err
	})
	if refusal == errOnlyLooking {
		return err
	}
	return cmp.Or(refusal, err)
}
