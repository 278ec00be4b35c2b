package s3rdma

import (
	"errors"
	"sync"
	"time"

	"github.com/pureverbs/pureverbs/internal/bridge"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/tally"
	"github.com/pureverbs/pureverbs/uverbs"
)

// Stats is a snapshot of the counters of a Server, of a Client or of the process. Counters only grow,
// except for the gauges. The keys of the maps are short, fixed names of causes, such as "too_large".
//
// A Client counts only the requests that go through a Transport, since it sees no others.
type Stats struct {
	_ struct{}

	// Transfers is a gauge of a server's transfers in progress, of which there are at most Config.MaxTransfers.
	Transfers int

	// Gets and Puts count the requests whose data went by RDMA. A Writer that closes
	// without an error counts as a GET, and a Reader that is read to its end as a PUT.
	Gets, Puts uint64
	// BytesSent and BytesReceived count the data that left and reached this side by RDMA, in transfers that
	// ended without an error. A server sends for a GET, and a client for a PUT.
	BytesSent, BytesReceived uint64
	// CopiedBytes is the part of those bytes that passed through a server's own buffers, and ZeroCopyBytes is the rest.
	CopiedBytes, ZeroCopyBytes uint64
	// QueueStall is how long a server's transfers have waited for their turn or for a buffer, all added up.
	QueueStall time.Duration
	// PinnedBytes is a gauge of the registered memory: a server's own buffers and what the program has registered in its PD, or a client's Buffers.
	PinnedBytes int

	// Fallbacks counts the requests that were meant to use RDMA, but whose data had to go as an HTTP body.
	// A server's has one for each call that Config.OnError would get.
	Fallbacks map[string]uint64
	// Errors counts a server's transfers that failed, and a client's requests with a token that got
	// no response. A transfer of Handler that fails counts here and in Fallbacks.
	Errors map[string]uint64
}

// These name the causes in Stats.Fallbacks that no sentinel of package uverbs describes.
var (
	errNotAllowed   = tally.NewError("not_allowed", "Config.Allow refuses the client")
	errIneligible   = tally.NewError("ineligible", "the request or its response cannot be expressed with a token")
	errHandlerFault = tally.NewError("handler_fault", "the handler did not move the whole object")
	errTooLarge     = errors.Join(tally.NewError("too_large", "the object is larger than the buffer"), fault.ErrInvalid)
	errBufferBusy   = tally.NewError("buffer_busy", "the body of an earlier GET into the buffer is still open")
	errDeclined     = tally.NewError("declined", "the server declined the token")
	errIgnored      = tally.NewError("token_ignored", "the server ignored the token")
	errErrorStatus  = tally.NewError("error_status", "the server answered the request with a token by an error")
	errBadReply     = tally.NewError("bad_reply", "the server's confirmation does not fit the request")
)

// counts is Stats with the method that a sum needs.
type counts Stats

func (c *counts) Add(more counts) {
	c.Transfers += more.Transfers
	c.Gets += more.Gets
	c.Puts += more.Puts
	c.BytesSent += more.BytesSent
	c.BytesReceived += more.BytesReceived
	c.CopiedBytes += more.CopiedBytes
	c.ZeroCopyBytes += more.ZeroCopyBytes
	c.QueueStall += more.QueueStall
	c.PinnedBytes += more.PinnedBytes
	c.Fallbacks = tally.Merge(c.Fallbacks, more.Fallbacks)
	c.Errors = tally.Merge(c.Errors, more.Errors)
}

// A meter holds the counters of a Server or a Client. It adds each count to those of the process at once,
// because a closed server or client goes on counting fallbacks, and one without DC need never be closed.
type meter struct {
	mu     sync.Mutex
	counts counts
}

var (
	processMeter meter
	openAdapters tally.Sum[counts, *counts] // for their pinned memory
)

func (m *meter) add(more counts) {
	for _, to := range [...]*meter{m, &processMeter} {
		to.mu.Lock()
		to.counts.Add(more)
		to.mu.Unlock()
	}
}

func (m *meter) addFallback(reason error) {
	m.add(counts{Fallbacks: map[string]uint64{tally.Cause(reason): 1}})
}

func (m *meter) addError(err error) { m.add(counts{Errors: map[string]uint64{tally.Cause(err): 1}}) }

// plus returns the sum of the meter and of gauges, which has no maps.
func (m *meter) plus(gauges counts) Stats {
	m.mu.Lock()
	defer m.mu.Unlock()
	gauges.Add(m.counts)
	return Stats(gauges)
}

var verbs = bridge.Get[uverbs.Device, uverbs.PD, uverbs.CQ, uverbs.QP]()

// Snapshot returns the adapter's pinned memory.
func (a adapter) Snapshot() counts {
	if a.pd == nil {
		return counts{}
	}
	return counts{PinnedBytes: verbs.Regions(a.pd).PinnedBytes()}
}

// Stats returns the server's counters. It also works after Close.
func (s *Server) Stats() Stats { return s.meter.plus(s.adapter.Snapshot()) }

// Stats returns the client's counters. It also works after Close.
func (c *Client) Stats() Stats { return c.meter.plus(c.adapter.Snapshot()) }

// TotalStats returns the sum over all servers and clients of the process, including those that were closed.
func TotalStats() Stats {
	pinned, _ := openAdapters.Total()
	return processMeter.plus(pinned)
}
