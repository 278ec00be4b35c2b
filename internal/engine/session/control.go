package session

import (
	"io"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/tally"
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
	// controlBye announces a close. Its value is the number of messages that the sender has received, including controlEnd.
	controlBye = 3 << 16
	// controlEscape precedes a message of the program's that looks like a control message.
	controlEscape = 4 << 16

	// controlBuffers is the number of receive buffers that are posted in addition to the window. At most two credit messages
	// and one other control message can be in flight.
	controlBuffers = 3
)

// ErrProtocol means that the peer sent what no correct one would.
var ErrProtocol = tally.NewError("protocol", "the peer broke the protocol")

func protocolError(format string, args ...any) error {
	return fault.Explain(ErrProtocol, "the peer broke the protocol: "+format, args...)
}

// ErrPeerClosed means that the peer closed the connection on purpose.
var ErrPeerClosed = tally.NewError("peer_closed", "the peer closed the connection")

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

// escape implements sendq.Terms.Escape.
func (c *Conn) escape(op work.Op, imm uint32) (escapeOp work.Op, escapeImm uint32, needed bool) {
	request := c.control(controlEscape, 0)
	return request.Op, request.Imm, c.isControl(op == work.OpWriteImm, op == work.OpSendImm, 0, imm)
}

// controlKind reports whether wc is a control message, and returns its kind. Only the sink calls it.
func (c *Conn) controlKind(wc *work.Completion) (kind uint32, isControl bool) {
	escaped := c.escaped
	c.escaped = false
	return wc.Imm & controlKindMask, wc.Len == 0 && !escaped && c.isControl(wc.Op == work.OpRecvWrite, wc.HasImm, 0, wc.Imm)
}

// takeControl acts on a control message. The caller has already reposted the message's buffer.
func (c *Conn) takeControl(kind, imm uint32) {
	switch kind {
	case controlCredit:
		c.addCredits(uint32(uint16(imm)))
	case controlEnd:
		c.takeEnd()
	case controlBye:
		c.mu.Lock()
		defer c.mu.Unlock()
		c.goodbye = &goodbye{received: uint16(imm)}
		c.fail(ErrPeerClosed)
	case controlEscape:
		c.escaped = true
	default:
		c.Fail(protocolError("control message %#x is unknown", imm))
	}
}

// A goodbye is the peer's announcement that it is closing the connection.
type goodbye struct {
	received uint16 // how many of this side's messages the peer has, including controlEnd
}

func (c *Conn) takeEnd() {
	c.mu.Lock()
	first, handler := !c.peerEnded, c.handler
	c.peerEnded = true
	c.arrived++
	c.readable.Broadcast()
	c.offerToDomain()
	c.mu.Unlock()
	if first && handler != nil {
		handler.Ended(c, io.EOF)
	}
}
