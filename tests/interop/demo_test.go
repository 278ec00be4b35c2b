//go:build kernel

package interop

import (
	"debug/elf"
	"os/exec"
	"slices"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
)

func TestDemoRunsOnTheRealDevice(t *testing.T) {
	first, last := testbed.Pair(t)
	start(t, "pureverbs demo").want(0, "Device: "+first.Name+" (", "every byte checked")
	start(t, "pureverbs demo -d "+last.Name).want(0, "Device: "+last.Name+" (", "every byte checked")
}

func TestCommandIsStatic(t *testing.T) {
	path, err := exec.LookPath("pureverbs")
	expect.OK(t, err)
	file, err := elf.Open(path)
	expect.OK(t, err)
	defer file.Close()
	if slices.ContainsFunc(file.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP || p.Type == elf.PT_DYNAMIC }) {
		t.Errorf("%s is linked dynamically", path)
	}
}
