package launcher

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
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

// A side is the hub's or a spoke's part in a meeting.
type side interface {
	round(ctx context.Context, root int, record []byte, patience time.Duration) ([]entry, error)
	// hubAddr returns the address at which this rank reaches the hub's host.
	hubAddr() netip.Addr
	close()
}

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
	for rank, record := range m.recordsOf(opening) {
		switch host := &m.hosts[rank]; {
		case record == nil:
		case len(record) == 0:
			*host = side.hubAddr()
		case host.UnmarshalBinary(record) != nil:
			side.close()
			return nil, fmt.Errorf("the hub: %w", errProtocol)
		case host.IsLinkLocalUnicast():
			*host = host.WithZone(side.hubAddr().Zone())
		}
	}
	return m, nil
}

// Job returns the job, with the Meeting and the ID that some launchers reveal only when asked.
func (m *Meeting) Job() Job { return m.job }

// Host returns the IP address at which this rank reaches another, which must listen on the wildcard address.
// It is the zero Addr for a rank that never came.
func (m *Meeting) Host(rank int) netip.Addr { return m.hosts[rank] }

// Absent returns the ranks without which a tolerant meeting goes on, each with the reason.
func (m *Meeting) Absent() map[int]error { return maps.Clone(m.absent) }

// Exchange gives every rank the records of all, indexed by rank. An absent rank's record is nil, and no other is.
// If patience is positive, the hub gives up on the ranks whose records have not come that long after its own call.
func (m *Meeting) Exchange(ctx context.Context, record []byte, patience time.Duration) ([][]byte, error) {
	return m.round(ctx, everyRank, record, patience)
}

// Gather is Exchange in which only root gets the contents. At the other ranks, the records of those present are empty.
func (m *Meeting) Gather(ctx context.Context, root int, record []byte, patience time.Duration) ([][]byte, error) {
	if root < 0 || root >= m.job.Size {
		return nil, fault.Invalid("the root is %d, but the job has the ranks 0 to %d", root, m.job.Size-1)
	}
	return m.round(ctx, root, record, patience)
}

func (m *Meeting) round(ctx context.Context, root int, record []byte, patience time.Duration) ([][]byte, error) {
	if m.err != nil {
		return nil, m.err
	}
	if len(record) > MaxRecord {
		return nil, m.end(fault.OutOfRange("record", len(record), MaxRecord, "a record has %d bytes, and the limit is %d", len(record), MaxRecord))
	}
	entries, err := m.side.round(ctx, root, record, patience)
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
