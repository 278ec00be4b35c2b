package mesh

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/fault"
)

// A Team is a set of members with a channel of their own. Members that make a team from the same name and ranks
// are in the same team. A team is tied to its members' incarnations, so a rank that is removed and added again is not in it.
// A founded team comes from Found. In it each member receives on a channel that it has picked itself.
type Team struct {
	mesh    *Mesh
	peers   []*peer   // by ascending rank
	self    int       // this member's index in peers
	channel Channel   // on which this member receives
	theirs  []Channel // on which each of the peers receives, in a founded team

	// The mesh's lock guards these.
	waitsEnded error
	own        collective // the state of a call that is the first on its channel
}

// Team returns the team with a name and the given ranks, in any order. nil stands for all members. The call sends nothing.
func (m *Mesh) Team(name string, ranks []int) (*Team, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.team(name, ranks)
}

func (m *Mesh) team(name string, ranks []int) (*Team, error) {
	if ranks == nil {
		ranks = m.members()
	}
	ranks = slices.Sorted(slices.Values(ranks))
	t := &Team{mesh: m, peers: make([]*peer, len(ranks))}
	identities := make([]uint64, 0, 2*len(ranks))
	for i, rank := range ranks {
		p, err := m.member(rank)
		if err != nil {
			return nil, err
		}
		if i > 0 && rank == ranks[i-1] {
			return nil, fault.Invalid("rank %d is listed twice", rank)
		}
		t.peers[i], identities = p, append(identities, uint64(rank), p.incarnation)
	}
	if !slices.Contains(t.peers, m.self) {
		return nil, fault.Invalid("the members do not include this one, which has rank %d", m.rank)
	}
	t.channel, t.self = Channel(digest(name, identities...)), t.index(m.rank)
	return t, nil
}

// Sub returns a team of the same members on another channel, which follows from t's, a name and numbers.
// It does not work for a founded team, whose members have different channels.
func (t *Team) Sub(name string, numbers ...uint64) *Team {
	return &Team{mesh: t.mesh, peers: t.peers, self: t.self, channel: Channel(digest(name, append([]uint64{uint64(t.channel)}, numbers...)...))}
}

// Ranks returns the ranks in ascending order.
func (t *Team) Ranks() []int { return ranksOf(t.peers) }

func (t *Team) index(rank int) int {
	i, _ := slices.BinarySearchFunc(t.peers, rank, func(p *peer, rank int) int { return cmp.Compare(p.rank, rank) })
	return i
}

func (t *Team) has(rank int) bool {
	i := t.index(rank)
	return i < len(t.peers) && t.peers[i].rank == rank
}

func (t *Team) peer(rank int) *peer { return t.peers[t.index(rank)] }

// Lane returns a lane to a member. Here and below, the rank must be one of the team's.
func (t *Team) Lane(rank, lane int) *session.Conn { return t.peer(rank).lanes[lane] }

// Err returns the *MemberError of the team's first member that has failed or been removed,
// or ErrClosed once the mesh is closed, or nil. A member that has left is no error here: see Gone.
func (t *Team) Err() error {
	t.mesh.mu.Lock()
	defer t.mesh.mu.Unlock()
	return t.err()
}

func (t *Team) err() error {
	m := t.mesh
	for _, p := range m.failed {
		if slices.Contains(t.peers, p) {
			return p.err
		}
	}
	if m.closed {
		return errClosed
	}
	for _, p := range t.peers {
		if p.err != nil && m.peers[p.rank] != p {
			return p.err
		}
	}
	return nil
}

// Gone returns the *MemberError of a member that has failed, left or been removed, and otherwise nil.
func (t *Team) Gone(rank int) error {
	t.mesh.mu.Lock()
	defer t.mesh.mu.Unlock()
	return t.peer(rank).err
}

// Blame returns the error to report for a request that failed on a lane to rank. If the lane has ended, that
// is a *MemberError or ErrClosed, and otherwise err itself. The engine's completers may call it.
func (t *Team) Blame(rank int, err error) error {
	p := t.peer(rank)
	if err == nil || !slices.ContainsFunc(p.lanes, func(lane *session.Conn) bool { return lane.Err() != nil }) {
		return err
	}
	m := t.mesh
	m.mu.Lock()
	defer m.mu.Unlock()
	m.fail(p, err) // the engine calls completers before the lane's Ended
	if errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	return cmp.Or(t.err(), p.err)
}

// Expel declares a member failed, at this member and at all the others, and returns the error to report.
func (t *Team) Expel(rank int, cause error) error {
	t.mesh.mu.Lock()
	defer t.mesh.mu.Unlock()
	t.mesh.fail(t.peer(rank), cause)
	return cmp.Or(t.peer(rank).err, errClosed)
}

// Sound pings a member, and waits until it has answered, failed or left. Everything that the member sent earlier has
// then arrived. Callers use it to learn why another connection to the member has ended.
func (t *Team) Sound(rank int) {
	// A stopped process never answers, so the wait needs a limit. The lane to a dead one fails within this limit.
	ctx, cancel := context.WithTimeout(background, t.Lane(rank, 0).RetryTime()+time.Second)
	defer cancel()
	m, p := t.mesh, t.peer(rank)
	m.mu.Lock()
	defer m.mu.Unlock()
	p.pings++
	p.send(framePing, Channel(p.pings), nil)
	for ping := p.pings; p.answered < ping && p.err == nil && !m.closed && ctx.Err() == nil; {
		_ = m.changed.Wait(ctx, m.set, &m.mu)
	}
}

// Send queues at most MaxMail bytes for a member's Receive. It never waits.
func (t *Team) Send(rank int, payload []byte) { t.send(rank, frameMail, payload) }

// Promise is Send for the last message of a call that is about to succeed. If the message never arrives, Mesh.Close reports that.
func (t *Team) Promise(rank int, payload []byte) {
	t.mesh.mu.Lock()
	defer t.mesh.mu.Unlock()
	t.sendTo(t.index(rank), frameMail, payload)
	p := t.peer(rank)
	p.promised = p.mailed
}

// Notify queues at most MaxNotice bytes for a member's subscriber. It never waits.
func (t *Team) Notify(rank int, payload []byte) { t.send(rank, frameNotice, payload) }

func (t *Team) send(rank int, kind frameKind, payload []byte) {
	t.mesh.mu.Lock()
	defer t.mesh.mu.Unlock()
	t.sendTo(t.index(rank), kind, payload)
}

// sendTo sends to the member at index i of t.peers. mu is held.
func (t *Team) sendTo(i int, kind frameKind, payload []byte) {
	channel := t.channel
	if t.theirs != nil {
		channel = t.theirs[i]
	}
	t.peers[i].send(kind, channel, payload)
}

// Receive returns a member's next mail. If ctx ends first, no mail is lost.
func (t *Team) Receive(ctx context.Context, rank int) ([]byte, error) {
	t.mesh.mu.Lock()
	defer t.mesh.mu.Unlock()
	p := t.peer(rank)
	if err := t.awaitMail(ctx, p); err != nil {
		return nil, err
	}
	return p.takeMail(t.channel), nil
}

func (t *Team) awaitMail(ctx context.Context, p *peer) error {
	for m := t.mesh; !p.hasMail(t.channel); {
		if err := t.obstacle(p); err != nil {
			return err
		}
		if err := m.changed.Wait(ctx, m.set, &m.mu); err != nil {
			return fmt.Errorf("wait for member %d: %w", p.rank, err)
		}
	}
	return nil
}

// obstacle returns the reason why a wait for mail from p is pointless, or nil. mu is held.
func (t *Team) obstacle(p *peer) error {
	if t.waitsEnded != nil {
		return t.waitsEnded
	}
	if err := t.err(); err != nil {
		return err
	}
	return p.err
}

// EndWaits makes the waits for mail on this Team value return err, now and from now on.
func (t *Team) EndWaits(err error) {
	t.mesh.mu.Lock()
	defer t.mesh.mu.Unlock()
	t.waitsEnded = err
	t.mesh.changed.Broadcast()
}

// Subscribe registers take for the team's notices. Like a Handler of the engine, take must not block, and its payload
// is valid only during the call. On a founded team, take first gets the notices that have arrived already.
func (t *Team) Subscribe(take func(rank int, payload []byte)) {
	m := t.mesh
	m.mu.Lock()
	defer m.mu.Unlock()
	for early := t.channel.earlyNotices(); t.channel.isOwn(); {
		i := slices.IndexFunc(t.peers, func(p *peer) bool { return p.hasMail(early) })
		if i < 0 {
			break
		}
		notice := t.peers[i].takeMail(early)
		m.mu.Unlock()
		take(t.peers[i].rank, notice)
		m.mu.Lock()
	}
	m.subscribers[t.channel] = func(rank int, payload []byte) {
		if t.has(rank) {
			take(rank, payload)
		}
	}
}

// Release drops the team's subscriber, its unread mail and the state of its collective calls.
// A founded team also drops whatever arrives later.
func (t *Team) Release() {
	t.mesh.mu.Lock()
	defer t.mesh.mu.Unlock()
	t.release()
}

func (t *Team) release() {
	m := t.mesh
	delete(m.subscribers, t.channel)
	m.endCollective(t.channel)
	delete(m.ownChannels, t.channel)
	for _, p := range t.peers {
		p.dropMailbox(t.channel)
		if t.channel.isOwn() {
			p.dropMailbox(t.channel.earlyNotices())
		}
	}
}
