package launcher

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/pureverbs/pureverbs/internal/fault"
)

// Config says what a meeting is for, and whether it can do without some ranks. All ranks give the same.
type Config struct {
	// Purpose keeps apart the meetings that different programs of one job hold.
	Purpose string
	// Patience, if positive, makes the meeting tolerant: the hub starts without the ranks that have not come
	// in this time, and carries on when it loses one later. Otherwise every rank is needed to the end.
	Patience time.Duration
}

// An AbsentError says which ranks keep a meeting from going on.
type AbsentError struct {
	// Ranks has the lowest of them. It is empty if the hub was not found, and might be any rank.
	Ranks []int
	Err   error

	count int // of all of them
}

func (e *AbsentError) Error() string {
	names := make([]string, len(e.Ranks))
	for i, rank := range e.Ranks {
		names[i] = strconv.Itoa(rank)
	}
	switch list := strings.Join(names, ", "); {
	case len(names) == 0:
		return e.Err.Error()
	case e.count > len(names):
		return fmt.Sprintf("ranks %s and %d more: %v", list, e.count-len(names), e.Err)
	case len(names) > 1:
		return fmt.Sprintf("ranks %s: %v", list, e.Err)
	default:
		return fmt.Sprintf("rank %s: %v", list, e.Err)
	}
}

func (e *AbsentError) Unwrap() error { return e.Err }

// err returns the verdict as an error that matches cause, which may be nil.
func (v verdict) err(cause error) error {
	err := fault.Explain(cause, "%s", v.reason)
	if v.count == 0 {
		return err
	}
	return &AbsentError{Ranks: v.ranks, Err: err, count: v.count}
}

// A request is one rank's part in a round.
type request struct {
	root     int
	record   []byte
	patience time.Duration
	// ready, unless it is nil, holds the record back until it is closed.
	ready <-chan struct{}
}

// A side is the hub's or a spoke's part in a meeting.
type side interface {
	round(context.Context, request) ([]entry, error)
	// abort tells the others why this rank is about to leave.
	abort(reason string)
	// hubAddr returns the address at which this rank reaches the hub's host.
	hubAddr() netip.Addr
	close()
}

var loopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// A Meeting is one rank's connection to the others. All ranks make the same calls in the same order,
// each one call at a time. An error ends the meeting for the rank that gets it.
type Meeting struct {
	job    Job
	side   side
	hosts  []netip.Addr
	absent map[int]error
	err    error
}

// Meet returns once every rank has come, or a tolerant meeting's patience has run out. The ranks may call it in any order.
// If ctx ends first, an *AbsentError names the ranks that are missing.
func Meet(ctx context.Context, job Job, config Config) (*Meeting, error) {
	if err := job.Check(); err != nil {
		return nil, err
	}
	if job.locate != nil {
		if err := job.locate(ctx, &job); err != nil {
			return nil, err
		}
	}
	open := openSpoke
	if job.isHub() || job.Size == 1 {
		open = openHub
	}
	side, opening, err := open(ctx, job, config)
	if err != nil {
		return nil, err
	}
	m := &Meeting{job: job, side: side, hosts: make([]netip.Addr, job.Size), absent: map[int]error{}}
	hubAddr := side.hubAddr()
	if !slices.ContainsFunc(opening, func(e entry) bool { return !e.absent && len(e.data) > 0 }) {
		hubAddr = loopback
	}
	for rank, record := range m.recordsOf(opening) {
		switch host := &m.hosts[rank]; {
		case record == nil:
		case len(record) == 0:
			*host = hubAddr
		case host.UnmarshalBinary(record) != nil:
			side.close()
			return nil, fmt.Errorf("the hub: %w", errProtocol)
		case host.IsLinkLocalUnicast():
			*host = host.WithZone(hubAddr.Zone())
		}
	}
	return m, nil
}

// Job returns the job, with the Meeting and the ID that some launchers reveal only when asked.
func (m *Meeting) Job() Job { return m.job }

// Host returns the IP address at which this rank reaches another, which must listen on the wildcard address.
// It is 127.0.0.1 for every rank of a job that runs on one host, and the zero Addr for a rank that never came.
func (m *Meeting) Host(rank int) netip.Addr { return m.hosts[rank] }

// Absent returns the ranks without which a tolerant meeting goes on, each with the reason.
func (m *Meeting) Absent() map[int]error { return maps.Clone(m.absent) }

// Exchange gives every rank the records of all, indexed by rank. An absent rank's record is nil, and no other is.
// If patience is positive, the hub gives up on the ranks whose records have not come that long after its own call.
func (m *Meeting) Exchange(ctx context.Context, record []byte, patience time.Duration) ([][]byte, error) {
	return m.round(ctx, request{root: everyRank, record: record, patience: patience})
}

// Gather is Exchange in which only root gets the contents. At the other ranks, the records of those present are empty.
func (m *Meeting) Gather(ctx context.Context, root int, record []byte, patience time.Duration) ([][]byte, error) {
	if root < 0 || root >= m.job.Size {
		return nil, fault.Invalid("the root is %d, but the job has the ranks 0 to %d", root, m.job.Size-1)
	}
	return m.round(ctx, request{root: root, record: record, patience: patience})
}

// During runs work, and returns once every rank's work has succeeded. If the meeting fails meanwhile, as when
// a rank dies, the context of work ends. If work fails, the other ranks get its error as after Abort.
func (m *Meeting) During(ctx context.Context, work func(context.Context) error) error {
	if m.err != nil {
		return m.err
	}
	working, stopWork := context.WithCancel(ctx)
	defer stopWork()
	// Only the work's failure ends the wait at first, because its error says best what ctx has cut short.
	waiting, stopWaiting := context.WithCancelCause(context.WithoutCancel(ctx))
	defer stopWaiting(nil)
	ready, workErr := make(chan struct{}), make(chan error, 1)
	go func() {
		err := work(working)
		workErr <- err
		if err != nil {
			stopWaiting(abortError{err})
			return
		}
		close(ready)
		<-working.Done()
		stopWaiting(ctx.Err())
	}()
	_, err := m.side.round(waiting, request{root: everyRank, ready: ready})
	_, aborted := errors.AsType[abortError](context.Cause(waiting))
	stopWork()
	own := <-workErr
	switch {
	case err == nil && own == nil:
		return nil
	case own != nil && (aborted || err == nil || ctx.Err() != nil):
		err = own
	case ctx.Err() != nil:
		err = fault.Explain(ctx.Err(), "wait for the other ranks to finish: %v", ctx.Err())
	}
	return m.end(err)
}

// An abortError, as the cause that ends a round's context, has the round abort the meeting.
type abortError struct{ error }

// abortIfAsked reports whether an abortError has ended ctx.
func abortIfAsked(ctx context.Context, s side) bool {
	cause, asked := errors.AsType[abortError](context.Cause(ctx))
	if asked {
		s.abort(cause.Error())
	}
	return asked
}

// Abort is Close that tells the other ranks why this one gives up.
func (m *Meeting) Abort(cause error) {
	if m.err == nil {
		m.side.abort(cause.Error())
	}
	_ = m.end(cause)
}

func (m *Meeting) round(ctx context.Context, r request) ([][]byte, error) {
	if m.err != nil {
		return nil, m.err
	}
	if len(r.record) > MaxRecord {
		return nil, m.end(fault.OutOfRange("record", len(r.record), MaxRecord, "a record has %d bytes, and the limit is %d", len(r.record), MaxRecord))
	}
	entries, err := m.side.round(ctx, r)
	if err != nil {
		return nil, m.end(err)
	}
	return m.recordsOf(entries), nil
}

// recordsOf also notes who is absent.
func (m *Meeting) recordsOf(entries []entry) [][]byte {
	records := make([][]byte, len(entries))
	for rank, e := range entries {
		if e.absent {
			m.absent[rank] = errors.New(plainText(e.data))
		} else {
			records[rank] = append([]byte{}, e.data...)
		}
	}
	return records
}

func (m *Meeting) end(cause error) error {
	if m.err == nil {
		m.err = cause
		m.side.close()
	}
	return cause
}

// Close leaves the meeting. The other ranks still get the results of the rounds that this one has finished.
func (m *Meeting) Close() error {
	_ = m.end(fault.Explain(fault.ErrClosed, "the meeting is closed"))
	return nil
}
