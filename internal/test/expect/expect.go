// Package expect has the checks of errors and bytes that the tests of every package share.
package expect

import (
	"errors"
	"strings"
	"testing"
)

// OK ends the test if err is not nil.
func OK(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Error fails the test unless err matches target and says each phrase. Any goroutine may call it.
func Error(t testing.TB, err, target error, phrases ...string) {
	t.Helper()
	if !errors.Is(err, target) {
		t.Errorf("got error %v, want one that matches %q", err, target)
		return
	}
	Text(t, err, phrases...)
}

// Text fails the test unless err says each phrase. Any goroutine may call it.
func Text(t testing.TB, err error, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if err == nil || !strings.Contains(err.Error(), phrase) {
			t.Errorf("got error %v, want one that says %q", err, phrase)
		}
	}
}
