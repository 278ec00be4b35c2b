package main

import (
	"slices"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/check"
	"github.com/pureverbs/pureverbs/internal/test/expect"
)

func TestCheckUsageErrors(t *testing.T) {
	for line, text := range map[string]string{
		"node1":             `unexpected argument "node1"`,
		"--rank 1":          "missing --members",
		"--timeout 10ms":    "--timeout must be between 1s and 1h",
		"--duration -1s":    "must not be negative",
		"--wait 0":          "--wait must be positive",
		"--min-gbps 100G":   "want a number of Gb/s",
		"--min-gbps NaN":    "want a number of Gb/s",
		"--min-percent 101": "from 0 to 100",
		"-d ,":              "want the name of a device",
	} {
		execute(t.Context(), append([]string{"check"}, strings.Fields(line)...)...).want(t, exitUsage, text)
	}
}

func TestCheckWithoutADeviceSaysWhy(t *testing.T) {
	execute(t.Context(), "check", "--world-size", "1", "--rank", "0", "-d", "nosuch").want(t, exitFailure,
		"failure: no_device: ", "nosuch", "pureverbs doctor", "FAILED: 0 of 0 rails", "the report lists 1 failure")
}

func TestCheckReportIsShortAndPrintable(t *testing.T) {
	bad := check.End{Rank: 1, Host: "b\x1b[2J", Port: "p\n"}
	pair := check.Pair{A: check.End{Host: "a", Port: "p\n"}, B: bad}
	finding := check.Finding{Cause: "mtu", Suspect: &bad, Detail: "one\ntwo\a", Remedy: "act"}
	for range maxListedPairs + 3 {
		finding.Pairs = append(finding.Pairs, pair)
	}
	warnings := slices.Repeat([]check.Finding{{Cause: "down"}}, maxListedWarnings+2)
	var out strings.Builder
	expect.OK(t, writeCheckReport(&out, &check.Report{Failures: []check.Finding{finding}, Warnings: warnings, Rails: []check.Rail{{A: pair.A, B: pair.B}}}))
	outcome{stdout: out.String()}.want(t, 0, `failure: mtu: b\x1b[2J p\n (rank 1)`, `cause: one; two\a`, "and 3 more", "--json lists: 2", "fix:   act")
	if strings.ContainsAny(out.String(), "\x1b\a") {
		t.Errorf("the report has control characters: %q", out.String())
	}
}
