package main

import (
	"strings"
	"testing"
)

func TestEveryPromptArrives(t *testing.T) {
	var out strings.Builder
	if err := run(t.Context(), nil, &out); err != nil || strings.Count(out.String(), "have arrived") != 4 {
		t.Errorf("%v\n%s", err, &out)
	}
}

func TestAMissingPageIsNoticed(t *testing.T) {
	if holds(make([]byte, cacheSize), request{Pages: []int{3}}) {
		t.Error("an empty cache passes the check")
	}
}
