package check

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/pairtest"
	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/portcounters"
	"github.com/pureverbs/pureverbs/internal/progress"
)

// tickInterval is how often a busy rank tells the meeting how far it is. That is also its sign of life.
const tickInterval = 500 * time.Millisecond

// An outcome is all that the reporter has collected. Its slices are by rank, with nil for a rank that has given nothing.
type outcome struct {
	settings      Settings
	schedule      schedule
	introductions []*introduction
	hosts         []*Host
	counters      []*map[string][]portcounters.Change // by port
	absent        map[int]error
	pairs         []pairOutcome
	slowAtFirst   []Pair // the rails that were due for a second run
	roundsDone    int
	interruption  error // why the check has ended early
}

type pairOutcome struct {
	leader, follower int
	roundResult
}

func comparePairs(a, b pairOutcome) int { return cmp.Or(a.leader-b.leader, a.follower-b.follower) }

// runRounds returns what it has collected also with an error, once the tests have begun.
func (m *member) runRounds(ctx context.Context) (o *outcome, err error) {
	o = &outcome{settings: m.settings, schedule: schedule{len(m.testers), m.settings.Quick}, introductions: m.introductions}
	own := m.config.Host
	own.Chosen = m.config.Chosen
	for _, port := range m.config.Ports {
		own.Ports = append(own.Ports, Port{PortInfo: port.PortInfo})
	}
	if o.hosts, err = gather(ctx, m, own); err != nil {
		return nil, err
	}

	o.counters, o.absent = make([]*map[string][]portcounters.Change, len(o.hosts)), m.absent()
	if err := m.runSchedule(ctx, o); err != nil {
		return o, err
	}
	if err := m.repeatSlowPairs(ctx, o); err != nil {
		return o, err
	}

	risen := map[string][]portcounters.Change{}
	for _, port := range m.config.Ports {
		if !m.isStuck() {
			risen[port.Name] = port.RisenErrors()
		}
	}
	counters, err := gather(ctx, m, risen)
	if err == nil {
		o.counters, o.absent = counters, m.absent()
	}
	return o, err
}

func (m *member) runSchedule(ctx context.Context, o *outcome) error {
	shown := m.showProgress("checking "+count(len(m.testers), "host"), o.schedule.rounds())
	defer shown.bar.Finish()
	for round := range o.schedule.rounds() {
		pairs, err := m.testRound(ctx, round, shown, func(rank int) int { return m.partnerOf(o.schedule, round, rank) })
		if err != nil {
			return err
		}
		o.pairs, o.absent, o.roundsDone = append(o.pairs, pairs...), m.absent(), round+1
	}
	return nil
}

// testRound runs a round, and gives the reporter the results of its pairs.
func (m *member) testRound(ctx context.Context, round int, shown *display, partnerOf func(rank int) int) (pairs []pairOutcome, err error) {
	own, err := m.runRound(ctx, round, partnerOf(m.config.Job.Rank), shown.bar)
	if err != nil {
		return nil, err
	}
	results, err := gather(ctx, m, own)
	for rank, result := range results {
		if partner := partnerOf(rank); result != nil && partner >= rank {
			pairs = append(pairs, pairOutcome{rank, partner, *result})
		}
	}
	shareTestNames(pairs)
	shown.endRound()
	return pairs, err
}

// shareTestNames gives rails that have passed the same tests one list of them. The lists are most of the results' memory otherwise.
func shareTestNames(pairs []pairOutcome) {
	var previous []string
	for _, pair := range pairs {
		for i := range pair.Rails {
			if rail := &pair.Rails[i]; slices.Equal(rail.Passed, previous) {
				rail.Passed = previous
			} else {
				previous = rail.Passed
			}
		}
	}
}

// partnerOf is schedule.partner for ranks.
func (m *member) partnerOf(s schedule, round, rank int) int {
	host, tests := slices.BinarySearch(m.testers, rank)
	if !tests || s.partner(round, host) == nobody {
		return nobody
	}
	return m.testers[s.partner(round, host)]
}

// runRound tests the rails to a partner, and returns once every rank has finished the round or is gone.
func (m *member) runRound(ctx context.Context, round, partner int, bar *progress.Bar) (roundResult, error) {
	if m.isStuck() || m.absent()[partner] != nil {
		partner = nobody
	}
	job := m.startJob(ctx, round, partner)
	defer job.cancel()
	// Each step of a job has a time limit, so one that takes much longer is in a call that cannot be interrupted.
	patience := 3 * m.settings.Timeout
	for shown := 0; shown < finished; {
		all, err := exchange(ctx, m, job.await(ctx, patience))
		if err != nil {
			job.cancel()
			job.await(context.WithoutCancel(ctx), patience)
			return roundResult{}, err
		}
		slowest := finished
		for rank, percent := range all {
			if percent != nil && *percent == withdrawn {
				m.stuck[rank] = fmt.Errorf("%w for %v", ErrStuck, patience)
			} else if percent != nil {
				slowest = min(slowest, max(*percent, shown))
			}
		}
		if partner != nobody && (all[partner] == nil || m.stuck[partner] != nil) {
			job.cancel()
		}
		bar.Add(int64(slowest - shown))
		shown = slowest
	}
	if m.isStuck() {
		return roundResult{}, nil
	}
	return job.result, nil
}

// A job is a rank's part in one round. It has a goroutine of its own, so that the rank stays at the meeting whatever the device does.
type job struct {
	cancel  context.CancelFunc
	percent atomic.Int64
	stepped atomic.Pointer[time.Time] // when it last made progress
	done    chan struct{}
	result  roundResult
}

func (m *member) startJob(ctx context.Context, round, partner int) *job {
	j := &job{done: make(chan struct{})}
	ctx, j.cancel = context.WithCancel(ctx)
	j.advance(0)
	go func() {
		defer close(j.done)
		if partner == nobody {
			return
		}
		rails, err := m.test(ctx, round, partner, m.settings.pairConfig(j.advance))
		if partner < m.config.Job.Rank {
			return // the leader reports for both
		}
		j.result.Rails = rails
		if err != nil {
			j.result.Error = err.Error()
		}
	}()
	return j
}

func (j *job) advance(done float64) {
	j.percent.Store(min(int64(done*finished), finished-1))
	j.stepped.Store(new(time.Now()))
}

// await returns how far the job is, after one tick or as soon as it has ended. A job that has made no progress for patience is withdrawn.
func (j *job) await(ctx context.Context, patience time.Duration) (percent int) {
	select {
	case <-j.done:
		return finished
	case <-ctx.Done():
	case <-time.After(tickInterval):
	}
	if time.Since(*j.stepped.Load()) > patience {
		return withdrawn
	}
	return int(j.percent.Load())
}

// testPair runs on both ranks of a pair. The lower one leads, and calls at the other's door.
func (m *member) testPair(ctx context.Context, round, partner int, config pairtest.Config) ([]pairtest.Result, error) {
	if partner == m.config.Job.Rank {
		return pairtest.RunAlone(ctx, m.config.Ports, config)
	}
	leads := m.config.Job.Rank < partner
	connectCtx, cancel := context.WithTimeout(ctx, config.Timeout)
	defer cancel()
	var (
		conn net.Conn
		err  error
	)
	if theirs := m.introductions[partner]; leads {
		conn, err = knock(connectCtx, netip.AddrPortFrom(m.meeting.Host(partner), theirs.TCPPort), greeting{theirs.Token, round})
	} else {
		conn, err = m.door.await(connectCtx, round)
	}
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	config.Progress(0)
	return pairtest.Run(ctx, conn, leads, m.config.Ports, config)
}
