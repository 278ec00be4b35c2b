package transfer

import (
	"errors"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/fault"
)

// Errors of this package match one of these under errors.Is, or one of package uverbs, where that applies.
var (
	// ErrPeerGone means that the peer has closed, died, or stopped answering. Dial it again.
	ErrPeerGone = errors.New("the peer is gone")
	// ErrNoRail means that no rail reaches the peer. The error says why for each, and the engine keeps trying them.
	ErrNoRail = errors.New("no rail reaches the peer")
	// ErrNoSegment means that the peer has no segment of that name, or that a segment of either side was closed.
	ErrNoSegment = errors.New("no such segment")
	// ErrRefused means that the peer does not allow this side to open a segment, or that its device refused a request.
	ErrRefused = errors.New("refused by the peer")
	// ErrCanceled is the outcome of a batch that Cancel has stopped.
	ErrCanceled = errors.New("the batch was canceled")
	// ErrProtocol means that the other side is no Engine, or has broken the protocol. It is qp.ErrProtocol.
	ErrProtocol = session.ErrProtocol
)

var errEngineClosed = fault.Explain(fault.ErrClosed, "the transfer engine is closed")

func protocolError(format string, args ...any) error {
	return fault.Explain(ErrProtocol, "the peer broke the transfer protocol: "+format, args...)
}

func segmentClosed(name string) error {
	return fault.Explain(ErrNoSegment, "the local segment %q was closed", name)
}

func segmentRevoked(name string) error {
	return fault.Explain(ErrNoSegment, "the peer has closed its segment %q; open it again if the peer has registered another", name)
}
