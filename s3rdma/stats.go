package s3rdma

import (
	"errors"
	"sync/atomic"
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
	// ended without an error. A server sends for a GET, and a client for a PUT. A server counts what
	// it has moved even if the handler then fails the request.
	BytesSent, BytesReceived uint64
	// CopiedBytes is the part of those bytes that passed through a server's own buffers, and ZeroCopyBytes is the rest.
	CopiedBytes, ZeroCopyBytes uint64
	// QueueStall is how long a server's transfers have waited for their turn or for a buffer, all added up.
	QueueStall time.Duration
	// PinnedBytes is a gauge of the registered memory. For a server that is its own buffers and what
	// the program has registered in its PD, and for a client it is the Buffers.
	PinnedBytes int

	// Fallbacks counts the requests that were meant to use RDMA, but did not. A server counts one wherever it would
	// call Config.OnError. Besides those of the device and the network, the causes are:
	//
	//	On a server:
	//	not_allowed    Config.Allow returned false
	//	too_large      the object does not fit the client's buffer
	//	handler_fault  the handler reported success without moving the whole object
	//
	//	On a client:
	//	declined       the server would not use the token, and its own Stats say why
	//	token_ignored  the server knows nothing of tokens
	//	error_status   the server answered with an error such as 403, so the request went again without the token
	//	bad_reply      the server's confirmation does not fit the request
	//	buffer_busy    the body of an earlier GET into the Buffer is still open
	//
	//	On both:
	//	ineligible     a token cannot stand for the data, as Server.Handler and WithSource describe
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

// A counter is one of the numbers in Stats.
type counter int

const (
	runningTransfers counter = iota
	gets
	puts
	bytesSent
	bytesReceived
	copiedBytes
	zeroCopyBytes
	stalledNanoseconds
	counterCount
)

// A meter holds the counters of a Server or a Client. It adds each count to those of the process at once,
// because a closed server or client goes on counting fallbacks, and one without DC need never be closed.
type meter struct {
	counters          [counterCount]atomic.Uint64
	fallbacks, errors tally.Errors
}

var processMeter meter

func (m *meter) add(c counter, amount uint64) {
	m.counters[c].Add(amount)
	processMeter.counters[c].Add(amount)
}

func (m *meter) decrement(c counter) { m.add(c, ^uint64(0)) }

// addMoved counts the data of a transfer, in the direction bytesSent or bytesReceived.
func (m *meter) addMoved(direction counter, copied, zeroCopy uint64) {
	m.add(direction, copied+zeroCopy)
	m.add(copiedBytes, copied)
	m.add(zeroCopyBytes, zeroCopy)
}

func (m *meter) addFallback(reason error) {
	m.fallbacks.Add(reason)
	processMeter.fallbacks.Add(reason)
}

func (m *meter) addError(err error) {
	m.errors.Add(err)
	processMeter.errors.Add(err)
}

func (m *meter) snapshot(pinned pinnedBytes) Stats {
	load := func(c counter) uint64 { return m.counters[c].Load() }
	return Stats{
		Transfers: int(load(runningTransfers)), Gets: load(gets), Puts: load(puts),
		BytesSent: load(bytesSent), BytesReceived: load(bytesReceived), CopiedBytes: load(copiedBytes), ZeroCopyBytes: load(zeroCopyBytes),
		QueueStall: time.Duration(load(stalledNanoseconds)), PinnedBytes: int(pinned),
		Fallbacks: m.fallbacks.Snapshot(), Errors: m.errors.Snapshot(),
	}
}

type pinnedBytes int

func (p *pinnedBytes) Add(more pinnedBytes) { *p += more }

var (
	openAdapters tally.Sum[pinnedBytes, *pinnedBytes]
	verbs        = bridge.Get[uverbs.Device, uverbs.PD, uverbs.CQ, uverbs.QP]()
)

// Snapshot returns the adapter's part of openAdapters.
func (a adapter) Snapshot() pinnedBytes {
	if a.pd == nil {
		return 0
	}
	return pinnedBytes(verbs.Regions(a.pd).PinnedBytes())
}

// Stats returns the server's counters. It also works after Close.
func (s *Server) Stats() Stats { return s.meter.snapshot(s.adapter.Snapshot()) }

// Stats returns the client's counters. It also works after Close.
func (c *Client) Stats() Stats { return c.meter.snapshot(c.adapter.Snapshot()) }

// TotalStats returns the sum over all servers and clients of the process, including those that were closed.
func TotalStats() Stats { return processMeter.snapshot(openAdapters.Total()) }
