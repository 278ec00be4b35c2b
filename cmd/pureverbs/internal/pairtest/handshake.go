package pairtest

import (
	"context"
	"errors"
	"net"
	"sync"
	"time"

	"github.com/pureverbs/pureverbs/qp"
)

// byHandshake connects as packages qp, socket and group do when they meet over TCP, and passes a message each way.
func (r *rail) byHandshake(s *stage) error {
	const size = 20_000 // several packets, within the default of qp.Config.MaxMessage
	ctx, cancel := context.WithTimeout(s.ctx, r.config.Timeout)
	defer cancel()
	config := qp.Config{Device: r.port.device, Port: r.port.number, Source: r.way.Source, QP: r.userSettings()}
	config.QP.Path.PKey = r.way.PKey
	var conn *qp.Conn
	err := s.tunnel(func(stream net.Conn) (err error) {
		if conn, err = qp.Handshake(ctx, stream, config); err != nil {
			return causedError{CauseHandshake, err}
		}
		return nil
	})
	if conn != nil {
		s.closeLater(conn)
	}
	if s.ctx.Err() != nil {
		return context.Cause(s.ctx)
	}
	if err != nil {
		return err
	}
	own, theirs, got := make([]byte, size), make([]byte, size), make([]byte, size)
	s.nextPatterns(own, theirs)
	err = conn.Send(ctx, own)
	if err == nil {
		_, err = conn.Recv(ctx, got)
	}
	if err != nil {
		return errors.Join(context.Cause(s.ctx), causedError{CauseHandshake, err})
	}
	if at := mismatch(got, theirs); at >= 0 {
		return failf(CauseCorrupt, "byte %d of a message of %d bytes is %#02x, and should be %#02x", at, size, got[at], theirs[at])
	}
	r.result.Checked += 2 * size
	return nil
}

// A chunk is what has entered one end of a tunnel since the last chunk.
type chunk struct {
	Data []byte `json:"data,omitempty"`
	Done bool   `json:"done,omitempty"`
}

// tunnel gives use a stream to its counterpart at the peer, and returns once both have returned.
// The bytes travel as values of the stage, so a failure in the stream's protocol leaves the hosts in step.
func (s *stage) tunnel(use func(net.Conn) error) error {
	const turn = 2 * time.Millisecond
	inner, outer := net.Pipe()
	var (
		user    sync.WaitGroup
		outcome = make(chan error, 1)
	)
	user.Go(func() { outcome <- use(inner) })
	defer user.Wait()
	defer outer.Close()

	var own chunk
	for buffer, arrived := make([]byte, 64<<10), []byte(nil); ; {
		// A pipe fails only by these deadlines, which end a turn.
		if len(arrived) > 0 {
			_ = outer.SetWriteDeadline(time.Now().Add(turn))
			n, _ := outer.Write(arrived)
			arrived = arrived[n:]
		}
		_ = outer.SetReadDeadline(time.Now().Add(turn))
		n, _ := outer.Read(buffer)
		own.Data = buffer[:n]
		select {
		case err := <-outcome:
			if err != nil {
				return err
			}
			own.Done = true
		default:
		}
		theirs, err := swap(s, own)
		if err != nil || own.Done && theirs.Done {
			return err
		}
		arrived = append(arrived, theirs.Data...)
	}
}
