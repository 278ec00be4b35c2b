package session

import (
	"cmp"
	"context"
	"fmt"
	"io"

	"github.com/pureverbs/pureverbs/uverbs"
)

// runWithoutOffers is the handshake with a peer of the first release, in which each side picks one port by itself.
func (n *negotiation) runWithoutOffers(ctx context.Context) (*Conn, error) {
	_, remote := tcpAddrs(n.stream)
	c, err := n.offer.toward(remote.Addr()).newConn(n.config)
	if err != nil {
		return nil, err
	}
	c.meet(n.theirs)
	if err := n.shakeHands(ctx, c); err != nil {
		return nil, closeOnError(c, err)
	}
	return c, nil
}

func (n *negotiation) shakeHands(ctx context.Context, c *Conn) error {
	endpoint, err := c.Endpoint().AppendBinary(nil)
	if err != nil {
		return err
	}
	var remote uverbs.Endpoint
	err = n.exchange(appendFrame(endpoint, frameGreeting, c.config.UserData), func() (err error) {
		remote, err = n.readIntroduction(len(endpoint))
		return err
	})
	if err != nil {
		return err
	}
	// Each side connects before it answers, so an answer also says that requests may start.
	if refusal := c.Connect(remote, uverbs.ConnectConfig{}); refusal != nil {
		_, err := n.swap(frameAccept, nil, refusal)
		return err
	}
	if err := n.conclude(ctx, c); err != nil {
		return err
	}
	refusal := c.prove(ctx)
	if refusal != nil {
		refusal = fmt.Errorf("the stream works, but the RDMA path does not, and the peer is too old to try other ports; set Device on both sides: %w", explainSilence(refusal))
	}
	_, err = n.swap(frameProven, nil, refusal)
	return cmp.Or(refusal, err)
}

// readIntroduction reads the peer's endpoint, of size bytes, and its user data.
func (n *negotiation) readIntroduction(size int) (remote uverbs.Endpoint, err error) {
	b := make([]byte, size)
	if _, err := io.ReadFull(n.stream, b); err != nil {
		return remote, err
	}
	if err := remote.UnmarshalBinary(b); err != nil {
		return remote, protocolError("%v", err)
	}
	n.peerData, err = readFrame(n.stream, frameGreeting)
	return remote, err
}
