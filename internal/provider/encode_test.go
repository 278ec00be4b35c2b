package provider

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"
	"unsafe"
)

func TestCopierCopiesEveryLengthAndNothingElse(t *testing.T) {
	random, guard := rand.NewChaCha8([32]byte{}), bytes.Repeat([]byte{0xa5}, 130)
	for n := 1; n <= 1600; n++ {
		from, to := make([]byte, n), slices.Concat(guard, make([]byte, n), guard)
		_, _ = random.Read(from) // it never fails
		Copier()(unsafe.Pointer(&to[len(guard)]), unsafe.Pointer(&from[0]), uintptr(n))
		if !bytes.Equal(to, slices.Concat(guard, from, guard)) {
			t.Fatalf("%d bytes: %x became %x", n, from, to)
		}
	}
}
