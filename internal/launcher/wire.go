package launcher

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"strings"
	"unicode"
)

const (
	magic   = "pvmt"
	version = 1

	// MaxRecord is the most bytes that a rank may bring to one round.
	MaxRecord = 16 << 20
	// maxRound bounds the records of all ranks in one round.
	maxRound = 256 << 20
	// maxReason bounds the text that says why a rank is absent.
	maxReason = 1000
	// namedRanks is how many absentees a message names.
	namedRanks = 16

	helloSize       = len(magic) + 1 + len(token{}) + 4 + 4
	frameHeaderSize = 5
	everyRank       = -1 // as the root of a round
)

var (
	errProtocol = errors.New("it broke the protocol of the meeting")
	errStranger = errors.New("another program has that port")
	errOtherJob = errors.New("another job's meeting has answered on that port; if that is this job, give all ranks the same members, or the same name for the job")
)

// A hello is what each side sends first, the hub before the spoke. Every version keeps its size and its first three fields.
type hello struct {
	version    byte
	token      token
	rank, size int
}

func (h hello) bytes() []byte {
	return appendNumbers(append(append([]byte(magic), h.version), h.token[:]...), h.rank, h.size)
}

// readHello returns errStranger or errOtherJob unless the hello has the wanted token.
func readHello(r io.Reader, want token) (hello, error) {
	b := make([]byte, helloSize)
	if _, err := io.ReadFull(r, b); err != nil {
		return hello{}, err
	}
	d := decoder{rest: b}
	ours := string(d.take(len(magic))) == magic
	h := hello{d.take(1)[0], token(d.take(len(want))), d.number(), d.number()}
	switch {
	case !ours:
		return hello{}, errStranger
	case h.token != want:
		return hello{}, errOtherJob
	}
	return h, nil
}

type frameKind byte

const (
	frameWaiting frameKind = 1 + iota // from the hub: a verdict on the ranks that have not come yet
	frameFailure                      // from either side: a verdict that ends the meeting for the spoke
	frameRecord                       // from a spoke: the round's root, and a record
	frameResult                       // from the hub: an entry for each rank
)

type frame struct {
	kind frameKind
	body []byte
}

func (f frame) bytes() []byte {
	return append(appendNumbers([]byte{byte(f.kind)}, len(f.body)), f.body...)
}

// readFrame takes memory only as the bytes arrive, so a false length costs nothing.
func readFrame(r io.Reader, limit int) (frame, error) {
	header := make([]byte, frameHeaderSize)
	if _, err := io.ReadFull(r, header); err != nil {
		return frame{}, err
	}
	length := int64(binary.BigEndian.Uint32(header[1:]))
	if length > int64(limit) {
		return frame{}, errProtocol
	}
	var body bytes.Buffer
	_, err := io.CopyN(&body, r, length)
	return frame{frameKind(header[0]), body.Bytes()}, err
}

// A verdict says which ranks keep a meeting from going on, and why.
type verdict struct {
	count  int
	ranks  []int // the lowest of them, at most namedRanks
	reason string
}

func (v verdict) frame(kind frameKind) frame {
	return frame{kind, append(appendNumbers(appendNumbers(nil, v.count, len(v.ranks)), v.ranks...), clip(v.reason)...)}
}

func parseVerdict(body []byte, size int) (verdict, error) {
	d := decoder{rest: body}
	v, named := verdict{count: d.number()}, d.number()
	if named < 0 || named > min(namedRanks, v.count) {
		return v, errProtocol
	}
	for range named {
		rank := d.number()
		d.failed = d.failed || rank < 0 || rank >= size
		v.ranks = append(v.ranks, rank)
	}
	if d.failed {
		return v, errProtocol
	}
	v.reason = plainText(d.rest)
	return v, nil
}

// An entry is one rank's part of a result: its record, or why it is absent.
type entry struct {
	absent bool
	data   []byte
}

const entryHeaderSize = 5

func resultFrame(entries []entry) frame {
	var body []byte
	for _, e := range entries {
		var absent byte
		if e.absent {
			absent = 1
		}
		body = append(appendNumbers(append(body, absent), len(e.data)), e.data...)
	}
	return frame{frameResult, body}
}

func maxResult(size int) int { return maxRound + size*(entryHeaderSize+maxReason) }

func parseResult(body []byte, size int) ([]entry, error) {
	d, entries := decoder{rest: body}, make([]entry, size)
	for i := range entries {
		absent := d.take(1)
		entries[i].data = d.take(d.number())
		if d.failed || absent[0] > 1 {
			return nil, errProtocol
		}
		entries[i].absent = absent[0] == 1
	}
	if len(d.rest) > 0 {
		return nil, errProtocol
	}
	return entries, nil
}

func appendNumbers(b []byte, numbers ...int) []byte {
	for _, n := range numbers {
		b = binary.BigEndian.AppendUint32(b, uint32(n))
	}
	return b
}

// A decoder returns zero values once its input has run out.
type decoder struct {
	rest   []byte
	failed bool
}

func (d *decoder) take(n int) []byte {
	if n < 0 || n > len(d.rest) {
		d.failed = true
		return nil
	}
	taken := d.rest[:n:n]
	d.rest = d.rest[n:]
	return taken
}

func (d *decoder) number() int {
	b := d.take(4)
	if b == nil {
		return 0
	}
	return int(int32(binary.BigEndian.Uint32(b)))
}

func clip(reason string) string { return reason[:min(len(reason), maxReason)] }

// plainText keeps a peer's text from steering the terminal on which an error is shown.
func plainText(b []byte) string {
	return strings.Map(func(r rune) rune {
		if r == '\n' {
			return ' '
		}
		if !unicode.IsPrint(r) {
			return unicode.ReplacementChar
		}
		return r
	}, clip(string(b)))
}

func versionError(hubs, spokes byte) error {
	return fmt.Errorf("the hub speaks version %d of the meeting's protocol and the other rank version %d; run the same release on all ranks", hubs, spokes)
}
