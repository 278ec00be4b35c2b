//go:build system && linux && amd64

package kernel

import (
	"os"
	"os/exec"
	"testing"
)

// An amd64 machine runs programs for 386, which stands here for every
// architecture without real devices, and for every one with 32 bits.
func TestOn386(t *testing.T) {
	cmd := exec.CommandContext(t.Context(), "go", "test", "-vet=off", "-short", ".", "../../tests/conformance", "../../tests/conformance/sequences")
	cmd.Env = append(os.Environ(), "GOARCH=386", "CGO_ENABLED=0")
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
}
