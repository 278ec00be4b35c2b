package socket

import (
	"context"
	"errors"
	"fmt"
	"net"
	"syscall"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/uverbs"
)

// The errors of this package match these sentinels, or those of packages net, os and uverbs.
var (
	// ErrNoRoom means that a Sender cannot take a message now, but will be able to later. It is not a failure. It matches
	// uverbs.ErrQueueFull.
	ErrNoRoom = fault.Explain(uverbs.ErrQueueFull, "no room now: wait for earlier messages to complete")
	// ErrProtocol means that the peer is not a matching program, or sent something that no correct program would.
	ErrProtocol = session.ErrProtocol
)

func protocolError(format string, args ...any) error {
	return fault.Explain(ErrProtocol, "the peer broke the protocol: "+format, args...)
}

func lostBytes(count int, cause error) error {
	return fmt.Errorf("the peer has not acknowledged the last %d bytes, and may not get them: %w", count, cause)
}

var errNotASend = protocolError("it sent a write with immediate in place of a message")

// An aliased error also matches the one that TCP would have given.
type aliased struct {
	error
	alias error
}

func (e aliased) Unwrap() []error { return []error{e.error, e.alias} }

// A timeoutError has a Timeout method, because net.OpError.Timeout asks only the error directly inside it.
type timeoutError struct{ error }

func (e timeoutError) Unwrap() error { return e.error }
func (timeoutError) Timeout() bool   { return true }

// setupError reports a failed dial or listen.
func setupError(op, network string, err error) error {
	if _, is := err.(*net.OpError); is { //nolint:errorlint // only the outermost counts
		return err
	}
	if errors.Is(err, context.DeadlineExceeded) || errors.Is(err, syscall.ETIMEDOUT) {
		err = timeoutError{err}
	}
	return &net.OpError{Op: op, Net: network, Err: err}
}
