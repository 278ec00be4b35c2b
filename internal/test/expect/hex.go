package expect

import (
	"bytes"
	"encoding/hex"
	"strings"
	"testing"
)

// Unhex returns the bytes of hexadecimal digits, which spaces may set apart.
func Unhex(text string) []byte {
	b, err := hex.DecodeString(strings.ReplaceAll(text, " ", ""))
	if err != nil {
		panic(err)
	}
	return b
}

// Hex ends the test unless got is Unhex(want).
func Hex(t testing.TB, what string, got []byte, want string) {
	t.Helper()
	if !bytes.Equal(got, Unhex(want)) {
		t.Fatalf("%s is %x, want %s", what, got, want)
	}
}
