package session

import (
	"errors"
	"fmt"

	"github.com/pureverbs/pureverbs/internal/engine/bufpool"
	"github.com/pureverbs/pureverbs/internal/engine/sendq"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/tally"
)

var (
	// ErrInterrupted means that the connection ended because a posted operation was cancelled.
	ErrInterrupted = tally.NewError("interrupted", "a posted operation was cancelled")
	// ErrMayComplete means that only the wait for an operation was given up.
	ErrMayComplete = errors.New("the operation may still take effect")
)

// A call holds the requests that a caller is waiting for, and their memory. The slice into which a successful read is
// copied is passed as a separate argument, because storing it here would make it escape to the heap.
type call struct {
	pending     sendq.Pending
	lendsMemory bool            // whether the requests name the caller's own memory
	buffer      *bufpool.Buffer // or nil
}

// conclude ends a call after a wait, which has returned err.
func (c *Conn) conclude(call *call, target []byte, err error) error {
	if !call.pending.IsOver() {
		return c.giveUp(call, target, err)
	}
	return call.end(target, err)
}

// end finishes a call whose memory the device is not using. After a success it copies the buffer to target.
func (call *call) end(target []byte, err error) error {
	if call.buffer != nil {
		if err == nil {
			copy(target, call.buffer.Bytes)
		}
		call.buffer.Release()
	}
	return err
}

// giveUp ends a call whose context has ended before its requests. If the device is using the caller's own memory, giveUp
// has to end the connection to get that memory back.
func (c *Conn) giveUp(call *call, target []byte, cancelled error) error {
	last, whole := c.queue.Withdraw(call.pending)
	if last == 0 {
		return call.end(target, cancelled)
	}
	c.attachment.Poller().Flush()
	known, err := c.queue.Outcome(last)
	switch {
	case known && (whole || err != nil):
		return call.end(target, err)
	case known:
		return call.end(target, fmt.Errorf("%w after the first requests had succeeded", cancelled))
	case !call.lendsMemory:
		if call.buffer != nil {
			c.queue.Notify(last, call.buffer)
		}
		return fmt.Errorf("%w; %w", cancelled, ErrMayComplete)
	}
	c.Fail(interrupted(cancelled))
	<-c.done
	if _, err := c.queue.Outcome(last); err == nil && whole {
		return nil
	}
	return endedByCancel(cancelled)
}

func endedByCancel(cancelled error) error {
	return fmt.Errorf("%w while the device had the buffer, which ended the connection", cancelled)
}

func interrupted(cancelled error) error {
	// The context's error is not wrapped, because this error goes to other callers, whose contexts have not ended.
	return fault.Explain(ErrInterrupted, "an operation was given up while the device had its buffers (%v), which ends the connection", cancelled)
}
