package engine

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"

	"github.com/pureverbs/pureverbs/internal/fault"
)

// A hello is what each side says of itself before the queue pairs are connected.
type hello struct {
	protocol     Protocol
	window       int // messages that may be sent ahead; 0 if no buffers are posted ahead
	maxMessage   int
	controlSends bool // whether it takes control messages that are sends
}

const (
	magic     = "pvrb"
	helloSize = 16
	// A hello names the range of versions that its sender speaks, and both use the newest that they share.
	oldestVersion, newestVersion = 1, 1
)

func (c *Conn) hello() hello {
	h := hello{protocol: c.config.Protocol, maxMessage: c.config.MaxMessage}
	h.controlSends = h.protocol != ProtocolStream // whose sends use the immediate for credits, and which never reads
	if !c.config.DirectRecv {
		h.window = c.config.RecvDepth
	}
	return h
}

// The flags of a hello.
const (
	flagControlSends = 0x01
)

func (h hello) flags() (flags byte) {
	if h.controlSends {
		flags |= flagControlSends
	}
	return flags
}

func (h hello) bytes() []byte {
	b := append([]byte(magic), oldestVersion, newestVersion, byte(h.protocol), h.flags())
	b = binary.BigEndian.AppendUint32(b, uint32(h.window))
	return binary.BigEndian.AppendUint32(b, uint32(h.maxMessage))
}

var protocolNames = map[Protocol]string{ProtocolQP: "package qp", ProtocolStream: "a stream of package socket", ProtocolGroup: "package group"}

func (p Protocol) String() string {
	if name, known := protocolNames[p]; known {
		return name
	}
	return fmt.Sprintf("unknown protocol %d", uint8(p))
}

// parseHello reads a hello, which may be followed by padding.
func parseHello(b []byte, want Protocol) (hello, error) {
	if len(b) < helloSize || string(b[:len(magic)]) != magic {
		return hello{}, fault.Explain(ErrProtocol, "the other side does not speak the pureverbs handshake; check the address and port")
	}
	oldest, newest, protocol := b[4], b[5], Protocol(b[6])
	window, maxMessage := binary.BigEndian.Uint32(b[8:]), binary.BigEndian.Uint32(b[12:])
	switch {
	case oldest > newestVersion || newest < oldestVersion || oldest > newest:
		return hello{}, fault.Explain(ErrProtocol, "one side speaks handshake versions %d to %d and the other %d to %d; upgrade the older", oldest, newest, oldestVersion, newestVersion)
	case protocol != want:
		return hello{}, fault.Explain(ErrProtocol, "one side is %v and the other %v; use the same on both", protocol, want)
	case window > maxDepth || maxMessage < minMaxMessage || maxMessage > maxMaxMessage:
		return hello{}, protocolError("it offers %d buffers of %d bytes", window, maxMessage)
	}
	return hello{protocol: protocol, window: int(window), maxMessage: int(maxMessage), controlSends: b[7]&flagControlSends != 0}, nil
}

// A frame is a kind, a 4-byte length, and that many bytes.
type frameKind byte

const (
	frameGreeting frameKind = 1 + iota // with the user data
	frameAccept                        // with the answer
	frameReject                        // with the reason
	frameProven                        // empty: a request has crossed the RDMA path

	frameHeaderSize = 5
)

func appendFrame(b []byte, kind frameKind, body []byte) []byte {
	return append(binary.BigEndian.AppendUint32(append(b, byte(kind)), uint32(len(body))), body...)
}

// readFrame returns the body of a frame of the wanted kind. A rejection comes as a *RejectError.
func readFrame(r io.Reader, want frameKind) ([]byte, error) {
	var header [frameHeaderSize]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return nil, err
	}
	kind, size := frameKind(header[0]), binary.BigEndian.Uint32(header[1:])
	if kind != want && kind != frameReject {
		return nil, protocolError("it sent handshake frame %d in place of %d", kind, want)
	}
	if size > MaxUserData {
		return nil, protocolError("it announced %d bytes of handshake data, and the limit is %d", size, MaxUserData)
	}
	body := make([]byte, size)
	if _, err := io.ReadFull(r, body); err != nil {
		return nil, err
	}
	if kind == frameReject {
		return nil, &RejectError{Reason: string(body)}
	}
	return body, nil
}

// A RejectError is a peer's refusal of a connection.
type RejectError struct {
	Reason string // the peer's own words
}

func (e *RejectError) Error() string {
	const longest = 512
	return fmt.Sprintf("the peer rejected the connection: %.*q", longest, e.Reason)
}

// Unwrap returns ErrRejected.
func (*RejectError) Unwrap() error { return fault.ErrRejected }

// rejection returns the connection manager's private data that gives err as the reason.
func rejection(err error, room int) []byte {
	reason := err.Error()
	reason = reason[:min(len(reason), room-len(magic)-1)]
	return append(append([]byte(magic), byte(len(reason))), reason...)
}

func parseRejection(b []byte) (reason string, ours bool) {
	const start = len(magic) + 1
	if len(b) < start || string(b[:len(magic)]) != magic || int(b[start-1]) > len(b)-start {
		return "", false
	}
	return string(b[start:][:b[start-1]]), true
}

// judge runs the accept hook, and returns the frame that tells the peer, and the refusal if it is one.
func (c *Conn) judge(ctx context.Context) (frame []byte, refusal error) {
	var answer []byte
	if c.config.Accept != nil {
		answer, refusal = c.config.Accept(ctx, c)
	}
	if refusal == nil && len(answer) > MaxUserData {
		refusal = fault.Invalid("the accept hook's answer has %d bytes, but the limit is %d", len(answer), MaxUserData)
	}
	if refusal != nil {
		reason := refusal.Error()
		return appendFrame(nil, frameReject, []byte(reason[:min(len(reason), MaxUserData)])), refusal
	}
	if answer == nil {
		answer = c.config.UserData
	}
	return appendFrame(nil, frameAccept, answer), nil
}
