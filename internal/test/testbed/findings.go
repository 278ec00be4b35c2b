package testbed

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/uverbs"
)

// WantFindings checks a report's verdict, that every fault has a remedy, and that it has each of
// findings. Those are written "SEVERITY CHECK: TEXT" or "SEVERITY CHECK of DEVICE: TEXT".
// A report that passes must have no failure, and none may advise Soft-RoCE.
func WantFindings(t testing.TB, report uverbs.Report, works bool, findings ...string) {
	t.Helper()
	var faults []string
	if (report.Err() == nil) != works {
		faults = append(faults, fmt.Sprintf("the usable devices are %q", report.Usable))
	}
	var all strings.Builder
	for _, f := range report.Findings {
		fmt.Fprintf(&all, "\n%v %v", f.Severity, f)
		if (f.Remedy == "") != (f.Severity == uverbs.SeverityOK) || works && f.Severity == uverbs.SeverityFailure || strings.Contains(f.Remedy, "pureverbs link add") {
			faults = append(faults, "unwanted: "+f.String())
		}
	}
	for _, want := range findings {
		head, text, _ := strings.Cut(want, ": ")
		if !slices.ContainsFunc(report.Findings, func(f uverbs.Finding) bool {
			subject := fmt.Sprint(f.Severity, " ", f.Check)
			return (head == subject || head == subject+" of "+f.Device) && strings.Contains(f.String(), text)
		}) {
			faults = append(faults, "missing: "+want)
		}
	}
	if faults != nil {
		t.Errorf("%s\nin the report:%s", strings.Join(faults, "\n"), &all)
	}
}
