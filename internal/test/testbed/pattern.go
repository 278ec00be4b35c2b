package testbed

import (
	"bytes"
	"encoding/binary"
	"testing"
)

// Fill fills b with the pattern of a seed. The pattern does not repeat, so
// misplaced data shows, and a shorter one is the start of a longer one.
func Fill(b []byte, seed uint64) {
	const step, mix = 0x9e3779b97f4a7c15, 0xbf58476d1ce4e5b9
	state := (seed + 1) * mix
	next := func() uint64 {
		state += step
		return (state ^ state>>29) * mix
	}
	for ; len(b) >= 8; b = b[8:] {
		binary.BigEndian.PutUint64(b, next())
	}
	var last [8]byte
	binary.BigEndian.PutUint64(last[:], next())
	copy(b, last[:])
}

// Pattern returns size bytes of the pattern of a seed.
func Pattern(size int, seed uint64) []byte {
	b := make([]byte, size)
	Fill(b, seed)
	return b
}

// Check fails the test, without ending it, unless b holds the pattern of a seed.
func Check(t testing.TB, b []byte, seed uint64) {
	t.Helper()
	want := Pattern(len(b), seed)
	if bytes.Equal(b, want) {
		return
	}
	at := 0
	for b[at] == want[at] {
		at++
	}
	t.Errorf("byte %d of %d is %#02x, but pattern %d has %#02x", at, len(b), b[at], seed, want[at])
}
