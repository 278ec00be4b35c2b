package main

import (
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/perftest"
	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/rendezvous"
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
	cmd.AddCommand(newBenchTransferCommand())
	names = append(names, "transfer")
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
	host           string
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
	out := perftest.Output{Table: cmd.OutOrStdout(), Progress: cmd.ErrOrStderr()}
	if b.json {
		out.Table = nil
	}
	report, err := b.measure(cmd, out)
	if err != nil || !b.json {
		return err
	}
	return writeJSON(cmd.OutOrStdout(), report)
}

func (b *benchmark) measure(cmd *cobra.Command, out perftest.Output) (report perftest.Report, err error) {
	// The device depends on the peer, but a bad setting should show before a peer is used up.
	err = b.onDevice(netip.Addr{}, func(host *perftest.Host) (err error) {
		if b.loopback {
			report, err = host.Loopback(cmd.Context(), out)
		}
		return err
	})
	if err != nil || b.loopback {
		return report, err
	}
	meet, role := b.accept, perftest.Server
	if b.host != "" {
		meet, role = b.dial, perftest.Client
	}
	conn, err := meet(cmd)
	if err != nil {
		return report, err
	}
	defer conn.Close()
	err = b.onDevice(rendezvous.PeerAddr(conn), func(host *perftest.Host) (err error) {
		report, err = host.Run(cmd.Context(), conn, role, out)
		return err
	})
	return report, err
}

// onDevice calls use with the test, prepared on the device for peer.
func (b *benchmark) onDevice(peer netip.Addr, use func(*perftest.Host) error) error {
	device, err := rendezvous.Open(b.options.Device, peer)
	if err != nil {
		return err
	}
	defer device.Close()
	host, err := perftest.Prepare(device, b.options)
	if err != nil {
		return err
	}
	return use(host)
}

func (b *benchmark) dial(cmd *cobra.Command) (net.Conn, error) {
	conn, err := clientOf(cmd, b.host, b.port).Dial(cmd.Context())
	if err != nil {
		return nil, fmt.Errorf("reach the server: %w; start %v there, with the same -p", err, b.options.Test)
	}
	return conn, nil
}

func (b *benchmark) accept(cmd *cobra.Command) (net.Conn, error) {
	listener, err := new(net.ListenConfig).Listen(cmd.Context(), "tcp", ":"+strconv.Itoa(b.port))
	if err != nil {
		return nil, fmt.Errorf("%w; choose another port with -p", err)
	}
	if b.options.Figure == "" {
		notices := cmd.OutOrStdout()
		if b.json {
			notices = cmd.ErrOrStderr()
		}
		const notice = "* Waiting for client to connect... *"
		fmt.Fprintf(notices, "\n%s\n%s\n%[1]s\n", strings.Repeat("*", len(notice)), notice)
	}
	return rendezvous.Accept(cmd.Context(), listener)
}
