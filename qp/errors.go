package qp

import (
	"errors"
	"fmt"
	"io"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/uverbs"
)

// The errors of this package match these sentinels, the sentinels of package uverbs, or the statuses of package work.
var (
	// ErrPeerClosed means that the peer called Close. A connection that uses DirectRecv or comes from Prepare cannot be told
	// that, and gets the error that a dead peer would cause.
	ErrPeerClosed = session.ErrPeerClosed
	// ErrInterrupted means that the connection ended because another call was canceled while the device was using that call's
	// memory.
	ErrInterrupted = session.ErrInterrupted
	// ErrMayComplete accompanies a context's error if the operation had been posted, and the call only stopped waiting for it.
	// The connection stays up, and the message, write or atomic may still take effect at the peer.
	ErrMayComplete = session.ErrMayComplete
	// ErrProtocol means that the peer is not a matching pureverbs program, or sent something that no correct program would.
	ErrProtocol = session.ErrProtocol
)

// A RejectError is the peer's refusal of a connection. It matches uverbs.ErrRejected.
type RejectError struct {
	// Reason is the text of the error that the peer's accept hook returned, or of the error that kept the peer from creating
	// its end of the connection.
	Reason string

	text string
}

// Error says which call was rejected, and quotes the reason.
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
	c.meter.failed(err)
	return fmt.Errorf("%s: %w", op, err)
}

// concludeHandshake turns the outcome of a handshake with config into that of the public call.
func concludeHandshake(conn *session.Conn, err error, config *Config) (*Conn, error) {
	if err == nil {
		return newConn(conn, config.totals()), nil
	}
	config.totals().handshakeFailed(err)
	if rejected, is := errors.AsType[*session.RejectError](err); is {
		return nil, &RejectError{Reason: rejected.Reason, text: err.Error()}
	}
	return nil, err
}
