package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/railbench"
	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/rendezvous"
	"github.com/pureverbs/pureverbs/transfer"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A transferBenchmark is the command line of bench transfer.
type transferBenchmark struct {
	load           railbench.Load
	devices        []string
	host           string
	port           int
	json, loopback bool
}

const benchTransferHelp = `Move batches of scattered blocks over every rail between two hosts, compare both sides'
memory, and report the throughput of each rail and of all together. Without HOST, wait for
one client, whose flags set the load. The first round warms up, and is not timed. Each batch
in flight has its own memory, up to 16 GiB in all.

On an EFA without writes, the server carries out each write as a read, so the bytes count on
its rails. Use --read there to see each rail's part.`

func newBenchTransferCommand() *cobra.Command {
	b := &transferBenchmark{load: railbench.Load{BlockSize: 64 << 10, Blocks: 256, Batches: 2, Duration: 5 * time.Second}, port: 18516}
	cmd := &cobra.Command{
		Use:   "transfer [HOST]",
		Short: "Measure the throughput of package transfer, on each rail",
		Long:  benchTransferHelp,
		Example: "  pureverbs bench transfer                # on the server\n" +
			"  pureverbs bench transfer -s 8K server   # on the client",
		Args: b.check,
		RunE: b.run,
	}
	flags := cmd.Flags()
	flags.StringSliceVarP(&b.devices, "device", "d", nil, "use only the devices `NAME,...` (default: all)")
	addNumberFlag(cmd, "port", "p", 1, 65535, "meet on the TCP `PORT` (default 18516)", func(n int) { b.port = n })
	addSizeFlag(cmd, &b.load.BlockSize, "s", "move blocks of `SIZE` bytes (default 64K)")
	addNumberFlag(cmd, "blocks", "n", 1, 10_000_000, "put `N` blocks into a batch (default 256)", func(n int) { b.load.Blocks = n })
	addNumberFlag(cmd, "batches", "t", 1, 1024, "keep `N` batches in flight (default 2)", func(n int) { b.load.Batches = n })
	addNumberFlag(cmd, "duration", "D", 1, 86400, "submit batches for `SECONDS` (default 5)", func(n int) { b.load.Duration = time.Duration(n) * time.Second })
	flags.BoolVar(&b.load.Read, "read", false, "read from the server instead of writing to it")
	flags.BoolVar(&b.loopback, "loopback", false, "run both ends here")
	flags.BoolVar(&b.json, "json", false, "print JSON")
	return cmd
}

func (b *transferBenchmark) check(cmd *cobra.Command, args []string) (err error) {
	if b.host, err = optionalHost(cmd, args); err != nil {
		return err
	}
	if b.host != "" && b.loopback {
		return usageErrorf("--loopback runs both ends here, so it takes no HOST")
	}
	if err := b.load.Check(); err != nil {
		return usageErrorf("%v", err)
	}
	return nil
}

func (b *transferBenchmark) run(cmd *cobra.Command, _ []string) error {
	var config transfer.Config
	for _, name := range b.devices {
		device, err := uverbs.Open(name)
		if err != nil {
			return err
		}
		defer device.Close()
		config.Devices = append(config.Devices, device)
	}
	engine, err := transfer.New(config)
	if err != nil {
		return err
	}
	defer engine.Close()

	ctx := cmd.Context()
	var report railbench.Report
	switch {
	case b.loopback:
		report, err = railbench.Loopback(ctx, engine, config, b.load)
	case b.host == "":
		return b.serve(ctx, engine, cmd.ErrOrStderr())
	default:
		var conn net.Conn
		if conn, err = clientOf(cmd, b.host, b.port).Dial(ctx); err != nil {
			return fmt.Errorf("reach the server: %w; start `pureverbs bench transfer` there, with the same -p", err)
		}
		report, err = railbench.Measure(ctx, engine, conn, b.load)
	}
	if err != nil {
		return err
	}
	if b.json {
		return writeJSON(cmd.OutOrStdout(), report)
	}
	return writeRailTable(cmd.OutOrStdout(), report)
}

func (b *transferBenchmark) serve(ctx context.Context, engine *transfer.Engine, notices io.Writer) error {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", ":"+strconv.Itoa(b.port))
	if err != nil {
		return fmt.Errorf("%w; choose another port with -p", err)
	}
	fmt.Fprintf(notices, "waiting for a client on port %d\n", b.port)
	conn, err := rendezvous.Accept(ctx, listener)
	if err != nil {
		return err
	}
	return railbench.Serve(ctx, engine, conn)
}

func writeRailTable(w io.Writer, report railbench.Report) error {
	rows := [][]string{{"LOCAL", "REMOTE", "BYTES", "Gb/s", "STATE"}}
	for _, rail := range report.Rails {
		rows = append(rows, []string{rail.Local, cmp.Or(rail.Remote, "-"), strconv.FormatUint(rail.Bytes, 10), gigabits(rail.Gbps), cmp.Or(rail.Error, "up")})
	}
	rows = append(rows, []string{"all", "", strconv.FormatUint(report.Bytes, 10), gigabits(report.Gbps), fmt.Sprintf("checked, in %.2f s", report.Seconds)})
	return writeTable(w, rows)
}

func gigabits(rate float64) string { return strconv.FormatFloat(rate, 'g', 4, 64) }
