package transfer

import (
	"bytes"
	"encoding"
	"encoding/binary"
	"strings"
	"unicode"
)

// A codec appends fields to b, or takes them from it. Numbers are big-endian.
type codec struct {
	b        []byte
	decoding bool
	bad      bool // the input was short, or broke a limit
}

func (c *codec) require(holds bool) { c.bad = c.bad || !holds }

// take returns the next n bytes of the input, or none if that is bad.
func (c *codec) take(n uint64) (b []byte) {
	c.require(n <= uint64(len(c.b)))
	if !c.bad {
		b, c.b = c.b[:n], c.b[n:]
	}
	return b
}

func number[T uint8 | uint16 | uint32 | uint64](c *codec, v *T, size uint64) {
	var word [8]byte
	if !c.decoding {
		binary.BigEndian.PutUint64(word[:], uint64(*v))
		c.b = append(c.b, word[8-size:]...)
		return
	}
	copy(word[8-size:], c.take(size))
	*v = T(binary.BigEndian.Uint64(word[:]))
}

func (c *codec) u8(v *uint8)   { number(c, v, 1) }
func (c *codec) u16(v *uint16) { number(c, v, 2) }
func (c *codec) u32(v *uint32) { number(c, v, 4) }
func (c *codec) u64(v *uint64) { number(c, v, 8) }

func (c *codec) flag(v *bool) {
	var b uint8
	if *v {
		b = 1
	}
	c.u8(&b)
	if c.decoding {
		*v = b != 0
	}
}

// list handles the length of a list, and returns it. The input must have a byte for each item.
func list[T any](c *codec, items *[]T, most int) int {
	count := uint32(len(*items))
	c.u32(&count)
	if c.decoding {
		c.require(uint64(count) <= uint64(min(most, len(c.b))))
		if !c.bad {
			*items = make([]T, count)
		}
	}
	return len(*items)
}

func (c *codec) bytes(v *[]byte, most int) {
	length := uint32(len(*v))
	c.u32(&length)
	if !c.decoding {
		c.b = append(c.b, *v...)
		return
	}
	c.require(uint64(length) <= uint64(most))
	*v = bytes.Clone(c.take(uint64(length)))
}

// text is for words that end up in errors. It cuts them short, and disarms a peer's control characters.
func (c *codec) text(v *string) {
	b := []byte((*v)[:min(len(*v), maxText)])
	c.bytes(&b, maxText)
	if c.decoding {
		*v = strings.Map(func(r rune) rune {
			if unicode.IsPrint(r) && r != unicode.ReplacementChar {
				return r
			}
			return ' '
		}, string(b))
	}
}

type binaryForm interface {
	encoding.BinaryMarshaler
	encoding.BinaryUnmarshaler
}

func (c *codec) marshalled(v binaryForm) {
	b, _ := v.MarshalBinary() // the peer refuses what is left of a value that has no form
	c.bytes(&b, maxText)
	if c.decoding {
		c.require(v.UnmarshalBinary(b) == nil)
	}
}
