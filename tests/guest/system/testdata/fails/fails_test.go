//go:build kernel

package fails

import "testing"

func TestFails(t *testing.T) { t.Error("planted") }
