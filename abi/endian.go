package abi

import (
	"math/bits"
	"runtime"
)

// A constant, so that each conversion compiles to one instruction or none.
const hostIsBigEndian = runtime.GOARCH == "mips" || runtime.GOARCH == "mips64" ||
	runtime.GOARCH == "ppc64" || runtime.GOARCH == "s390x"

// BE16 is __be16: an integer whose bytes lie in memory in big-endian order.
type BE16 uint16

// ToBE16 converts v from the host's byte order to big-endian.
func ToBE16(v uint16) BE16 {
	if hostIsBigEndian {
		return BE16(v)
	}
	return BE16(bits.ReverseBytes16(v))
}

// Host converts v to the host's byte order.
func (v BE16) Host() uint16 { return uint16(ToBE16(uint16(v))) }

// BE32 is __be32: an integer whose bytes lie in memory in big-endian order.
type BE32 uint32

// ToBE32 converts v from the host's byte order to big-endian.
func ToBE32(v uint32) BE32 {
	if hostIsBigEndian {
		return BE32(v)
	}
	return BE32(bits.ReverseBytes32(v))
}

// Host converts v to the host's byte order.
func (v BE32) Host() uint32 { return uint32(ToBE32(uint32(v))) }

// BE64 is __be64: an integer whose bytes lie in memory in big-endian order.
type BE64 uint64

// ToBE64 converts v from the host's byte order to big-endian.
func ToBE64(v uint64) BE64 {
	if hostIsBigEndian {
		return BE64(v)
	}
	return BE64(bits.ReverseBytes64(v))
}

// Host converts v to the host's byte order.
func (v BE64) Host() uint64 { return uint64(ToBE64(uint64(v))) }
