package main

import (
	"context"
	"fmt"
	"io"
	"net"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/perftest"
	"github.com/pureverbs/pureverbs/uverbs"
)

func newBenchCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "bench",
		Short: "Measure bandwidth and latency, against pureverbs or perftest",
		Long: "Measure bandwidth and latency with the tests, flags and protocol of perftest, so that\n" +
			"either end can be ib_write_bw or one of its kin. Give both ends the same flags.",
		Example: "  pureverbs bench write_bw -s 1M           # on the server\n" +
			"  pureverbs bench write_bw -s 1M server    # on the client\n" +
			"  pureverbs bench send_lat --loopback -H   # both ends here",
	}
	var names []string
	for _, test := range perftest.Tests() {
		cmd.AddCommand(newBenchTestCommand(test))
		names = append(names, test.String())
	}
	// The flags belong to the tests, so a misspelt test would otherwise show as an unknown flag.
	cmd.SetFlagErrorFunc(func(cmd *cobra.Command, _ error) error {
		if args := cmd.Flags().Args(); len(args) > 0 {
			return usageErrorf("unknown test %q; choose one of %s", args[0], strings.Join(names, ", "))
		}
		return usageErrorf("name the test before its flags: one of %s", strings.Join(names, ", "))
	})
	return cmd
}

// A benchmark is the command line of one test.
type benchmark struct {
	options        perftest.Options
	device, host   string
	port           int
	json, loopback bool
}

func newBenchTestCommand(test perftest.Test) *cobra.Command {
	const perftestPort = 18515
	b := &benchmark{options: perftest.Defaults(test), port: perftestPort}
	quantity := "bandwidth"
	if test.Latency {
		quantity = "latency"
	}
	summary := fmt.Sprintf("Measure the %s of %ss, as ib_%v does", quantity, test.Verb, test)
	cmd := &cobra.Command{
		Use:     test.String() + " [HOST]",
		Aliases: []string{"ib_" + test.String()},
		Short:   summary,
		Long:    summary + ".\nWithout HOST, wait for one client. Give both ends the same flags.",
		Args:    b.check,
		RunE:    b.run,
	}
	b.addFlags(cmd)
	addForeignFlags(cmd)
	acceptPrefixes(cmd)
	return cmd
}

func (b *benchmark) check(cmd *cobra.Command, args []string) (err error) {
	if err := b.refuseMissingFlags(cmd); err != nil {
		return err
	}
	if b.json && b.options.Figure != "" {
		return usageErrorf("--output and --json cannot be combined")
	}
	if b.host, err = optionalHost(cmd, args); err != nil {
		return err
	}
	if b.host != "" && b.loopback {
		return usageErrorf("--loopback runs both ends here, so it takes no HOST")
	}
	return b.options.Check()
}

func (b *benchmark) run(cmd *cobra.Command, _ []string) error {
	device, err := uverbs.Open(b.device)
	if err != nil {
		return err
	}
	defer device.Close()
	host, err := perftest.Prepare(device, b.options)
	if err != nil {
		return err
	}

	out, notices := perftest.Output{Table: cmd.OutOrStdout(), Progress: cmd.ErrOrStderr()}, cmd.OutOrStdout()
	if b.json {
		out.Table, notices = nil, cmd.ErrOrStderr()
	} else if b.options.Figure != "" {
		notices = io.Discard
	}
	var report perftest.Report
	switch {
	case b.loopback:
		report, err = host.Loopback(cmd.Context(), out)
	case b.host != "":
		report, err = host.Dial(cmd.Context(), clientOf(cmd, b.host, b.port), out)
	default:
		report, err = b.serve(cmd.Context(), host, out, notices)
	}
	if err != nil || !b.json {
		return err
	}
	return writeJSON(cmd.OutOrStdout(), report)
}

func (b *benchmark) serve(ctx context.Context, host *perftest.Host, out perftest.Output, notices io.Writer) (perftest.Report, error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", ":"+strconv.Itoa(b.port))
	if err != nil {
		return perftest.Report{}, fmt.Errorf("%w; choose another port with -p", err)
	}
	const notice = "* Waiting for client to connect... *"
	fmt.Fprintf(notices, "\n%s\n%s\n%[1]s\n", strings.Repeat("*", len(notice)), notice)
	return host.Serve(ctx, listener, out)
}
