package tally_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"testing"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/tally"
	"github.com/pureverbs/pureverbs/work"
)

func TestErrorsAreCountedByCause(t *testing.T) {
	var counted tally.Errors
	for _, err := range []error{
		nil,
		fmt.Errorf("write: %w", &work.StatusError{Status: work.StatusRemoteAccess}),
		&work.StatusError{Status: work.StatusRemoteAccess},
		&work.StatusError{Status: work.StatusFatal},
		errors.Join(context.Canceled, tally.NewError("its_own", "some text")),
		fault.Unsupported("no atomics"),
		errors.New("text from a peer"),
	} {
		counted.Add(err)
	}
	got := counted.Snapshot()
	counted.Add(context.DeadlineExceeded)
	want := map[string]uint64{"remote_access": 2, "device_error": 1, "its_own": 1, "unsupported": 1, "other": 1}
	if !maps.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

type counts struct{ errors map[string]uint64 }

func (c *counts) Add(more counts) { c.errors = tally.Merge(c.errors, more.errors) }

type object struct{ errors tally.Errors }

func (o *object) Snapshot() counts { return counts{o.errors.Snapshot()} }

func TestASumKeepsTheCountsOfThoseThatLeft(t *testing.T) {
	var sum tally.Sum[counts, *counts]
	gone, present := &object{}, &object{}
	sum.Join(gone)
	sum.Join(present)
	gone.errors.Add(context.Canceled)
	sum.Leave(gone)
	sum.Leave(gone)
	gone.errors.Add(context.Canceled) // too late to count
	present.errors.Add(context.Canceled)
	for range 2 {
		if total := sum.Total(); total.errors["canceled"] != 2 {
			t.Errorf("got %v, want 2 canceled", total.errors)
		}
	}
}
