package mesh

import (
	"crypto/sha256"
	"encoding/binary"
	"math"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/fault"
)

const (
	version = 1

	// MaxRank is the highest rank.
	MaxRank = math.MaxInt32
	// MaxNotice is the most bytes that one frame carries, and so the limit of Notify.
	MaxNotice = session.MaxInline - frameHeaderSize
	// MaxMail is the most bytes of one message for Send or Gather.
	MaxMail = 4096

	frameHeaderSize = 10
	greetingSize    = 27
	rankSize        = 4
	channelSize     = 8
)

// A Channel keeps one conversation's messages apart from the others. An odd channel is a digest, which all
// members compute alike. An even channel is a member's own: that member has picked it, and receives on it.
type Channel uint64

func (c Channel) isOwn() bool { return c&1 == 0 }

// earlyNotices returns the mailbox in which the notices of an own channel wait until it has a subscriber.
func (c Channel) earlyNotices() Channel { return c + 1 }

// digest returns the first 8 bytes of a hash of a name and some numbers. The result is odd, and so never 0.
func digest(name string, numbers ...uint64) uint64 {
	b := append(binary.BigEndian.AppendUint64(nil, uint64(len(name))), name...)
	for _, n := range numbers {
		b = binary.BigEndian.AppendUint64(b, n)
	}
	sum := sha256.Sum256(b)
	return binary.BigEndian.Uint64(sum[:]) | 1
}

type frameKind byte

const (
	framePart     frameKind = 1 + iota // the start or the middle of mail
	frameMail                          // the end of a message that waits for a call
	frameWithdraw                      // drops unread mail that starts with the payload; if there is none, it counts as frameAnswer
	frameNotice                        // for a subscriber, and dropped if there is none
	frameFailure                       // a rank, with its incarnation in place of the channel
	framePing                          // with a number in place of the channel
	framePong
	frameAnswer // mail that is dropped unless a link is being made on its channel
)

// A frame is one control message.
type frame struct {
	kind    frameKind
	channel Channel
	payload []byte
}

func (f frame) appendTo(b []byte) []byte {
	return append(binary.BigEndian.AppendUint64(append(b, version, byte(f.kind)), uint64(f.channel)), f.payload...)
}

// parseFrame returns a frame whose payload is part of b.
func parseFrame(b []byte) (frame, error) {
	if len(b) < frameHeaderSize || len(b) > session.MaxInline || b[0] != version {
		return frame{}, Violation("a control message of %d bytes is not one of version %d", len(b), version)
	}
	f := frame{frameKind(b[1]), Channel(binary.BigEndian.Uint64(b[2:])), b[frameHeaderSize:]}
	valid := false
	switch f.kind {
	case framePart:
		valid = len(f.payload) == MaxNotice
	case frameMail, frameWithdraw, frameNotice, frameAnswer:
		valid = true
	case frameFailure:
		_, valid = parseRank(f.payload)
	case framePing, framePong:
		valid = len(f.payload) == 0
	}
	if !valid {
		return frame{}, Violation("no control message of kind %d has these %d bytes", f.kind, len(f.payload))
	}
	return f, nil
}

func (f frame) rank() int {
	rank, _ := parseRank(f.payload)
	return rank
}

func appendRank(b []byte, rank int) []byte { return binary.BigEndian.AppendUint32(b, uint32(rank)) }

func parseRank(b []byte) (rank int, valid bool) {
	if len(b) != rankSize || binary.BigEndian.Uint32(b) > MaxRank {
		return 0, false
	}
	return int(binary.BigEndian.Uint32(b)), true
}

// A greeting is what each side says in the handshake of a lane.
type greeting struct {
	from, to    int
	lane, lanes int
	incarnation uint64
	roster      uint64 // a digest of the ranks, or 0 from a member that has joined already
}

func (g greeting) bytes() []byte {
	b := append(appendRank(appendRank([]byte{version}, g.from), g.to), byte(g.lane), byte(g.lanes))
	return binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(b, g.incarnation), g.roster)
}

func parseGreeting(b []byte) (greeting, error) {
	if len(b) > 0 && b[0] != version {
		return greeting{}, fault.Explain(session.ErrProtocol, "one side speaks version %d of the group's protocol and the other %d; upgrade the older", b[0], version)
	}
	if len(b) != greetingSize {
		return greeting{}, Violation("its greeting has %d bytes", len(b))
	}
	from, validFrom := parseRank(b[1:5])
	to, validTo := parseRank(b[5:9])
	g := greeting{from, to, int(b[9]), int(b[10]), binary.BigEndian.Uint64(b[11:]), binary.BigEndian.Uint64(b[19:])}
	if !validFrom || !validTo || g.lane >= g.lanes || g.incarnation == 0 {
		return greeting{}, Violation("its greeting has a field out of range")
	}
	return g, nil
}
