// Command pureverbs lists, checks, exercises and measures RDMA devices.
// Run `pureverbs --help` for its subcommands.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
)

func subcommands() []*cobra.Command {
	return []*cobra.Command{
		newBenchCommand(),
		newCastCommand(),
		newCheckCommand(),
		newCountersCommand(),
		newDemoCommand(),
		newDevicesCommand(),
		newDoctorCommand(),
		newLinkCommand(),
		newPingpongCommand(),
		newRpingCommand(),
		newTopoCommand(),
		newVersionCommand(),
	}
}

// The exit statuses. A signal gives exitSignal plus its number, as in a shell.
const (
	exitFailure = 1
	exitUsage   = 2
	exitSignal  = 128
)

func main() {
	os.Exit(run(untilSignal(), os.Args[1:], os.Stdout, os.Stderr))
}

type signalError struct{ signal syscall.Signal }

func (e signalError) Error() string { return "stopped by a signal: " + e.signal.String() }

// untilSignal returns a context that the first signal to stop cancels. A second one ends the
// process at once, except SIGHUP, which a lost terminal and its shell both send.
func untilSignal() context.Context {
	ctx, cancel := context.WithCancelCause(context.Background())
	signals := make(chan os.Signal, 1)
	stops := []os.Signal{os.Interrupt, syscall.SIGTERM, syscall.SIGQUIT}
	signal.Notify(signals, stops...)
	if !signal.Ignored(syscall.SIGHUP) { // as it is under nohup
		signal.Notify(signals, syscall.SIGHUP)
	}
	go func() {
		received, _ := (<-signals).(syscall.Signal)
		signal.Reset(stops...)
		cancel(signalError{received})
	}()
	return ctx
}

const rootHelp = `List, check, exercise and measure RDMA devices, with no C library.

Flags may stand before or after arguments. A HOST is a name or an IP address, without a port.
-d takes the name of a device, or of a network interface that leads to one. A size may be
written 4096, 64K, 1M or 1G. JSON keys are in snake case, and those of times end in their unit.

An error is one line on standard error. Text from a device or a peer is escaped before it
reaches a terminal, and progress is shown only on a terminal.

The exit status is 0 on success, 1 on failure, 2 for a mistake in the command line, and 128
plus the signal's number after SIGHUP, SIGINT, SIGQUIT or SIGTERM. While the command cleans up,
a further SIGINT, SIGQUIT or SIGTERM ends it at once. nohup works as usual.`

// newRoot returns the whole command. A subcommand's Args checks its command line,
// and touches nothing; its RunE does the work.
func newRoot(stdout, stderr io.Writer) *cobra.Command {
	root := &cobra.Command{
		Use:           "pureverbs",
		Short:         "RDMA in pure Go",
		Long:          rootHelp,
		Version:       version(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.Flags().Bool("version", false, "print the version") // without cobra's -v, which means verbose below
	root.SetVersionTemplate("pureverbs {{.Version}}\n")
	root.SetOut(stdout)
	root.SetErr(stderr)
	root.AddCommand(subcommands()...)
	root.InitDefaultCompletionCmd()
	root.InitDefaultHelpCmd()
	help, _, _ := root.Find([]string{"help"})
	help.Args = checkHelpTopic
	return root
}

// run runs one command line and returns its exit status.
func run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	return runRoot(ctx, newRoot(stdout, stderr), args)
}

func runRoot(ctx context.Context, root *cobra.Command, args []string) int {
	root.SetArgs(append([]string{}, args...)) // cobra takes nil for os.Args
	var started bool
	prepare(root, &started)
	if isCompletionRequest(args) {
		addCompletions(root)
	}

	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return 0
	}
	status, hint := exitFailure, ""
	if stop, ok := errors.AsType[signalError](context.Cause(ctx)); ok {
		status, err = exitSignal+int(stop.signal), stop
	} else if _, ok := errors.AsType[usageError](err); ok || !started {
		status, err, hint = exitUsage, withoutStrconv(err), fmt.Sprintf(" (see `%s --help`)", cmd.CommandPath())
	}
	fmt.Fprintf(root.ErrOrStderr(), "%s: %s%s\n", cmd.CommandPath(), oneLine(err), hint)
	return status
}

// prepare makes each command note that it has started, since whatever fails
// earlier is a mistake in the command line. It also makes a command that only
// holds others refuse an unknown one, where cobra would print help and succeed.
func prepare(cmd *cobra.Command, started *bool) {
	for _, child := range cmd.Commands() {
		prepare(child, started)
	}
	if !cmd.Runnable() {
		cmd.Args, cmd.RunE, cmd.SuggestionsMinimumDistance = cobra.ArbitraryArgs, helpOrRefuse, 2
	}
	if action := cmd.RunE; action != nil {
		cmd.RunE = func(cmd *cobra.Command, args []string) error {
			*started = true
			return action(cmd, args)
		}
	}
}

// checkHelpTopic refuses `pureverbs help nosuch`, where cobra would print the nearest help and succeed.
func checkHelpTopic(help *cobra.Command, args []string) error {
	topic, rest, err := help.Root().Find(args)
	if err != nil || len(rest) == 0 {
		return err
	}
	return helpOrRefuse(topic, rest)
}

func helpOrRefuse(cmd *cobra.Command, args []string) error {
	if len(args) == 0 {
		return cmd.Help()
	}
	if similar := cmd.SuggestionsFor(args[0]); len(similar) > 0 {
		return usageErrorf("unknown command %q: did you mean %s?", args[0], strings.Join(similar, " or "))
	}
	return usageErrorf("unknown command %q", args[0])
}

// A usageError is a mistake in the command line that a subcommand finds itself.
type usageError struct{ error }

func usageErrorf(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// namedArgs accepts exactly the named arguments, and names those that are missing.
func namedArgs(names ...string) cobra.PositionalArgs {
	return func(_ *cobra.Command, args []string) error {
		switch {
		case len(args) < len(names):
			return usageErrorf("missing %s", strings.Join(names[len(args):], " and "))
		case len(args) > len(names):
			return usageErrorf("unexpected argument %q", args[len(names)])
		}
		return nil
	}
}
