package transfer

import (
	"errors"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/tally"
)

// Besides these, errors match the sentinels of package uverbs and the statuses of package work.
var (
	// ErrPeerGone means that the peer has closed, died, or stopped answering. Dial it again.
	ErrPeerGone = tally.NewError("peer_gone", "the peer is gone")
	// ErrPeerClosed accompanies ErrPeerGone if the peer ended the connection itself, as its Close does. It is qp.ErrPeerClosed.
	ErrPeerClosed = session.ErrPeerClosed
	// ErrNoRail means that no rail reaches the peer. The error gives each rail's reason. The
	// engine keeps trying to reconnect the rails of a connected peer, so a later batch can succeed.
	ErrNoRail = tally.NewError("no_rail", "no rail reaches the peer")
	// ErrNoSegment means that the peer has no segment of that name, or that a segment of either side was closed.
	ErrNoSegment = tally.NewError("no_segment", "no such segment")
	// ErrRefused means that the peer does not allow this side to open a segment, that the
	// segment lacks the right that a request needs, or that the peer's device refused a request.
	ErrRefused = tally.NewError("denied", "refused by the peer")
	// ErrCanceled is the outcome of a batch that Cancel has stopped.
	ErrCanceled = tally.NewError("canceled", "the batch was canceled")
	// ErrProtocol means that the other side is not an Engine, or has broken the protocol. It is qp.ErrProtocol.
	ErrProtocol = session.ErrProtocol
)

var (
	errEngineClosed = fault.Explain(fault.ErrClosed, "the transfer engine is closed")
	errPortDown     = tally.NewError("port_down", "a port is down")
)

// portDown has the failure of a rail counted as that of its port, unless the whole device is lost.
func portDown(cause error) error {
	if errors.Is(cause, fault.ErrDeviceLost) {
		return cause
	}
	return fault.Explain(errors.Join(errPortDown, cause), "%v", cause)
}

func protocolError(format string, args ...any) error {
	return fault.Explain(ErrProtocol, "the peer broke the transfer protocol: "+format, args...)
}

func segmentClosed(name string) error {
	return fault.Explain(ErrNoSegment, "the local segment %q was closed", name)
}

func segmentRevoked(name string) error {
	return fault.Explain(ErrNoSegment, "the peer has closed its segment %q; open it again if the peer has registered another", name)
}
