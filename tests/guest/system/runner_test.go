//go:build system

package system

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/tests/internal/guest"
)

func runTests(t *testing.T, config guest.Config, packages ...string) (string, int, error) {
	var output strings.Builder
	config.Kernel, config.Output = "6.1", &output
	job, err := guest.Tests(t.Context(), config, packages, []string{"-v"})
	if err != nil {
		t.Fatal(err)
	}
	defer job.Close()
	status, err := job.Run(t.Context())
	return output.String(), status, err
}

// A runner that cannot fail would pass every test in a guest.
func TestRunnerReportsFailure(t *testing.T) {
	t.Run("failed test and kernel warning", func(t *testing.T) {
		output, status, err := runTests(t, guest.Config{Timeout: 2 * time.Minute}, "./testdata/fails", "./testdata/warns")
		if status != 1 || !strings.Contains(output, "--- FAIL: TestFails") || !strings.Contains(output, "--- PASS: TestWarns") {
			t.Errorf("status %d, want 1 after both packages have run; output:\n%s", status, output)
		}
		if err == nil || !strings.Contains(err.Error(), "WARNING: planted") {
			t.Errorf("got %v, want the kernel's warning", err)
		}
	})
	t.Run("time-out", func(t *testing.T) {
		if _, _, err := runTests(t, guest.Config{Timeout: time.Millisecond}, "./testdata/warns"); !errors.Is(err, guest.ErrTimeout) {
			t.Errorf("got %v, want a time-out", err)
		}
	})
}

// The other hosts must learn of a failure at once, and go on with the next test.
func TestClusterReportsFailure(t *testing.T) {
	output, status, err := runTests(t, guest.Config{Hosts: 2, Timeout: 3 * time.Minute}, "./testdata/onehost")
	if status != 1 || err != nil {
		t.Errorf("got status %d and %v, want status 1", status, err)
	}
	for _, want := range []string{
		"the context ended: node1 has failed",
		"node1 is at the end of TestFailsOnOneHost",
		"node0: --- PASS: TestAfterAFailure",
		"node1: --- PASS: TestAfterAFailure",
		"node1: --- FAIL: TestExitsOnOneHost",
	} {
		if !strings.Contains(output, want) {
			t.Errorf("the output lacks %q", want)
		}
	}
	if t.Failed() {
		t.Log(output)
	}
}
