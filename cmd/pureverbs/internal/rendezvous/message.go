package rendezvous

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
)

// maxMessage is several times what a host with 32 ports sends.
const maxMessage = 1 << 20

// ErrMalformed means that the peer has sent what no correct one would.
var ErrMalformed = errors.New("the peer's message is malformed")

// WriteMessage sends a value as JSON, after its length in 4 bytes.
func WriteMessage[T any](w io.Writer, value T) error {
	body, err := json.Marshal(value)
	if err != nil {
		return err
	}
	_, err = w.Write(append(binary.BigEndian.AppendUint32(nil, uint32(len(body))), body...))
	return err
}

// ReadMessage receives what WriteMessage has sent, and reads nothing beyond it.
func ReadMessage[T any](r io.Reader) (value T, err error) {
	var header [4]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return value, err
	}
	length := binary.BigEndian.Uint32(header[:])
	if length > maxMessage {
		return value, fmt.Errorf("%w: it has %d bytes, and the limit is %d", ErrMalformed, length, maxMessage)
	}
	body := make([]byte, length)
	if _, err := io.ReadFull(r, body); err != nil {
		return value, err
	}
	if err := json.Unmarshal(body, &value); err != nil {
		return value, fmt.Errorf("%w: %w", ErrMalformed, err)
	}
	return value, nil
}
