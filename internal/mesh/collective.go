package mesh

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"slices"

	"github.com/pureverbs/pureverbs/internal/fault"
)

// A collective is a team's barrier or gather that is under way. All members make the same calls
// in the same order. One that is cancelled stays under way, and the next call resumes it.
type collective struct {
	team   *Team
	busy   bool
	broken error

	distance int // of the barrier's round whose token is sent, or 0
	offering bool
	offer    []byte // what the gather has sent
	founding *Team  // what the gather is to make
}

// abandon forgets a collective that has lost a member, and so can never be resumed. mu is held.
func (c *collective) abandon() {
	if c.busy {
		return // the call does it when it ends
	}
	if c.founding != nil {
		c.founding.release()
	}
	for _, p := range c.team.peers {
		p.dropMailbox(c.team.channel)
	}
	delete(c.team.mesh.collectives, c.team.channel)
}

func (t *Team) busy() bool {
	c := t.mesh.collectives[t.channel]
	return c != nil && c.busy
}

// inTurn runs one collective call at a time, with mu held.
func (t *Team) inTurn(ctx context.Context, run func(*collective) error) error {
	m := t.mesh
	m.mu.Lock()
	defer m.mu.Unlock()
	for t.busy() {
		if err := m.changed.Wait(ctx, m.domain, &m.mu); err != nil {
			return err
		}
	}
	return t.takeTurn(ctx, run)
}

// takeTurn is inTurn for a team that is not busy. mu is held.
func (t *Team) takeTurn(ctx context.Context, run func(*collective) error) error {
	m := t.mesh
	c := m.collectives[t.channel]
	if c == nil {
		c = &collective{team: t}
	}
	if err := cmp.Or(t.err(), c.broken, ctx.Err()); err != nil {
		return err
	}
	m.collectives[t.channel], c.busy = c, true
	err := run(c)
	if err == nil {
		for _, p := range t.peers {
			p.promised = p.mailed
		}
	}
	switch c.busy = false; {
	case c.distance == 0 && !c.offering:
		delete(m.collectives, t.channel)
	case t.err() != nil:
		c.abandon()
	}
	m.changed.Broadcast()
	return err
}

var errUnfinished = fault.Invalid("an earlier collective call of these members was cancelled, and the others count on it; repeat that call, with the same arguments")

// Barrier returns once every member has called it. In round r each member sends a
// token to the one 2^r places after it, and waits for that of the one 2^r before.
func (t *Team) Barrier(ctx context.Context) error {
	return t.inTurn(ctx, func(c *collective) error {
		if c.offering {
			return errUnfinished
		}
		n, self := len(t.peers), t.index(t.mesh.rank)
		for distance := max(c.distance, 1); distance < n; distance *= 2 {
			if c.distance != distance {
				c.distance = distance
				t.sendTo((self+distance)%n, frameMail, nil)
			}
			err := t.awaitToken(ctx, t.peers[(self+n-distance)%n])
			if gone, is := errors.AsType[*MemberError](err); is && errors.Is(err, ErrLeft) {
				// Leaving is no failure, so nobody else will tell those who wait for the later rounds.
				for c.broken = err; 2*distance < n; {
					distance *= 2
					t.sendTo((self+distance)%n, frameMail, appendRank(nil, gone.Rank))
				}
			}
			if err != nil {
				return err
			}
		}
		c.distance = 0
		return nil
	})
}

// awaitToken takes a barrier's token, which is empty or names a member that has left.
func (t *Team) awaitToken(ctx context.Context, from *peer) error {
	if err := t.awaitMail(ctx, from); err != nil {
		return err
	}
	token := from.takeMail(t.channel)
	if rank, names := parseRank(token); names && t.has(rank) {
		return &MemberError{Rank: rank, Err: ErrLeft}
	}
	if len(token) > 0 {
		t.mesh.fail(from, Violation("it is in another collective call than a barrier, or names one who is no member"))
		return cmp.Or(from.err, errClosed)
	}
	return nil
}

// Gather gives every member the bytes of all, at most MaxMail each, in the order of Ranks.
func (t *Team) Gather(ctx context.Context, mine []byte) (all [][]byte, err error) {
	if len(mine) > MaxMail {
		return nil, fault.Invalid("%d bytes are more than the %d that members can gather", len(mine), MaxMail)
	}
	err = t.inTurn(ctx, func(c *collective) (err error) {
		all, err = t.gather(ctx, c, mine)
		return err
	})
	return all, err
}

func (t *Team) gather(ctx context.Context, c *collective, mine []byte) ([][]byte, error) {
	if c.distance != 0 || c.offering && !bytes.Equal(c.offer, mine) {
		return nil, errUnfinished
	}
	if !c.offering {
		c.offering, c.offer = true, bytes.Clone(mine)
		for i := range t.peers {
			t.sendTo(i, frameMail, mine)
		}
	}
	// A wait lets go of mu, and a member may withdraw its mail meanwhile.
	for lacking := func(p *peer) bool { return !p.hasMail(t.channel) }; slices.ContainsFunc(t.peers, lacking); {
		for _, p := range t.peers {
			if err := t.awaitMail(ctx, p); err != nil {
				return nil, err
			}
		}
	}
	all := make([][]byte, len(t.peers))
	for i, p := range t.peers {
		all[i] = p.takeMail(t.channel)
	}
	c.offering, c.offer = false, nil
	return all, nil
}

// Found is a Gather of a few bytes that also makes a new team of the same members, for an object such
// as a heap. Each member picks the channel on which it receives, so nothing is left after Release.
// A team that founds others makes no other collective calls.
func (t *Team) Found(ctx context.Context, terms []byte) (founded *Team, all [][]byte, err error) {
	m := t.mesh
	m.mu.Lock()
	defer m.mu.Unlock()
	if t.busy() {
		return nil, nil, fault.Invalid("another call is creating one with the same members; wait for it, or give each multicast its own Name")
	}
	err = t.takeTurn(ctx, func(c *collective) (err error) {
		if c.founding == nil {
			m.lastChannel += 2
			c.founding, m.ownChannels[m.lastChannel] = &Team{mesh: m, peers: t.peers, channel: m.lastChannel}, true
		}
		founded = c.founding
		all, err = t.gather(ctx, c, append(binary.BigEndian.AppendUint64(nil, uint64(founded.channel)), terms...))
		return err
	})
	if err != nil {
		return nil, nil, err
	}
	for i, offer := range all {
		if len(offer) < channelSize || !Channel(binary.BigEndian.Uint64(offer)).isOwn() {
			founded.release()
			m.fail(t.peers[i], Violation("it offers no channel of its own"))
			return nil, nil, cmp.Or(t.peers[i].err, errClosed)
		}
		founded.theirs, all[i] = append(founded.theirs, Channel(binary.BigEndian.Uint64(offer))), offer[channelSize:]
	}
	return founded, all, nil
}
