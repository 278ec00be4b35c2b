package mesh

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/uverbs"
)

// Config has the fields of group.Config, which documents them.
type Config struct {
	Rank    int
	Members map[int]string
	Lanes   int
	Device  *uverbs.Device
	Spin    time.Duration
	QP      uverbs.ConnectConfig
	Logger  *slog.Logger

	MeetOverTCP bool
}

const (
	// MaxLanes is the most lanes to each member.
	MaxLanes = 64

	// A mesh of more than largeMesh members has shallow send queues, since the memory of all members grows with the square of their number.
	largeMesh                     = 16
	deepLane, shallowLane         = 63, 15
	controlWindow                 = 12
	controlBufferSize             = 128
	copyBuffers, leastCopyBuffers = 32, 4 // for all pollers together, and the least for each
	firstPause, longestPause      = 5 * time.Millisecond, 250 * time.Millisecond
	// dialTime bounds one attempt to dial. Its request may have been lost, or have gone to a member that then died.
	dialTime = 20 * time.Second
)

func (c Config) checkLanes() error {
	if c.Lanes < 0 || c.Lanes > MaxLanes {
		return fault.OutOfRange("Lanes", c.Lanes, MaxLanes, "Lanes is %d, but must be between 1 and %d", c.Lanes, MaxLanes)
	}
	return nil
}

// checked returns c with each address as parseMember spells it.
func (c Config) checked() (Config, error) {
	if err := c.checkLanes(); err != nil {
		return c, err
	}
	if _, listed := c.Members[c.Rank]; !listed {
		return c, fault.Invalid("Members has no address for rank %d; list every member, this one too", c.Rank)
	}
	members, owners := map[int]string{}, map[string]int{}
	for _, rank := range slices.Sorted(maps.Keys(c.Members)) {
		addr, err := parseMember(rank, c.Members[rank])
		if err != nil {
			return c, err
		}
		if other, taken := owners[addr]; taken {
			return c, sameAddress(other, rank, addr)
		}
		members[rank], owners[addr] = addr, rank
	}
	c.Members = members
	return c, nil
}

// lane returns the settings of a lane, apart from its domain.
func (c Config) lane() session.Config {
	lane := session.Config{
		Protocol: session.ProtocolGroup, QP: c.QP, Logger: c.Logger, Meeting: session.MeetingIf(c.MeetOverTCP),
		SendDepth: deepLane, RecvDepth: controlWindow, MaxMessage: controlBufferSize, Poller: pollerOf(0),
	}
	if len(c.Members) > largeMesh {
		lane.SendDepth = shallowLane
	}
	return lane
}

// pollerOf gives each lane a poller of its own. Beyond session.MaxPoller lanes, they share.
func pollerOf(lane int) int { return lane%session.MaxPoller + 1 }

func listen(addr string, config session.Config) (*session.Listener, error) {
	listener, err := session.Listen(addr, config)
	if err != nil {
		return nil, fmt.Errorf("%w; is that this host's address, and is the rank right?", err)
	}
	return listener, nil
}

// Join returns once this member has all its lanes to every member of config.Members.
func Join(ctx context.Context, config Config) (*Mesh, error) {
	config, err := config.checked()
	if err != nil {
		return nil, err
	}
	device, giveBack, err := config.device(ctx)
	if err != nil {
		return nil, err
	}
	m, err := newMesh(config, device, giveBack)
	if err != nil {
		return nil, err
	}
	peers, err := m.open(config.Members, "roster", config.Members[config.Rank])
	if err == nil {
		err = m.connect(ctx, peers)
	}
	if err != nil {
		return nil, errors.Join(err, m.Close())
	}
	return m, nil
}

// newMesh returns a mesh without members. It calls giveBack if it fails, and otherwise Close does.
func newMesh(config Config, device *uverbs.Device, giveBack func() error) (*Mesh, error) {
	pollers := min(cmp.Or(config.Lanes, 1), session.MaxPoller)
	domain, err := session.NewDomain(device, session.DomainConfig{Spin: config.Spin, Pollers: pollers, CopyBuffers: max(copyBuffers/pollers, leastCopyBuffers)})
	if err != nil {
		return nil, errors.Join(err, giveBack())
	}
	m := &Mesh{
		rank: config.Rank, domain: domain, set: domain.Set(pollerOf(0)), giveBack: giveBack, lanes: cmp.Or(config.Lanes, 1),
		conn:  config.lane(),
		peers: map[int]*peer{}, done: make(chan struct{}), ownChannels: map[Channel]bool{},
		subscribers: map[Channel]func(int, []byte){}, pairing: map[pairing]bool{}, watchers: map[*func()]struct{}{},
	}
	m.conn.Domain, m.conn.HandshakeFailed = domain, m.counters.failedHandshakes.Add
	allMeshes.Join(m)
	m.closing = sync.OnceValue(m.close)
	return m, nil
}

// open connects this member to itself, and starts to listen for the others. It returns the peers by ascending rank.
// rosterName goes into the digest by which members check that they join the same group.
func (m *Mesh) open(members map[int]string, rosterName, listenAddr string) (peers []*peer, err error) {
	var ranks []uint64
	m.mu.Lock() // TotalStats can see the mesh already
	for _, rank := range slices.Sorted(maps.Keys(members)) {
		peers, ranks = append(peers, m.newPeer(rank, members[rank])), append(ranks, uint64(rank))
	}
	m.mu.Unlock()
	m.self, m.roster = m.peers[m.rank], digest(rosterName, ranks...)
	m.self.incarnation = rand.Uint64() | 1
	m.workers.Go(m.serveWatchers)

	for i := range m.lanes {
		config := m.conn
		config.Poller = pollerOf(i)
		lane, err := session.Loopback(config)
		if err != nil {
			return nil, fmt.Errorf("connect to itself: %w", err)
		}
		m.countConn(lane)
		m.mu.Lock()
		m.self.lanes[i] = lane
		m.mu.Unlock()
		lane.Handle(m.self)
	}
	listening := m.conn
	listening.Accept = m.answer
	m.listener, err = listen(listenAddr, listening)
	if err != nil {
		return nil, err
	}
	m.workers.Go(m.accept)
	return peers, nil
}

// Add connects to one more member.
func (m *Mesh) Add(ctx context.Context, rank int, addr string) error {
	if m.ofJob {
		return fault.Invalid("this group's members found each other at a meeting, so a new one has no list of addresses to join with; form the group from Members, or start a new one")
	}
	addr, err := parseMember(rank, addr)
	if err != nil {
		return err
	}
	p, err := m.expect(rank, addr)
	if err != nil {
		return err
	}
	err = m.connect(ctx, []*peer{p})
	if err != nil {
		m.mu.Lock()
		m.forget(p)
		m.mu.Unlock()
		m.disconnect(p)
	}
	return err
}

// expect creates the peer for a member that is to be added, after which the listener admits that member.
func (m *Mesh) expect(rank int, addr string) (*peer, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closed {
		return nil, errClosed
	}
	if m.peers[rank] != nil {
		return nil, fault.Invalid("that rank is in the group already; to replace its member, call Remove first")
	}
	for _, other := range m.peers {
		if other.err == nil && other.addr == addr {
			return nil, sameAddress(other.rank, rank, addr)
		}
	}
	return m.newPeer(rank, addr), nil
}

// connect waits until the peers have all their lanes, and then makes them members. Of each pair, the higher rank dials.
func (m *Mesh) connect(ctx context.Context, peers []*peer) error {
	var dialers sync.WaitGroup
	defer dialers.Wait()
	dialing, cancel := context.WithCancel(ctx)
	defer cancel()
	for _, p := range peers {
		if p.rank < m.rank {
			dialers.Go(func() { m.dial(dialing, p) })
		}
	}

	m.mu.Lock()
	defer m.mu.Unlock()
	for missing := slices.Clone(peers); ; {
		if m.closed || m.roster != 0 && m.err() != nil {
			return m.err()
		}
		missing = slices.DeleteFunc(missing, (*peer).connected)
		if len(missing) == 0 {
			break
		}
		if i := slices.IndexFunc(missing, func(p *peer) bool { return p.err != nil }); i >= 0 {
			return missing[i].err
		}
		if m.listenErr != nil && slices.ContainsFunc(missing, func(p *peer) bool { return p.rank > m.rank }) {
			return m.listenErr
		}
		if err := m.changed.Wait(ctx, m.set, &m.mu); err != nil {
			// Stop the dialers first, so that each records why its last attempt failed.
			m.mu.Unlock()
			cancel()
			dialers.Wait()
			m.mu.Lock()
			return m.giveUp(missing, err)
		}
	}
	for _, p := range peers {
		if p.failed() {
			return p.err
		}
		p.admitted = true
	}
	m.roster, m.stranger, m.everyone = 0, nil, nil
	return nil
}

// giveUp returns an error that names the missing members. It also reports the first of them to the members that are connected. mu is held.
func (m *Mesh) giveUp(missing []*peer, cause error) error {
	if rank, found := awaitedBy(missing[0].obstacle); found {
		if i := slices.IndexFunc(missing, func(p *peer) bool { return p.rank == rank }); i >= 0 {
			missing[0], missing[i] = missing[i], missing[0]
		}
	}
	p := missing[0]
	if m.roster != 0 && p.incarnation == 0 && !m.ofJob { // a job's members hear of it at their meeting
		m.report(p)
	}
	var more string
	if len(missing) > 1 {
		more = fmt.Sprintf("; nor have members %v", ranksOf(missing[1:]))
	}
	if p.obstacle != nil {
		more += fmt.Sprintf("; the last attempt: %v", p.obstacle)
	}
	if m.stranger != nil {
		more += fmt.Sprintf("; %v", m.stranger)
	}
	return notJoined(p.rank, p.addr, cause, more)
}

func notJoined(rank int, addr string, cause error, more string) error {
	return &MemberError{Rank: rank, Err: fmt.Errorf("it has not joined from %q (%w); check that it runs, with the same members%s", addr, cause, more)}
}

func ranksOf(peers []*peer) []int {
	ranks := make([]int, len(peers))
	for i, p := range peers {
		ranks[i] = p.rank
	}
	return ranks
}
