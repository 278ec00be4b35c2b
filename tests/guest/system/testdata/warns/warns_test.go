//go:build kernel

package warns

import (
	"os"
	"testing"
)

// TestWarns passes, but leaves in the guest's kernel log what a warning would.
func TestWarns(t *testing.T) {
	if os.Getenv("PUREVERBS_TEST_DEVICES") == "" {
		t.Fatal("this test belongs in a guest")
	}
	if err := os.WriteFile("/dev/kmsg", []byte("<4>WARNING: planted\n"), 0); err != nil {
		t.Fatal(err)
	}
}
