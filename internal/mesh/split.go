package mesh

import (
	"cmp"
	"context"
	"encoding/binary"
	"slices"
)

// Split is a Relay that makes teams of some of t's members. Each subset has the ranks of a team
// that this member is in, or is nil, for which Split returns a nil team. All members pass equally many
// subsets, and the members of a team pass it in the same place. Like Found, Split gives each team channels of its own.
func (t *Team) Split(ctx context.Context, call []byte, subsets ...[]int) (teams []*Team, err error) {
	t.mesh.mu.Lock()
	defer t.mesh.mu.Unlock()
	err = t.inTurn(ctx, func(c *collective) error {
		resumed := c.begun()
		if !resumed {
			teams = t.openSubteams(subsets)
		} else if c.relay != nil {
			teams = c.relay.founding
		}
		var channels []byte
		for _, team := range teams {
			var channel Channel
			if team != nil {
				channel = team.channel
			}
			channels = binary.BigEndian.AppendUint64(channels, uint64(channel))
		}
		offers, err := t.relay(ctx, c, call, Pass{ToAll: channels, Size: func(_, _ int) int { return len(channels) }}, nil)
		if !resumed {
			c.relay.founding = teams // for a repeated call, or else for endCollective to release
		}
		if err == nil {
			err = t.learnChannels(teams, offers)
		}
		if err == nil {
			c.relay.founding = nil
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return teams, nil
}

// openSubteams returns teams that can receive mail, but cannot send any yet. mu is held, here and below.
func (t *Team) openSubteams(subsets [][]int) []*Team {
	teams := make([]*Team, len(subsets))
	for i, ranks := range subsets {
		if ranks == nil {
			continue
		}
		team := &Team{mesh: t.mesh, channel: t.mesh.openChannel()}
		for _, rank := range slices.Sorted(slices.Values(ranks)) {
			team.peers = append(team.peers, t.peer(rank))
		}
		team.self, teams[i] = team.index(t.mesh.rank), team
	}
	return teams
}

// learnChannels gives each team the channels on which its members receive.
func (t *Team) learnChannels(teams []*Team, offers [][]byte) error {
	for i, team := range teams {
		if team == nil {
			continue
		}
		for _, p := range team.peers {
			channel := Channel(binary.BigEndian.Uint64(offers[t.index(p.rank)][i*channelSize:]))
			if channel == 0 || !channel.isOwn() {
				t.mesh.fail(p, Violation("it offers no channel of its own"))
				return cmp.Or(p.err, errClosed)
			}
			team.theirs = append(team.theirs, channel)
		}
	}
	return nil
}

// releaseFounding releases the teams of a Split that has failed or was never resumed.
func (r *relay) releaseFounding() {
	for _, team := range r.founding {
		if team != nil {
			team.release()
		}
	}
	r.founding = nil
}
