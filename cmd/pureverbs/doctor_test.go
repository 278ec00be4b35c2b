package main

import (
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/uverbs"
)

func TestPeerAsPeopleTypeIt(t *testing.T) {
	for text, want := range map[string]string{
		"10.0.0.1\r": "10.0.0.1", "10.0.0.1:7471": "10.0.0.1", "[FD00::1]": "FD00::1", "[fe80::1%eth0]:80": "fe80::1%eth0",
		"fd00::1": "fd00::1", "node7": "node7", "\tnode7.example.org:7471": "node7.example.org",
	} {
		if got, err := parsePeer([]string{text}); err != nil || got != want {
			t.Errorf("%q gives %v, %v", text, got, err)
		}
	}
	execute(t.Context(), "doctor", "10.0.0.0/24").want(t, exitUsage, `"10.0.0.0/24" is not a host name or an IP address`)
	execute(t.Context(), "doctor", "10.0.0.1", "10.0.0.2").want(t, exitUsage, `unexpected argument "10.0.0.2"`)
}

func TestReportStaysText(t *testing.T) {
	report := uverbs.Report{Usable: []string{"a\x1b"}, Findings: []uverbs.Finding{
		{Check: "link", Device: "b\n", Port: 2, Severity: uverbs.SeverityFailure, Detail: "down", Remedy: "plug it in"},
	}}
	var out strings.Builder
	const want = `failure  b\n/2  link  down
                      fix: plug it in

RDMA works on a\x1b.
`
	if err := writeReport(&out, report); err != nil || out.String() != want {
		t.Errorf("got %v:\n%s", err, out.String())
	}
}
