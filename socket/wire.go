package socket

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/pureverbs/pureverbs/internal/fault"
)

// A greeting is what a Sender and a Receiver tell each other when they connect. docs/wire.md describes its two encodings.
type greeting struct {
	userData []byte
	limit    int // the largest message that it takes
}

const (
	magic       = "pvm"
	version     = 1
	offerSize   = 8 // magic, version and limit
	headerSize  = 4 // of a message over TCP
	noLimitSaid = maxMessageLimit
)

func appendOffer(b []byte, limit int) []byte {
	return binary.BigEndian.AppendUint32(append(append(b, magic...), version), uint32(limit))
}

func isOffer(b []byte) bool { return len(b) >= offerSize && string(b[:len(magic)]) == magic }

// parseOffer returns the limit in b. The caller has checked b with isOffer.
func parseOffer(b []byte) (int, error) {
	if theirs := b[len(magic)]; theirs != version {
		return 0, fault.Explain(ErrProtocol, "the peer speaks version %d of the message protocol, and this side version %d; upgrade the older", theirs, version)
	}
	limit := binary.BigEndian.Uint32(b[len(magic)+1:])
	if limit < minMessageLimit || limit > maxMessageLimit {
		return 0, protocolError("it offers buffers of %d bytes", limit)
	}
	return int(limit), nil
}

func (g greeting) appendUserData(b []byte) []byte {
	return append(append(b, byte(len(g.userData))), g.userData...)
}

func checkUserData(size, room int) error {
	if most := min(room, MaxUserData); size > most {
		return protocolError("it announced %d bytes of user data, and the limit is %d", size, most)
	}
	return nil
}

// privateData encodes the greeting for the connection manager, in libfabric's format. If there is room, the offer follows
// in the padding, which libfabric ignores.
func (g greeting) privateData(room int) []byte {
	b := g.appendUserData(nil)
	if len(b)+offerSize > room {
		return b
	}
	return appendOffer(b, g.limit)
}

func parsePrivateData(b []byte) (g greeting, err error) {
	g.limit = noLimitSaid
	if len(b) == 0 {
		return g, nil
	}
	size, b := int(b[0]), b[1:]
	if err := checkUserData(size, len(b)); err != nil {
		return g, fmt.Errorf("%w; it may be a stream or another program that dialed the wrong port", err)
	}
	g.userData = bytes.Clone(b[:size])
	if isOffer(b[size:]) {
		g.limit, err = parseOffer(b[size:])
	}
	return g, err
}

// preamble encodes the greeting as the first bytes that each side writes over TCP.
func (g greeting) preamble() []byte { return g.appendUserData(appendOffer(nil, g.limit)) }

func readPreamble(r io.Reader) (g greeting, err error) {
	var b [offerSize + 1]byte
	if _, err := io.ReadFull(r, b[:]); err != nil {
		return g, fmt.Errorf("read the peer's greeting: %w", cutShort(err))
	}
	if !isOffer(b[:]) {
		return g, fault.Explain(ErrProtocol, "the other side is not a message socket of pureverbs; check the address and port")
	}
	size := int(b[offerSize])
	if g.limit, err = parseOffer(b[:]); err != nil {
		return g, err
	}
	if err := checkUserData(size, MaxUserData); err != nil {
		return g, err
	}
	g.userData = make([]byte, size)
	if _, err := io.ReadFull(r, g.userData); err != nil {
		return g, fmt.Errorf("read the peer's greeting: %w", cutShort(err))
	}
	return g, nil
}

func cutShort(err error) error {
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}

// A frameReader reads the messages of a TCP connection.
type frameReader struct {
	from   io.Reader
	limit  int
	header [headerSize]byte
}

// read returns the next message, in buffer if that is large enough, or io.EOF after the last.
func (r *frameReader) read(buffer []byte) ([]byte, error) {
	if _, err := io.ReadFull(r.from, r.header[:]); err != nil {
		return nil, err
	}
	announced := binary.BigEndian.Uint32(r.header[:])
	if announced > uint32(r.limit) {
		return nil, protocolError("it announced a message of %d bytes, and the buffers here have %d", announced, r.limit)
	}
	buffer = buffer[:0]
	for size := int(announced); len(buffer) < size; {
		// Memory follows the bytes that arrive, not those that are announced.
		have := len(buffer)
		if have == cap(buffer) {
			buffer = append(make([]byte, 0, min(max(2*have, 4096), r.limit)), buffer...)
		}
		buffer = buffer[:min(cap(buffer), size)]
		if _, err := io.ReadFull(r.from, buffer[have:]); err != nil {
			return nil, fmt.Errorf("the connection ended inside a message of %d bytes: %w", size, cutShort(err))
		}
	}
	return buffer, nil
}
