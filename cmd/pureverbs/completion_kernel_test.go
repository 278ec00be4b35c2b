//go:build kernel && linux

package main

import (
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/internal/test/testlink"
)

func TestEveryDeviceFlagCompletes(t *testing.T) {
	name := testbed.One(t).Name
	var visit func(cmd *cobra.Command)
	visit = func(cmd *cobra.Command) {
		for _, flag := range []string{"device", "ib-dev"} {
			if cmd.Flags().Lookup(flag) != nil {
				line := strings.Replace(cmd.CommandPath(), "pureverbs", "__complete", 1) + " --" + flag + " "
				execute(t.Context(), strings.Split(line, " ")...).want(t, 0, name+"\t")
			}
		}
		for _, child := range cmd.Commands() {
			visit(child)
		}
	}
	visit(newRoot(io.Discard, io.Discard))
}

// The device's name would create a file if bash took it for code.
func TestBashCompletesDevicesAsText(t *testing.T) {
	testlink.Rxe(t, "tabbed").Rename(t, "odd$(>oops)")
	bash := exec.CommandContext(testbed.Context(t), "bash", "-c", `
		source /usr/share/bash-completion/bash_completion
		source <(pureverbs completion bash)
		for COMP_LINE in 'pureverbs demo -d od' 'pureverbs link del od' 'pureverbs counters -d a,od'; do
			read -ra COMP_WORDS <<<"$COMP_LINE"
			COMP_CWORD=3 COMP_POINT=${#COMP_LINE}
			__start_pureverbs 2>/dev/null
			eval "echo ${COMPREPLY[*]}"
		done`)
	bash.Dir = t.TempDir()
	output, err := bash.CombinedOutput()
	if want := "odd$(>oops)\nodd$(>oops)\na,odd$(>oops)\n"; err != nil || string(output) != want {
		t.Errorf("bash gives %q and %v, want %q", output, err, want)
	}
	_, err = os.Stat(filepath.Join(bash.Dir, "oops"))
	expect.Error(t, err, os.ErrNotExist)
}
