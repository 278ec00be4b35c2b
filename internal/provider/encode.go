package provider

import (
	"unsafe"

	"github.com/pureverbs/pureverbs/work"
)

// The providers' loops for posting and polling make no call on their common paths, which would cost them their registers.
// So what they use of this package is small, and calls nothing in turn: even an inlined call can cost an instruction.

// Next returns the element after the one at p, which must not be the last of its slice.
func Next[T any](p *T) *T { return (*T)(unsafe.Add(unsafe.Pointer(p), unsafe.Sizeof(*p))) }

// Previous returns the request before the one at r, which must not be the first of its slice.
func Previous(r *work.Send) *work.Send {
	return (*work.Send)(unsafe.Add(unsafe.Pointer(r), -int(unsafe.Sizeof(*r))))
}

// The compiler copies a struct without a call, but not an array that might overlap its source.
type (
	bytes32  struct{ low, high [16]byte }
	bytes64  struct{ low, high bytes32 }
	bytes128 struct{ low, high bytes64 }
)

// Copier returns a function that copies n bytes, at least 1, and touches no others. Written as
// Copier()(to, from, n) it is inlined, which a declared function of this size never is.
// Only a copy of more than 256 bytes makes a call, which is worth the registers that it costs.
func Copier() func(to, from unsafe.Pointer, n uintptr) {
	return func(to, from unsafe.Pointer, n uintptr) {
		switch {
		case n-8 <= 8:
			*(*[8]byte)(to) = *(*[8]byte)(from)
			*(*[8]byte)(unsafe.Add(to, n-8)) = *(*[8]byte)(unsafe.Add(from, n-8))
		case n > 256:
			if hasWideCopy {
				copyWide(to, from, n)
			} else {
				copy(unsafe.Slice((*byte)(to), n), unsafe.Slice((*byte)(from), n))
			}
		case n > 128:
			*(*bytes128)(to) = *(*bytes128)(from)
			*(*bytes128)(unsafe.Add(to, n-128)) = *(*bytes128)(unsafe.Add(from, n-128))
		case n > 64:
			*(*bytes64)(to) = *(*bytes64)(from)
			*(*bytes64)(unsafe.Add(to, n-64)) = *(*bytes64)(unsafe.Add(from, n-64))
		case n > 32:
			*(*bytes32)(to) = *(*bytes32)(from)
			*(*bytes32)(unsafe.Add(to, n-32)) = *(*bytes32)(unsafe.Add(from, n-32))
		case n > 16:
			*(*[16]byte)(to) = *(*[16]byte)(from)
			*(*[16]byte)(unsafe.Add(to, n-16)) = *(*[16]byte)(unsafe.Add(from, n-16))
		case n >= 4:
			*(*[4]byte)(to) = *(*[4]byte)(from)
			*(*[4]byte)(unsafe.Add(to, n-4)) = *(*[4]byte)(unsafe.Add(from, n-4))
		default:
			*(*byte)(to) = *(*byte)(from)
			*(*byte)(unsafe.Add(to, n/2)) = *(*byte)(unsafe.Add(from, n/2))
			*(*byte)(unsafe.Add(to, n-1)) = *(*byte)(unsafe.Add(from, n-1))
		}
	}
}

// FlagTable returns a device's flags for each combination of a request's, given its three bits.
func FlagTable[T ~uint32 | ~uint64](signaled, fence, solicited T) (table [KnownFlags + 1]T) {
	for flags := range KnownFlags + 1 {
		if flags&work.Unsignaled == 0 {
			table[flags] |= signaled
		}
		if flags&work.Fence != 0 {
			table[flags] |= fence
		}
		if flags&work.Solicited != 0 {
			table[flags] |= solicited
		}
	}
	return table
}
