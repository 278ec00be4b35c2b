package check

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/pairtest"
	"github.com/pureverbs/pureverbs/internal/launcher"
)

// A member is one rank at the meeting.
type member struct {
	config   Config
	meeting  *launcher.Meeting
	door     *door // nil in a job of one rank
	settings Settings
	reporter int
	// introductions are by rank, and nil for a rank that has not come.
	introductions []*introduction
	// testers are the ranks that take part in the schedule, in order.
	testers []int
	// stuck has the ranks that have withdrawn.
	stuck map[int]error
	// test is testPair, unless a test of this package has put a faulty device in its place.
	test func(ctx context.Context, round, partner int, config pairtest.Config) ([]pairtest.Result, error)
}

func join(ctx context.Context, config Config) (m *member, err error) {
	m = &member{config: config, settings: config.Settings, reporter: nobody, stuck: map[int]error{}}
	m.test = m.testPair
	own := introduction{Version: wireVersion, Settings: config.Settings}
	identity := sha256.New()
	fmt.Fprintln(identity, config.Host.Name)
	for _, port := range config.Ports {
		fmt.Fprintln(identity, port.Name, port.GUID, port.Address)
		own.Usable = own.Usable || port.Error == ""
	}
	own.Identity = fmt.Sprintf("%.12x", identity.Sum(nil))

	// A rank may start a whole Wait before the hub, which then waits as long again for the last one.
	meetCtx, cancel := context.WithTimeout(ctx, 2*config.Wait+config.Settings.Timeout)
	defer cancel()
	if m.meeting, err = launcher.Meet(meetCtx, config.Job, launcher.Config{Purpose: purpose, Patience: config.Wait}); err != nil {
		return nil, err
	}
	if config.Job.Size > 1 {
		own.Token = rand.Text()
		m.door, own.TCPPort, err = openDoor(m.meeting, own.Token, config.Settings.Timeout)
	}
	if err == nil {
		m.introductions, err = exchange(ctx, m, own)
	}
	if err == nil {
		err = m.takeRoles()
	}
	if err != nil {
		m.close()
		return nil, err
	}
	return m, nil
}

// takeRoles comes to the same result on every rank.
func (m *member) takeRoles() error {
	m.reporter = slices.IndexFunc(m.introductions, func(i *introduction) bool { return i != nil })
	first := m.introductions[m.reporter]
	if first.Version != wireVersion {
		return fmt.Errorf("rank %d speaks version %d of the protocol, and this rank %d; run the same pureverbs on every host", m.reporter, first.Version, wireVersion)
	}
	if first.Settings.Timeout < MinTimeout || first.Settings.Timeout > MaxTimeout {
		return fmt.Errorf("rank %d has the timeout %v, which is not between %v and %v", m.reporter, first.Settings.Timeout, MinTimeout, MaxTimeout)
	}
	m.settings = first.Settings
	seen := map[string]bool{}
	for rank, i := range m.introductions {
		if i != nil && i.Version == wireVersion && i.Usable && !seen[i.Identity] {
			m.testers, seen[i.Identity] = append(m.testers, rank), true
		}
	}
	return nil
}

func (m *member) reports() bool { return m.reporter == m.config.Job.Rank }

// isStuck reports whether this rank has withdrawn, after which any call to its devices may hang.
func (m *member) isStuck() bool { return m.stuck[m.config.Job.Rank] != nil }

// absent returns the ranks that test no more, each with the reason.
func (m *member) absent() map[int]error {
	absent := m.meeting.Absent()
	maps.Copy(absent, m.stuck)
	return absent
}

func (m *member) close() {
	if m.door != nil {
		m.door.close()
	}
	_ = m.meeting.Close() // it never fails
}

// onReporter runs work on the reporter, and returns on every rank when it is done. The ranks keep meeting
// meanwhile, because judging millions of rails takes longer than they wait for a silent rank.
func (m *member) onReporter(ctx context.Context, work func()) error {
	done := make(chan struct{})
	go func() {
		defer close(done)
		if m.reports() {
			work()
		}
	}()
	defer func() { <-done }()
	for {
		busy := false
		select {
		case <-done:
		case <-time.After(tickInterval):
			busy = true
		}
		all, err := exchange(ctx, m, busy)
		if err != nil || !*all[m.reporter] {
			return err
		}
	}
}

// exchange gives every rank the values of all. That of an absent rank is nil, and the reporter's never is.
func exchange[T any](ctx context.Context, m *member, own T) ([]*T, error) {
	return share(ctx, m, own, false)
}

// gather is exchange in which only the reporter gets the values.
func gather[T any](ctx context.Context, m *member, own T) ([]*T, error) {
	return share(ctx, m, own, true)
}

func share[T any](ctx context.Context, m *member, own T, toReporter bool) ([]*T, error) {
	record, err := json.Marshal(own)
	if err != nil {
		return nil, err
	}
	// The hub gives up on a rank after patience, so a longer silence is the hub's own.
	patience := m.settings.Timeout + tickInterval
	ctx, cancel := context.WithTimeout(ctx, 3*patience+20*time.Second)
	defer cancel()
	var records [][]byte
	if toReporter {
		records, err = m.meeting.Gather(ctx, m.reporter, record, patience)
	} else {
		records, err = m.meeting.Exchange(ctx, record, patience)
	}
	if err != nil {
		return nil, err
	}
	if m.reporter != nobody && records[m.reporter] == nil {
		return nil, fmt.Errorf("rank %d, which was to write the report, is gone: %w", m.reporter, m.meeting.Absent()[m.reporter])
	}
	values := make([]*T, len(records))
	for rank, record := range records {
		if record == nil || toReporter && !m.reports() || m.introductions != nil && m.introductions[rank].Version != wireVersion {
			continue
		}
		values[rank] = new(T)
		if err := json.Unmarshal(record, values[rank]); err != nil {
			return nil, fmt.Errorf("the record of rank %d is malformed: %w", rank, err)
		}
	}
	return values, nil
}
