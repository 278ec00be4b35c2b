//go:build system

package provider

import (
	"os/exec"
	"regexp"
	"testing"
)

// A provider that kept a lent slice would corrupt its caller's stack. The compiler's escape analysis proves that none does.
func TestNoProviderKeepsALentSlice(t *testing.T) {
	out, err := exec.CommandContext(t.Context(), "go", "build", "-gcflags=-m", ".", "../../provider/...", "../../uverbs").CombinedOutput()
	if err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	// Each file that has one of the methods calls the slice reqs or dst.
	verdicts := regexp.MustCompile(`(?m)^\S+: (reqs|dst) does not escape$`).FindAll(out, -1)
	if len(verdicts) < 10 {
		t.Fatalf("the compiler cleared only %d parameters; has its output changed?", len(verdicts))
	}
	for _, leak := range regexp.MustCompile(`(?m)^\S+: (leaking param( content)?|moved to heap): (reqs|dst)$`).FindAll(out, -1) {
		t.Errorf("%s", leak)
	}
}
