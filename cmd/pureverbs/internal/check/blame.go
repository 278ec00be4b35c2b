package check

import (
	"fmt"
	"slices"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/pairtest"
)

// blame returns a finding for each cause for which a rail has failed, with the port that is to blame if there is one.
func blame(rails []Rail) (findings []Finding) {
	type portAndCause struct {
		End
		pairtest.Cause
	}
	sound, failed := map[End]bool{}, map[portAndCause]int{}
	for i := range rails {
		rail := &rails[i]
		for _, end := range slices.Compact([]End{rail.A, rail.B}) {
			sound[end] = sound[end] || len(rail.Failures) == 0
			for _, f := range firstOfEachCause(rail.Failures) {
				failed[portAndCause{end, f.Cause}]++
			}
		}
	}
	// A port is to blame if it works with nobody, and fails in the same way with several, of which one works with others.
	guilty := map[portAndCause]bool{}
	for i := range rails {
		for _, f := range rails[i].Failures {
			for _, p := range []Pair{rails[i].pair(), {rails[i].B, rails[i].A}} {
				if key := (portAndCause{p.A, f.Cause}); !sound[p.A] && failed[key] > 1 && sound[p.B] {
					guilty[key] = true
				}
			}
		}
	}
	for i := range rails {
		rail := &rails[i]
		for _, f := range firstOfEachCause(rail.Failures) {
			finding := Finding{Cause: f.Cause, Pairs: []Pair{rail.pair()}, Detail: f.describe(), Remedy: f.Remedy}
			switch {
			case f.Cause == pairtest.CauseDown:
				finding.Suspect = &f.SeenAt
			case guilty[portAndCause{rail.A, f.Cause}]:
				finding.Suspect = &rail.A
			case guilty[portAndCause{rail.B, f.Cause}]:
				finding.Suspect = &rail.B
			}
			findings = append(findings, finding)
		}
	}
	return findings
}

func firstOfEachCause(failures []RailFailure) (first []RailFailure) {
	for _, f := range failures {
		if !slices.ContainsFunc(first, func(earlier RailFailure) bool { return earlier.Cause == f.Cause }) {
			first = append(first, f)
		}
	}
	return first
}

// describe adds the test and the host to the detail, where they tell something.
func (f RailFailure) describe() string {
	switch f.Cause {
	case pairtest.CauseDown, pairtest.CauseNoRoute, pairtest.CauseMTU, causeSlow:
		return f.Detail
	}
	return fmt.Sprintf("in the test %q, on %v: %s", f.Test, f.SeenAt, f.Detail)
}

// merge joins the findings about rails that have the same cause, suspect and remedy, so that one fault is listed once.
func merge(findings []Finding) []Finding {
	type key struct {
		cause   pairtest.Cause
		suspect End
		advice  string
	}
	merged, positions := []Finding{}, map[key]int{}
	for _, f := range findings {
		k := key{cause: f.Cause, advice: f.Remedy}
		if f.Suspect != nil {
			k.suspect = *f.Suspect
		}
		if f.Remedy == "" {
			k.advice = f.Detail
		}
		if i, known := positions[k]; known {
			merged[i].Pairs = append(merged[i].Pairs, f.Pairs...)
			continue
		}
		positions[k], merged = len(merged), append(merged, f)
	}
	return merged
}
