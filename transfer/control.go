package transfer

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"slices"
	"time"

	"github.com/pureverbs/pureverbs/internal/fault"
)

const (
	minTimeout      = time.Second
	pingsPerTimeout = 4
	// lingerTime is how long a control connection outlives its peer, for the last frames to cross.
	lingerTime = time.Second
)

// write sends the frames in the outbox, and pings, until the peer has ended.
func (p *Peer) write() {
	timeout := minTimeout // the shorter of the two sides', once the peer's is known
	ticker := time.NewTicker(timeout / pingsPerTimeout)
	defer ticker.Stop()
	var frames []byte
	for ended := false; !ended; {
		select {
		case <-p.out.filled:
		case <-ticker.C:
			p.out.send(kindPing, nil)
			p.checkProgress()
		case <-p.ctx.Done():
			ended = true
		}
		if shorter := max(min(time.Duration(p.theirTimeout.Load()), p.engine.config.Timeout), minTimeout); shorter != timeout {
			timeout = shorter
			ticker.Reset(timeout / pingsPerTimeout)
		}
		frames = p.out.swap(frames)
		if len(frames) == 0 {
			continue
		}
		_ = p.conn.SetWriteDeadline(time.Now().Add(p.engine.config.Timeout)) // Write reports a closed connection
		if _, err := p.conn.Write(frames); err != nil {
			// The reader may yet find receipts, and the peer's reason.
			select {
			case <-time.After(lingerTime):
				p.end(p.gone(err))
			case <-p.ctx.Done():
			}
			return
		}
	}
}

// read handles the peer's frames until its goodbye or an error. It never waits for anything but the connection.
func (p *Peer) read() error {
	in := frameReader{from: bufio.NewReader(p.conn)}
	for first := true; ; first = false {
		_ = p.conn.SetReadDeadline(time.Now().Add(p.engine.config.Timeout)) // a closed connection may still have frames buffered
		kind, call, body, err := in.next(first)
		switch {
		case errors.Is(err, ErrProtocol):
			return err
		case err != nil:
			return p.gone(err)
		case kind == kindGoodbye:
			return p.takeGoodbye(body)
		case first && kind != kindPorts:
			return protocolError("it began with frame %d, and not with its ports", kind)
		case p.out.overflowed():
			return protocolError("it has left %d bytes unread", maxOutbox)
		case p.ctx.Err() == nil || kind == kindReceipt:
			if err := p.handle(kind, call, body); err != nil {
				return err
			}
		}
	}
}

type frameReader struct {
	from   io.Reader
	buffer []byte
}

// next returns a frame, whose body is valid until the next call.
func (r *frameReader) next(first bool) (kind frameKind, call uint32, body []byte, err error) {
	if first {
		if err := r.fill(preambleSize); err != nil {
			return 0, 0, nil, err
		}
		if err := checkPreamble(r.buffer); err != nil {
			return 0, 0, nil, err
		}
	}
	if err := r.fill(headerSize); err != nil {
		return 0, 0, nil, err
	}
	kind, call = frameKind(r.buffer[0]), binary.BigEndian.Uint32(r.buffer[1:])
	length := binary.BigEndian.Uint32(r.buffer[5:])
	if length > maxBody {
		return 0, 0, nil, protocolError("it announced a frame of %d bytes, and the limit is %d", length, maxBody)
	}
	err = r.fill(int(length))
	return kind, call, r.buffer, err
}

func (r *frameReader) fill(size int) error {
	r.buffer = slices.Grow(r.buffer[:0], size)[:size]
	_, err := io.ReadFull(r.from, r.buffer)
	return err
}

func (p *Peer) gone(cause error) error {
	switch {
	case errors.Is(cause, os.ErrDeadlineExceeded):
		return fault.Explain(ErrPeerGone, "the peer is gone: its control connection was silent for %v", p.engine.config.Timeout)
	case errors.Is(cause, io.EOF), errors.Is(cause, io.ErrUnexpectedEOF):
		return fault.Explain(ErrPeerGone, "the peer is gone: its control connection ended without a goodbye, as when a process dies")
	}
	return fault.Explain(errors.Join(ErrPeerGone, cause), "the peer is gone: %v", cause)
}

func (p *Peer) takeGoodbye(body []byte) error {
	var m goodbyeMessage
	if err := decode(body, &m); err != nil {
		return err
	}
	p.leftIdle = m.idle
	return fault.Explain(errors.Join(ErrPeerGone, ErrPeerClosed), "the peer has closed the connection, saying %q", m.reason)
}

func (p *Peer) handle(kind frameKind, call uint32, body []byte) error {
	switch kind {
	case kindPorts:
		return p.takePorts(body)
	case kindPing:
		return nil
	case kindKeys:
		return p.takeKeys(body)
	case kindNotify:
		return p.takeNotification(body)
	case kindReceipt:
		return p.takeReceipt(body)
	case kindReply:
		return p.takeReply(call, body)
	case kindConnect:
		var m connectMessage
		if err := decode(body, &m); err != nil || int(m.port) >= len(p.engine.ports) {
			return protocolError("its request for a link is malformed, or names no port")
		}
		return p.serve(call, func() (message, error) { return p.accept(&m) })
	case kindRelease:
		var m releaseMessage
		if err := decode(body, &m); err != nil {
			return err
		}
		return p.serve(call, func() (message, error) { return nil, p.release(&m) })
	case kindOpen:
		return p.takeOpen(call, body)
	case kindRevoke:
		return p.takeRevoke(call, body)
	case kindPull:
		return p.takePull(call, body)
	case kindGoodbye:
	}
	return protocolError("it sent a frame of the unknown kind %d", kind)
}

// checkProgress ends a peer that still pings but leaves pulls or notifications unanswered, since it would hold up a
// batch for ever.
func (p *Peer) checkProgress() {
	limit := 4 * p.engine.config.Timeout // it may be trying its rails
	p.mu.Lock()
	stuck := p.openPulls > 0 && time.Since(p.lastProgress) > limit || p.unconfirmed.first != nil && time.Since(p.awaitingSince) > limit
	p.mu.Unlock()
	if stuck {
		p.end(fault.Explain(ErrPeerGone, "the peer is gone: it has not taken a write or a notification for %v", limit))
	}
}
