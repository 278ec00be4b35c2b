package session

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/handshake"
	"github.com/pureverbs/pureverbs/internal/tally"
)

// A hello is the first message of a handshake. It describes the sender, before the queue pairs are connected.
type hello struct {
	protocol     Protocol
	window       int // messages that may be sent ahead; 0 if no buffers are posted ahead
	maxMessage   int
	controlSends bool // whether it takes control messages that are sends
	poller       int  // its Config.Poller
	// On a stream, offersPorts says that the sender can negotiate a pair of ports,
	// and keepsStream that it holds the stream open for as long as the connection lasts.
	offersPorts, keepsStream bool
}

const (
	magic     = handshake.Magic
	helloSize = 16
	// A hello names the range of versions that its sender speaks, and both use the newest that they share.
	oldestVersion, newestVersion = 1, 1
)

func (c *Conn) hello() hello { return c.config.hello() }

// hello returns this side's hello. The config's defaults must be filled in.
func (c Config) hello() hello {
	h := hello{protocol: c.Protocol, maxMessage: c.MaxMessage, poller: c.Poller}
	h.controlSends = h.protocol != ProtocolStream // a stream's sends use the immediate for credits, and it makes no RDMA reads
	if !c.DirectRecv {
		h.window = c.RecvDepth
	}
	return h
}

// streamHello returns the hello of a side that has yet to choose its device.
func (c Config) streamHello() hello {
	h := c.withDefaults(c.Domain).hello()
	h.offersPorts, h.keepsStream = true, c.overTCP
	return h
}

// The flags of a hello.
const (
	flagControlSends = 0x01
	pollerShift      = 1 // Config.Poller takes the five bits between the flags
	flagKeepsStream  = 0x40
	flagOffersPorts  = 0x80
)

func (h hello) flags() byte {
	flags := byte(h.poller << pollerShift)
	if h.controlSends {
		flags |= flagControlSends
	}
	if h.offersPorts {
		flags |= flagOffersPorts
	}
	if h.keepsStream {
		flags |= flagKeepsStream
	}
	return flags
}

func (h hello) bytes() []byte {
	b := append([]byte(magic), oldestVersion, newestVersion, byte(h.protocol), h.flags())
	b = binary.BigEndian.AppendUint32(b, uint32(h.window))
	return binary.BigEndian.AppendUint32(b, uint32(h.maxMessage))
}

var protocolNames = map[Protocol]string{ProtocolQP: "package qp", ProtocolStream: "a stream of package socket", ProtocolGroup: "package group",
	ProtocolMessages: "a message socket"}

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
	return hello{
		protocol: protocol, window: int(window), maxMessage: int(maxMessage), poller: int(b[7] >> pollerShift & MaxPoller),
		controlSends: b[7]&flagControlSends != 0, offersPorts: b[7]&flagOffersPorts != 0, keepsStream: b[7]&flagKeepsStream != 0,
	}, nil
}

// A frame is a kind, a 4-byte length, and that many bytes.
type frameKind byte

const (
	frameGreeting frameKind = 1 + iota // with the user data
	frameAccept                        // with the answer
	frameReject                        // with the reason
	frameProven                        // empty: a request has crossed the RDMA path
	frameOffer                         // with a proposal
	frameRatings                       // with a Rating for each pair of ends
	frameEndpoint                      // with the endpoint for the present pair
	frameReady                         // empty: the queue pair is connected
	frameNoPath                        // with the reason why the present pair does not work

	frameHeaderSize = 5
)

func appendFrame(b []byte, kind frameKind, body []byte) []byte {
	return append(binary.BigEndian.AppendUint32(append(b, byte(kind)), uint32(len(body))), body...)
}

// reasonFrame returns a frame with the text of err.
func reasonFrame(kind frameKind, err error) []byte {
	reason := err.Error()
	return appendFrame(nil, kind, []byte(reason[:min(len(reason), MaxUserData)]))
}

// readFrame returns the body of a frame of the wanted kind. A rejection comes as a *RejectError, and the failure of a pair as a pairError.
func readFrame(r io.Reader, want frameKind) ([]byte, error) {
	var header [frameHeaderSize]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return nil, err
	}
	kind, size := frameKind(header[0]), binary.BigEndian.Uint32(header[1:])
	ofPair := want == frameEndpoint || want == frameReady || want == frameProven
	if kind != want && kind != frameReject && (kind != frameNoPath || !ofPair) {
		return nil, protocolError("it sent handshake frame %d in place of %d", kind, want)
	}
	if size > MaxUserData {
		return nil, protocolError("it announced %d bytes of handshake data, and the limit is %d", size, MaxUserData)
	}
	body := make([]byte, size)
	if _, err := io.ReadFull(r, body); err != nil {
		return nil, err
	}
	switch kind {
	case frameReject:
		return nil, &RejectError{Reason: string(body)}
	case frameNoPath:
		return nil, pairError{fmt.Errorf("the peer says %.*q", longestReason, body)}
	}
	return body, nil
}

// A RejectError is a peer's refusal of a connection.
type RejectError struct {
	Reason string // the peer's own words
}

// longestReason is how much of a peer's words an error shows.
const longestReason = 512

func (e *RejectError) Error() string {
	return fmt.Sprintf("the peer rejected the connection: %.*q", longestReason, e.Reason)
}

// Unwrap returns ErrRejected.
func (*RejectError) Unwrap() error { return fault.ErrRejected }

// judge runs the accept hook, and returns either the answer for the peer or the reason to refuse it. clock is nil unless
// this side is a Listener.
func (c *Conn) judge(ctx context.Context, clock *dialerClock) (answer []byte, refusal error) {
	clock.greeted()
	if clock != nil {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, clock.limit)
		defer cancel()
	}
	if c.config.Accept != nil {
		answer, refusal = c.config.Accept(ctx, c)
	}
	refusal = tally.WithDefaultCause("rejected", refusal)
	if refusal == nil && len(answer) > MaxUserData {
		refusal = fault.Exceeded("answer", len(answer), MaxUserData, "the accept hook's answer has %d bytes, but the limit is %d", len(answer), MaxUserData)
	}
	if answer == nil {
		answer = c.config.UserData
	}
	return answer, refusal
}
