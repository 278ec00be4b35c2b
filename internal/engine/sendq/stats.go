package sendq

import (
	"time"

	"github.com/pureverbs/pureverbs/work"
)

// traffic counts the staged requests of one kind of slot.
type traffic struct {
	requests, inlineBytes, localBytes uint64
	_                                 uint64 // a size of 32 bytes makes indexing a shift
}

func (t *traffic) add(r *work.Send) {
	t.requests++
	t.inlineBytes += uint64(len(r.Inline))
	for _, sge := range r.Local {
		t.localBytes += uint64(sge.Len)
	}
}

// addSized is add for a request whose Length is known.
func (t *traffic) addSized(r *work.Send, size uint32) {
	t.requests++
	if len(r.Local) > 0 {
		t.localBytes += uint64(size)
	} else {
		t.inlineBytes += uint64(size)
	}
}

// A stallClock measures the time during which any message waits for a credit. The queue's lock guards it.
type stallClock struct {
	waiters int
	since   time.Duration // after clockStart
	total   time.Duration
}

// clockStart lets the stall clock use time.Since, which reads one clock where time.Now reads two.
var clockStart = time.Now()

func (c *stallClock) begin() {
	if c.waiters == 0 {
		c.since = time.Since(clockStart)
	}
	c.waiters++
}

func (c *stallClock) end() {
	if c.waiters == 1 {
		c.total = c.read()
	}
	c.waiters--
}

func (c *stallClock) read() time.Duration {
	if c.waiters == 0 {
		return c.total
	}
	return c.total + time.Since(clockStart) - c.since
}

// Stats counts the requests that have been staged, apart from those with the modes Control and Last.
type Stats struct {
	Sends, Writes, Reads, Atomics      uint64
	BytesSent, BytesWritten, BytesRead uint64
	// CopiedBytes were inline or had the mode Copied, and ZeroCopyBytes are the others. Neither includes atomics.
	CopiedBytes, ZeroCopyBytes uint64
	// CreditStall is the time during which at least one message waited for a credit.
	CreditStall time.Duration
}

// Stats returns the present counts.
func (q *Queue) Stats() (stats Stats) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for s := range slot(slotKinds) {
		t := &q.traffic[s]
		var bytes *uint64
		switch s.op() {
		case work.OpSend, work.OpSendImm, work.OpSendInvalidate:
			stats.Sends, bytes = stats.Sends+t.requests, &stats.BytesSent
		case work.OpWrite, work.OpWriteImm:
			stats.Writes, bytes = stats.Writes+t.requests, &stats.BytesWritten
		case work.OpRead:
			stats.Reads, bytes = stats.Reads+t.requests, &stats.BytesRead
		case work.OpFetchAdd, work.OpCompareSwap, work.OpAtomicWrite:
			stats.Atomics += t.requests
			continue
		default:
			continue
		}
		*bytes += t.inlineBytes + t.localBytes
		stats.CopiedBytes += t.inlineBytes
		if Mode(s)&Copied != 0 {
			stats.CopiedBytes += t.localBytes
		} else {
			stats.ZeroCopyBytes += t.localBytes
		}
	}
	stats.CreditStall = q.stall.read()
	return stats
}
