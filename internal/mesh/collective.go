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

// A collective is the state of a team's Barrier, Gather or Relay that is under way. All members make the same calls
// in the same order. A call that is canceled leaves its collective under way, and the next call resumes it.
type collective struct {
	team     *Team
	busy     bool  // whether a call is running it
	offering bool  // whether a Gather or Relay has begun to send
	broken   error // why it can never finish

	distance int    // between the members who talk in the current round, or 0 outside the rounds
	offer    []byte // what this member contributes, which a repeated call must match
	founding *Team  // the team that a Found is to make
	relay    *relay
}

// begun reports whether the other members may have heard from this one, and so count on it to finish.
func (c *collective) begun() bool { return c.distance != 0 || c.offering }

// abandon forgets a collective that has lost a member, and so can never be resumed. mu is held.
func (c *collective) abandon() {
	if c.busy {
		return // inTurn abandons it when the running call ends
	}
	if c.founding != nil {
		c.founding.release()
	}
	for _, p := range c.team.peers {
		p.dropMailbox(c.team.channel)
	}
	c.team.mesh.endCollective(c.team.channel)
}

// underWay returns the index of a channel's collective, or -1. mu is held, here and below.
func (m *Mesh) underWay(channel Channel) int {
	return slices.IndexFunc(m.collectives, func(c *collective) bool { return c.team.channel == channel })
}

func (m *Mesh) endCollective(channel Channel) {
	i := m.underWay(channel)
	if i < 0 {
		return
	}
	r, last := m.collectives[i].relay, len(m.collectives)-1
	m.collectives[i] = m.collectives[last]
	m.collectives[last], m.collectives = nil, m.collectives[:last]
	if r != nil {
		r.releaseFounding()
	}
}

// openChannel returns a new channel of this member's own.
func (m *Mesh) openChannel() Channel {
	m.lastChannel += 2
	m.ownChannels[m.lastChannel] = true
	return m.lastChannel
}

// busy reports whether a call is running the collective at an index from underWay.
func (m *Mesh) busy(i int) bool { return i >= 0 && m.collectives[i].busy }

// inTurn runs one collective call at a time.
func (t *Team) inTurn(ctx context.Context, run func(*collective) error) error {
	m := t.mesh
	c, i := &t.own, m.underWay(t.channel)
	for ; m.busy(i); i = m.underWay(t.channel) {
		if err := m.changed.Wait(ctx, m.set, &m.mu); err != nil {
			return err
		}
	}
	if err := t.err(); err != nil {
		return err
	}
	if i >= 0 {
		c = m.collectives[i]
	} else {
		*c = collective{team: t}
	}
	if c.broken != nil {
		return c.broken
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	if i < 0 {
		m.collectives = append(m.collectives, c)
	}
	c.busy = true
	err := run(c)
	if err == nil {
		for _, p := range t.peers {
			p.promised = p.mailed
		}
	}
	c.busy = false
	switch {
	case !c.begun():
		m.endCollective(t.channel)
	case t.err() != nil:
		c.abandon()
	}
	m.changed.Broadcast()
	return err
}

var errUnfinished = fault.Invalid("an earlier collective call of these members was cancelled, and the others count on it; repeat that call, with the same arguments")

// Barrier returns once every member of the group has called it. It uses the team named "barrier".
func (m *Mesh) Barrier(ctx context.Context) (err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.everyone == nil {
		if m.everyone, err = m.team("barrier", nil); err != nil {
			return err
		}
	}
	return m.everyone.barrier(ctx)
}

// Barrier returns once every member has called it.
func (t *Team) Barrier(ctx context.Context) error {
	t.mesh.mu.Lock()
	defer t.mesh.mu.Unlock()
	return t.barrier(ctx)
}

func (t *Team) barrier(ctx context.Context) error {
	return t.inTurn(ctx, func(c *collective) error { return t.passTokens(ctx, c) })
}

// passTokens runs a dissemination barrier. In round r, each member sends a token to the member 2^r places
// after it, and waits for the token of the member 2^r places before it.
func (t *Team) passTokens(ctx context.Context, c *collective) error {
	if c.offering {
		return errUnfinished
	}
	n := len(t.peers)
	for distance := max(c.distance, 1); distance < n; distance *= 2 {
		if c.distance != distance {
			c.distance = distance
			t.sendTo((t.self+distance)%n, frameMail, nil)
		}
		if err := t.awaitToken(ctx, t.peers[(t.self+n-distance)%n]); err != nil {
			t.passOnDeparture(c, 2*distance, err)
			return err
		}
	}
	c.distance = 0
	return nil
}

// passOnDeparture tells this member's neighbors, from a distance upward, if err says that a member has left. They would
// otherwise wait for this member forever, because leaving is no failure and so does not end their waits.
func (t *Team) passOnDeparture(c *collective, distance int, err error) {
	gone, is := errors.AsType[*MemberError](err)
	if !is || !errors.Is(err, ErrLeft) {
		return
	}
	c.broken = err
	for ; distance < len(t.peers); distance *= 2 {
		t.sendTo((t.self+distance)%len(t.peers), frameMail, appendRank(nil, gone.Rank))
	}
}

// awaitToken takes a barrier's token, which is empty or names a member that has left.
func (t *Team) awaitToken(ctx context.Context, from *peer) error {
	if err := t.awaitMail(ctx, from); err != nil {
		return err
	}
	token := from.takeMail(t.channel)
	if len(token) == 0 {
		return nil
	}
	if rank, names := parseRank(token); names && t.has(rank) {
		return &MemberError{Rank: rank, Err: ErrLeft}
	}
	t.mesh.fail(from, Violation("it is in another collective call than a barrier, or names one who is no member"))
	return cmp.Or(from.err, errClosed)
}

// Gather returns the bytes of every member, at most MaxMail each, in the order of Ranks. Each member
// sends its bytes straight to all the others. Relay needs fewer messages, but not every release has it.
func (t *Team) Gather(ctx context.Context, mine []byte) (all [][]byte, err error) {
	if len(mine) > MaxMail {
		return nil, fault.Exceeded("bytes", len(mine), MaxMail, "%d bytes are more than the %d that members can gather", len(mine), MaxMail)
	}
	t.mesh.mu.Lock()
	defer t.mesh.mu.Unlock()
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
// as a heap. Each member picks the channel on which it receives, and so can drop mail that comes after Release.
// A team that founds others makes no other collective calls.
func (t *Team) Found(ctx context.Context, terms []byte) (founded *Team, all [][]byte, err error) {
	m := t.mesh
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.busy(m.underWay(t.channel)) {
		return nil, nil, fault.Invalid("another call is creating one with the same members; wait for it, or give each multicast its own Name")
	}
	err = t.inTurn(ctx, func(c *collective) (err error) {
		if c.founding == nil {
			c.founding = &Team{mesh: m, peers: t.peers, self: t.self, channel: m.openChannel()}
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
