package efa

import (
	"encoding/binary"
	"math/bits"
)

var le = binary.LittleEndian

// pack lays out a value of fixed size, with no padding.
func pack[T any](v T) []byte {
	b, err := binary.Append(nil, le, v)
	if err != nil {
		panic(err) // T is not of fixed size
	}
	return b
}

// unpack is the reverse of pack.
func unpack[T any](b []byte) (v T) {
	if _, err := binary.Decode(b, le, &v); err != nil {
		panic(err) // T is larger than the command or descriptor that it describes
	}
	return v
}

func powerOfTwo(n uint32) bool { return bits.OnesCount32(n) == 1 }
