package provider

import (
	"errors"

	"github.com/pureverbs/pureverbs/internal/fault"
)

// ErrBroken means that a queue's ring is gone or holds nonsense.
var ErrBroken = errors.New("queue is broken")

// Corrupt returns the error for a ring whose content no device would write.
func Corrupt(what string, value uint64) error {
	return fault.Explain(ErrBroken, "the ring is corrupt: %s (%#x); something overwrote it or the driver is at fault, so close the queue", what, value)
}

// The errors of a full queue are made once, because programs wait for room by retrying.
var (
	errSendQueueFull = fault.Explain(fault.ErrQueueFull,
		"the send queue is full; poll its CQ, since only polled completions make room, or raise SendDepth")
	errRecvQueueFull = fault.Explain(fault.ErrQueueFull,
		"the receive queue is full; poll its CQ, since only polled completions make room, or raise RecvDepth")
	errSRQFull = fault.Explain(fault.ErrQueueFull,
		"the shared receive queue is full; poll for its completions, which make room, or raise its Depth")
)
