package main

import (
	"bufio"
	"fmt"
	"io"
	"strings"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/check"
)

const (
	// maxListedPairs keeps a finding short when a whole switch has failed.
	maxListedPairs = 16
	// maxListedWarnings is for each cause. Every host of a large cluster may have a spare port, for one.
	maxListedWarnings = 8
)

func writeCheckReport(w io.Writer, report *check.Report) error {
	out := bufio.NewWriter(w) // which keeps the first error for Flush
	for _, matrix := range report.Matrices() {
		fmt.Fprintln(out, printable(matrix.Title))
		if err := writeTable(out, matrix.Rows); err != nil {
			return err
		}
		fmt.Fprintln(out)
	}
	listed, unlisted := map[string]int{}, 0
	for _, finding := range report.Warnings {
		if cause := string(finding.Cause); listed[cause] < maxListedWarnings {
			listed[cause]++
			writeFinding(out, "warning", finding)
		} else {
			unlisted++
		}
	}
	if unlisted > 0 {
		fmt.Fprintf(out, "Further warnings of these kinds, which --json lists: %d\n\n", unlisted)
	}
	for _, finding := range report.Failures {
		writeFinding(out, "failure", finding)
	}
	fmt.Fprintln(out, report.Summary())
	return out.Flush()
}

func writeFinding(out *bufio.Writer, severity string, finding check.Finding) {
	heading := fmt.Sprintf("%s: %s", severity, finding.Cause)
	if finding.Suspect != nil {
		heading += fmt.Sprintf(": %v (rank %d)", finding.Suspect, finding.Suspect.Rank)
	}
	lines := []string{heading}
	for _, pair := range finding.Pairs[:min(len(finding.Pairs), maxListedPairs)] {
		lines = append(lines, "  rail:  "+pair.String())
	}
	if more := len(finding.Pairs) - maxListedPairs; more > 0 {
		lines = append(lines, fmt.Sprintf("         and %d more, which --json lists", more))
	}
	lines = append(lines, "  cause: "+strings.ReplaceAll(finding.Detail, "\n", "; "))
	if finding.Remedy != "" {
		lines = append(lines, "  fix:   "+finding.Remedy)
	}
	for _, line := range lines {
		fmt.Fprintln(out, printable(line))
	}
	fmt.Fprintln(out)
}
