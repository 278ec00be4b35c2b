package transfer

import (
	"sync"
)

// An outbox holds frames until the peer's writer takes them, so that sending never blocks.
type outbox struct {
	filled chan struct{} // wakes the writer

	mu       sync.Mutex
	frames   []byte
	overflow bool // the peer asks for answers, and does not read them
}

// maxOutbox is above what the limits on calls and notifications let an honest peer cause.
const maxOutbox = 16 << 20

func (o *outbox) send(kind frameKind, m message) { o.sendFrame(kind, 0, encode(m)) }

func (o *outbox) sendFrame(kind frameKind, call uint32, body []byte) {
	o.mu.Lock()
	o.overflow = o.overflow || len(o.frames) > maxOutbox
	if !o.overflow {
		o.frames = append(appendHeader(o.frames, kind, call, len(body)), body...)
	}
	o.mu.Unlock()
	wake(o.filled)
}

// swap returns the frames, and keeps spare for the next ones.
func (o *outbox) swap(spare []byte) (frames []byte) {
	o.mu.Lock()
	defer o.mu.Unlock()
	frames, o.frames = o.frames, spare[:0]
	return frames
}

func (o *outbox) overflowed() bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.overflow
}
