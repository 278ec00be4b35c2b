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

type answeredKey struct{}

// OnAnswer returns a context for cm.Conn.Accept, which calls answered when it has done its own work and starts to wait for the dialer.
func OnAnswer(ctx context.Context, answered func()) context.Context {
	return context.WithValue(ctx, answeredKey{}, answered)
}

// Answered calls the function that OnAnswer put into ctx, if any.
func Answered(ctx context.Context) {
	if answered, set := ctx.Value(answeredKey{}).(func()); set {
		answered()
	}
}
