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

const benchHelp = `Measure bandwidth and latency with the tests, flags and protocol of perftest, so that
either end can be ib_write_bw or one of its kin. Give both ends the same test and flags,
apart from -d, -i, -x, --pkey_index and those that shape the output: the protocol does not
tell one end the other's settings. On EFA, give both ends -c SRD, and perftest also -x 0.

The server listens on every address, takes the first client without authentication, and
exits after one test. The client waits up to 10 seconds for the server to listen.

Tests
  The bandwidth tests keep the queue full. The server of send_bw prints the rate at which it
  received. The other servers print the client's figures, and with -a those of the last size.
  send_lat and write_lat measure half the round trip of a ping-pong, and each end prints its own
  figures. read_lat and atomic_lat measure a whole round trip, and their server prints none.

Figures
  The average bandwidth is all bytes divided by the time from the first post to the last
  completion. The peak is the best rate over any sequence of consecutive messages, from the post
  of its first to the completion of its last. The table's MB/sec is MiB/s, as in perftest.
  A latency sample is the time from one post to the next, so N messages give N - 1 samples. As
  in perftest, t_avg, t_typical (the median) and t_stdev leave out the two slowest samples, and
  t_max is the second slowest. The histogram has all samples, in four buckets to each power of
  two. With -D, a latency test gives only the average, the round trips a second and the histogram.

Devices and addresses
  The ends exchange their addresses over TCP, which need not run on the RDMA network. If the
  route to the peer leaves through an RDMA device, that device is used, with a GID of the route's
  interface: IPv4 if it has one, as perftest prefers. Otherwise the first usable device is used,
  with the GID that most peers can reach: RoCE v2, and IPv4 before IPv6, with link-local addresses
  last. If -d names an interface that has an address, such as a VLAN, the GID is one of its own.
  On InfiniBand the port needs no IP address, and the ends swap GIDs only with -x or if the port
  requires routing headers, as a virtual function may. The protocol does not carry the partition,
  so if the ends' tables differ, give each the --pkey_index of one that they share.

perftest's other flags
  An unambiguous prefix stands for a long flag. Of perftest's other flags, up to its version 6.29,
  bench ignores those on which perftest does not act in the test at hand (such as --retry_count),
  and those that choose how it calls libibverbs or ask for what bench does anyway (such as
  --use_old_post_send and --ipv6-addr). It refuses by name those that ask for something that it
  lacks, such as -R, --use-srq, --use_cuda and -c XRC.
  bench reports protocol version 6.06, and accepts peers from 5.70 on. It also compares options
  with a peer of release 26.01.5, which demands that. All eight tests have run in both roles
  against Debian's perftest 4.5-0.17, on Soft-RoCE and on a model of a ConnectX.

JSON
  --json prints one object when the test has succeeded, and everything else on standard error.
  It has "test", "role", the "settings" in force, the "local" and "remote" address of each queue
  pair, and "results", with a "bandwidth" or a "latency" for each size.

When a test does not finish
  "the peer went away": the other end failed or was stopped, and its output says why. write_lat
    takes five seconds to say so.
  "its host has not answered for 15s": the other host has died, or the network is cut. A peer
    that is only busy or stopped does not cause this.
  "nothing has completed for 20s": RDMA traffic does not pass although TCP does (try pureverbs
    doctor), the ends have different -n, or UC or UD lost a message. The limit is longer
    for large messages.
  "different IP versions": one end chose an IPv6 GID. Pick matching ones with -x.
  A remote access error: the ends run different tests, or the server has a smaller -s.`

func newBenchCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "bench",
		Short: "Measure bandwidth and latency, against pureverbs or perftest",
		Long:  benchHelp,
		Example: "  pureverbs bench write_bw -s 1M           # on the server\n" +
			"  pureverbs bench write_bw -s 1M server    # on the client\n" +
			"  pureverbs bench send_lat --loopback -H   # both ends here\n" +
			"  pureverbs bench read_bw --loopback -a --json | jq -r '.results[] | [.bytes, .bandwidth.average] | @csv'",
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
		Long:    summary + ".\nWithout HOST, wait for one client. Give both ends the same flags.\n`pureverbs bench --help` explains the figures. The buffers of all queue pairs together may take 16 GiB.",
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
