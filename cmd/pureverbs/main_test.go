package main

import (
	"context"
	"encoding/json"
	"errors"
	"strings"
	"syscall"
	"testing"

	"github.com/spf13/cobra"
)

type outcome struct {
	status         int
	stdout, stderr string
}

// execute runs a command line in this process.
func execute(ctx context.Context, args ...string) outcome {
	var stdout, stderr strings.Builder
	status := run(ctx, args, &stdout, &stderr)
	return outcome{status, stdout.String(), stderr.String()}
}

// want checks the status, and that each text is in one of the two outputs.
func (o outcome) want(t *testing.T, status int, texts ...string) {
	t.Helper()
	if o.status != status {
		t.Errorf("exit status %d, want %d:\n%s%s", o.status, status, o.stdout, o.stderr)
	}
	for _, text := range texts {
		if !strings.Contains(o.stdout+o.stderr, text) {
			t.Errorf("the output lacks %q:\n%s%s", text, o.stdout, o.stderr)
		}
	}
}

func decodeOutput[T any](t testing.TB, o outcome) (value T) {
	t.Helper()
	if err := json.Unmarshal([]byte(o.stdout), &value); err != nil {
		t.Fatalf("%v in %+v", err, o)
	}
	return value
}

func TestHelpEverywhere(t *testing.T) {
	var visit func(path []string, commands []*cobra.Command)
	visit = func(path []string, commands []*cobra.Command) {
		execute(t.Context(), append(path, "--help")...).want(t, 0, "Usage:", strings.Join(path, " "))
		for _, cmd := range commands {
			if cmd.Short == "" {
				t.Errorf("%v %s has no summary", path, cmd.Name())
			}
			visit(append(path, cmd.Name()), cmd.Commands())
		}
	}
	visit(nil, subcommands())
	execute(t.Context()).want(t, 0, "Available Commands:")
	execute(t.Context(), "help", "link", "add").want(t, 0, "link add NAME NETDEV")
	execute(t.Context(), "completion", "bash").want(t, 0, "__complete")
}

func TestUsageErrors(t *testing.T) {
	for line, text := range map[string]string{
		"nosuch":            `unknown command "nosuch"`,
		"versio":            "did you mean version?",
		"link ad x y":       "did you mean add?",
		"--nosuch":          "unknown flag",
		"--\x1b[2J":         `\x1b[2J`,
		"link add":          "missing NAME and NETDEV (see `pureverbs link add --help`)",
		"link del a b":      `unexpected argument "b"`,
		"link del a --now":  "unknown flag",
		"help nosuch":       `unknown command "nosuch"`,
		"help link ad":      "did you mean add?",
		"completion tcsh":   `unknown command "tcsh"`,
		"-v":                "unknown shorthand flag",
		"devices --json=no": "want true or false",
	} {
		got := execute(t.Context(), strings.Fields(line)...)
		got.want(t, exitUsage, text)
		if got.stdout != "" || strings.Count(got.stderr, "\n") != 1 {
			t.Errorf("%q: want one line on standard error alone, got %+v", line, got)
		}
	}
}

func TestFailureAndSignalStatus(t *testing.T) {
	execute(t.Context(), "link", "add", "a/b", "eth0").want(t, exitFailure, "pureverbs link add: ", "cannot hold '/'")
	ctx, cancel := context.WithCancelCause(t.Context())
	cancel(signalError{syscall.SIGINT})
	execute(ctx, "link", "add", "a/b", "eth0").want(t, 130, "stopped by a signal")
}

func TestPrintable(t *testing.T) {
	for text, want := range map[string]string{
		`mlx5_0 "größe" \`:   `mlx5_0 "größe" \`,
		"a\x1b]0;b\a\r\n\tc": `a\x1b]0;b\a\r\n\tc`,
		"\xff\u009b\u202e":   `\xff\u009b\u202e`,
	} {
		if got := printable(text); got != want {
			t.Errorf("printable(%q) = %s, want %s", text, got, want)
		}
	}
	if got := oneLine(errors.Join(errors.New("a"), errors.New("b\x1b"))); got != `a; b\x1b` {
		t.Errorf("oneLine = %s", got)
	}
}
