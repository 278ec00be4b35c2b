package qp

import (
	"errors"
	"fmt"
	"io"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/uverbs"
)

// Besides these, errors match the sentinels of package uverbs and the statuses of package work.
var (
	// ErrPeerClosed means that the peer called Close. A side with DirectRecv or from
	// Prepare is not told so, and gets the error that a dead peer would cause.
	ErrPeerClosed = session.ErrPeerClosed
	// ErrInterrupted means that the connection ended because another call was cancelled while the device had its memory.
	ErrInterrupted = session.ErrInterrupted
	// ErrMayComplete accompanies a context's error if the operation was posted, and only the wait for it
	// was given up. The connection goes on, and the message, write or atomic may still take effect at the peer.
	ErrMayComplete = session.ErrMayComplete
	// ErrProtocol means that the peer is not a matching pureverbs program, or sent what none would.
	ErrProtocol = session.ErrProtocol
)

// A RejectError is the peer's refusal of a connection. It matches uverbs.ErrRejected.
type RejectError struct {
	// Reason is the text of the error that the peer's accept hook returned, or of
	// the one that kept the peer from making its end.
	Reason string

	text string
}

// Error returns the whole story, with the reason quoted.
func (e *RejectError) Error() string {
	if e.text == "" {
		return (&session.RejectError{Reason: e.Reason}).Error()
	}
	return e.text
}

// Unwrap returns uverbs.ErrRejected.
func (*RejectError) Unwrap() error { return uverbs.ErrRejected }

// named counts an error of a call, and puts the name of the operation before it.
func (c *Conn) named(op string, err error) error {
	if err == nil {
		return nil
	}
	return c.failed(op, err)
}

// failed returns io.EOF bare, because callers compare it with ==.
func (c *Conn) failed(op string, err error) error {
	if err == io.EOF {
		return err
	}
	c.errors.Add(err)
	return fmt.Errorf("%s: %w", op, err)
}

// concludeHandshake turns the outcome of a handshake with config into that of the public call.
func concludeHandshake(conn *session.Conn, err error, config *Config) (*Conn, error) {
	if err == nil {
		return newConn(conn, config.totals()), nil
	}
	config.totals().failedHandshakes.Add(err)
	if rejected, is := errors.AsType[*session.RejectError](err); is {
		return nil, &RejectError{Reason: rejected.Reason, text: err.Error()}
	}
	return nil, err
}
