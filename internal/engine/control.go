package engine

import (
	"context"
	"errors"
	"io"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/work"
)

// A control message is an empty send with immediate if both sides have agreed on that,
// and else an empty write with immediate. The immediate holds a mark, a kind and a 16-bit value.
const (
	controlMark     = 0xf1a << 20
	controlMarkMask = 0xfff << 20
	controlKindMask = 0xf << 16

	// controlCredit lets the peer send as many more messages as the value says.
	controlCredit = 1 << 16
	// controlEnd follows the last message.
	controlEnd = 2 << 16
	// controlBye comes before a close. Its value is the number of messages received, controlEnd included.
	controlBye = 3 << 16
	// controlEscape precedes a message of the program's that looks like a control message.
	controlEscape = 4 << 16

	// controlBuffers are posted beyond the window: two credit messages and one other can be on their way.
	controlBuffers = 3
)

// ErrProtocol means that the peer sent what no correct one would.
var ErrProtocol = errors.New("the peer broke the protocol")

func protocolError(format string, args ...any) error {
	return fault.Explain(ErrProtocol, "the peer broke the protocol: "+format, args...)
}

// ErrPeerClosed means that the peer closed the connection on purpose.
var ErrPeerClosed = errors.New("the peer closed the connection")

func controlRequest(kind uint32, value uint16) work.Send {
	return work.Send{Op: work.OpWriteImm, Imm: controlMark | kind | uint32(value)}
}

// control returns a control message in the agreed form.
func (c *Conn) control(kind uint32, value uint16) work.Send {
	request := controlRequest(kind, value)
	if c.controlSends {
		request.Op = work.OpSendImm
	}
	return request
}

func (c *Conn) isControl(isWriteImm, isSendImm bool, length, imm uint32) bool {
	return (isWriteImm || isSendImm && c.controlSends) && length == 0 && imm&controlMarkMask == controlMark && !c.config.Foreign
}

// takeControl acts on wc and returns true if it is a control message. mu is held.
func (c *Conn) takeControl(wc *work.Completion) bool {
	escaped := c.escaped
	if c.escaped = false; escaped || !c.isControl(wc.Op == work.OpRecvWrite, wc.HasImm, wc.Len, wc.Imm) {
		return false
	}
	switch value := uint16(wc.Imm); wc.Imm & controlKindMask {
	case controlCredit:
		c.addCredits(uint32(value))
	case controlEnd:
		c.arrived++
		c.peerEnded = true
		c.readable.Broadcast()
	case controlBye:
		c.peerSaidBye, c.peerReceived = true, value
		c.failLocked(ErrPeerClosed)
	case controlEscape:
		c.escaped = true
	default:
		c.failLocked(protocolError("control message %#x is unknown", wc.Imm))
	}
	return true
}

func (c *Conn) addCredits(count uint32) {
	if !c.metered || count > uint32(c.peer.window-c.credits) {
		c.failLocked(protocolError("it returned %d credits, more than it was owed of its window of %d", count, c.peer.window))
		return
	}
	c.credits += int(count)
	c.wakeSender()
	c.progress.Broadcast()
}

// creditsRide reports whether the immediate of a send holds credits. A stream has no
// other use for it, and so a request and its answer need no credit messages.
func (c *Conn) creditsRide() bool { return c.metered && c.config.Protocol == ProtocolStream }

// payOwed returns the credits that the peer is owed, and counts them as returned.
func (c *Conn) payOwed() int {
	owed := c.owed
	c.unreturned, c.owed = c.unreturned-owed, 0
	return owed
}

// Credits returns how many messages the peer has room for, as of the last poll.
func (c *Conn) Credits() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.credits
}

// AwaitCredits waits for count credits, and until TrySubmit would take a message unless another goroutine is
// quicker. The peer may keep back just under half of its window, so it never ends for more than the rest.
func (c *Conn) AwaitCredits(ctx context.Context, count int) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	for !c.failing && !c.shutDown && c.metered && c.credits < count {
		if err := c.progress.Wait(ctx, c.domain, &c.mu); err != nil {
			return err
		}
	}
	defer c.wakeSender()
	return c.awaitSendable(ctx, true)
}

// returnCredits tells the peer of the messages that were released, half a window
// at a time. If the queue is full, the next completion calls it again. mu is held.
func (c *Conn) returnCredits() {
	if !c.metered || 2*c.owed < c.config.RecvDepth || c.peerEnded || c.failing || !c.hasRoom() {
		return
	}
	request := c.control(controlCredit, uint16(c.payOwed()))
	c.stage(&request, slot{}, true)
	c.ring()
}

// endOfMessages returns what a receive gets once no message is left, or nil if more may come. mu is held.
func (c *Conn) endOfMessages() error {
	if c.peerEnded && !c.closed {
		return io.EOF
	}
	if c.closed {
		return errClosed
	}
	return c.err
}
