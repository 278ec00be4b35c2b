package group

import (
	"fmt"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/mesh"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A MemberError says which member made a call fail. Find it with errors.As. Its fields are
//
//	Rank int   // of the member
//	Err  error // what happened to it
type MemberError = mesh.MemberError

// ErrLeft and ErrPeerClosed are the causes in a MemberError for a member that has not failed.
// Other errors match the sentinels of package uverbs and the statuses of package work.
var (
	// ErrLeft means that the member closed its Group, or was removed, when a call still needed it.
	ErrLeft = mesh.ErrLeft
	// ErrPeerClosed means that the member closed its end of a link or a multicast.
	ErrPeerClosed = session.ErrPeerClosed
)

var errClosed = fault.Explain(uverbs.ErrClosed, "the group is closed")

func wrap(err error, format string, args ...any) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", fmt.Sprintf(format, args...), err)
}

// callError is wrap for the result of a public call, which it also counts.
func (g *Group) callError(err error, format string, args ...any) error {
	if err == nil {
		return nil
	}
	g.mesh.CountError(err)
	return wrap(err, format, args...)
}

func joinError(err error, format string, args ...any) error {
	mesh.CountFailedJoin(err)
	return wrap(err, format, args...)
}
