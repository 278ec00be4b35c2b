// Package tally has what the Stats of the public packages share: counts of errors
// by cause, and sums over objects that come and go.
package tally

import (
	"context"
	"errors"
	"io"
	"maps"
	"net"
	"os"
	"sync"
	"syscall"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/work"
)

// Errors counts errors by their Cause. The zero value is ready for concurrent use.
type Errors struct {
	mu     sync.Mutex
	counts map[string]uint64
}

// Add counts err, unless it is nil.
func (e *Errors) Add(err error) {
	if err == nil {
		return
	}
	cause := Cause(err)
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.counts == nil {
		e.counts = map[string]uint64{}
	}
	e.counts[cause]++
}

// Snapshot returns a copy of the counts, which is nil if there are none.
func (e *Errors) Snapshot() map[string]uint64 {
	e.mu.Lock()
	defer e.mu.Unlock()
	return maps.Clone(e.counts)
}

// Merge adds the counts of more to sum, which may be nil, and returns the result.
func Merge(sum, more map[string]uint64) map[string]uint64 {
	if sum == nil {
		return maps.Clone(more)
	}
	for cause, count := range more {
		sum[cause] += count
	}
	return sum
}

type sentinel struct{ cause, text string }

func (s *sentinel) Error() string { return s.text }

// NewError is errors.New for a sentinel that is counted under a cause of its own.
func NewError(cause, text string) error { return &sentinel{cause, text} }

type caused struct {
	error
	cause *sentinel
}

func (c caused) Unwrap() []error { return []error{c.error, c.cause} }

// WithDefaultCause returns err with the same text, but counted under the given cause unless it has a known one. It returns nil for nil.
func WithDefaultCause(cause string, err error) error {
	if err == nil || Cause(err) != otherCause {
		return err
	}
	return caused{err, &sentinel{cause: cause}}
}

const otherCause = "other"

// causes has the more specific errors first. Users keep the names in dashboards, so they never change.
var causes = []struct {
	err  error
	name string
}{
	{fault.ErrDeviceLost, "device_lost"},
	{work.StatusRetryExceeded, "retry_exceeded"},
	{work.StatusRNRRetryExceeded, "rnr_retry_exceeded"},
	{work.StatusRemoteAccess, "remote_access"},
	{work.StatusLocalProtection, "local_protection"},
	{work.StatusBadResponse, "bad_response"},
	{fault.ErrOverrun, "cq_overrun"},
	{fault.ErrMemlock, "memlock"},
	{fault.ErrNoDevice, "no_device"},
	{fault.ErrRejected, "rejected"},
	{syscall.ECONNREFUSED, "refused"},
	{syscall.EHOSTUNREACH, "unreachable"},
	{syscall.ENETUNREACH, "unreachable"},
	{errors.ErrUnsupported, "unsupported"},
	{fault.ErrInvalid, "invalid"},
	{fault.ErrQueueFull, "queue_full"},
	{context.DeadlineExceeded, "timeout"},
	{os.ErrDeadlineExceeded, "timeout"},
	{syscall.ETIMEDOUT, "timeout"},
	{context.Canceled, "canceled"},
	{syscall.ECONNRESET, "peer_closed"},
	{syscall.EPIPE, "peer_closed"},
	{io.ErrUnexpectedEOF, "peer_closed"},
	{io.EOF, "peer_closed"},
	{io.ErrShortBuffer, "short_buffer"},
	{fault.ErrClosed, "closed"},
	{net.ErrClosed, "closed"},
}

// Cause names the kind of an error in lower-case words joined by underscores.
// The names are a fixed set and hold no text of a peer, so they are safe as the labels of metrics.
func Cause(err error) string {
	if own, is := errors.AsType[*sentinel](err); is {
		return own.cause
	}
	for _, cause := range causes {
		if errors.Is(err, cause.err) {
			return cause.name
		}
	}
	if _, is := errors.AsType[work.Status](err); is {
		return "device_error"
	}
	return otherCause
}
