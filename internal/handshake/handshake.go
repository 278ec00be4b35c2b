// Package handshake holds what package cm and the engine share of a handshake, and do not export.
package handshake

import (
	"context"
	"strings"
)

// Magic starts whatever pureverbs puts into a handshake.
const Magic = "pvrb"

// AppendRejection appends the reason for a rejection to private data, of which room bytes fit.
func AppendRejection(b []byte, reason string, room int) []byte {
	reason = strings.ToValidUTF8(reason[:min(len(reason), room-len(b)-len(Magic)-1)], "")
	return append(append(append(b, Magic...), byte(len(reason))), reason...)
}

// ParseRejection undoes AppendRejection. ours is false if b starts with anything else.
func ParseRejection(b []byte) (reason string, ours bool) {
	const start = len(Magic) + 1
	if len(b) < start || string(b[:len(Magic)]) != Magic || int(b[start-1]) > len(b)-start {
		return "", false
	}
	return string(b[start:][:b[start-1]]), true
}

// Hooks tell the engine what happens to a cm.Conn. Either may be nil.
type Hooks struct {
	// Answered is called when Accept has done its own work, and starts to wait for the dialer.
	Answered func()
	// Ended is called when the connection ends, under its lock. It spares the engine a goroutine for each connection.
	Ended func()
}

type hooksKey struct{}

// WithHooks returns a context for cm.Conn's Connect or Accept.
func WithHooks(ctx context.Context, hooks Hooks) context.Context {
	return context.WithValue(ctx, hooksKey{}, hooks)
}

// HooksOf returns what WithHooks has put into ctx, if anything.
func HooksOf(ctx context.Context) Hooks {
	hooks, _ := ctx.Value(hooksKey{}).(Hooks)
	return hooks
}
