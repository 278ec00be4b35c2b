package main

import (
	"errors"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/perftest"
)

// addFlags gives every test every flag, so that one which does not suit it is refused with a reason.
func (b *benchmark) addFlags(cmd *cobra.Command) {
	o, flags := &b.options, cmd.Flags()
	flags.SortFlags = false
	number := func(value *int, name, short string, least, most int, usage string) {
		addNumberFlag(cmd, name, short, least, most, usage, func(n int) { *value = n })
	}
	seconds := func(value *time.Duration, name, short string, least int, usage string) {
		addNumberFlag(cmd, name, short, least, math.MaxInt32, usage, func(n int) { *value = time.Duration(n) * time.Second })
	}

	addDeviceFlag(cmd, &o.Device, onRouteOrFirst)
	addSpelling(cmd, "device", "ib-dev")
	number(&o.Port, "ib-port", "i", 1, 255, "use port `N` of the device (default: the first active one)")
	number(&o.GIDIndex, "gid-index", "x", 0, 255, "use the GID with index `N` (default: on RoCE, one on the route to the peer, and IPv4 if possible)")
	number(&o.PKeyIndex, "pkey_index", "", 0, math.MaxUint16, "use the partition with index `N` (default: the first of which the port is a full member)")
	number(&b.port, "port", "p", 1, 65535, "meet the peer on TCP port `N` (default 18515)")
	flags.BoolVar(&b.loopback, "loopback", false, "run both ends here, on one device")

	addSizeFlag(cmd, &o.Size, "s", "messages have `BYTES`, such as 64K or 1M (default: for bandwidth 65536, or the most that UD or SRD can send; 2 for latency; always 8 for atomics)")
	flags.BoolVarP(&o.AllSizes, "all", "a", false, "run every power of two from 2 bytes to 8 MiB, or to the longest message on UD and SRD")
	number(&o.Iterations, "iters", "n", 5, o.Test.MaxIterations(), "send `N` messages on each queue pair, at least 5 (default: 1000; 5000 for write_bw)")
	seconds(&o.Duration, "duration", "D", 1, "run for `SECONDS` instead of -n; not with -a or -e")
	seconds(&o.Margin, "margin", "f", 0, "leave `SECONDS` at each end of -D unmeasured (default: a quarter, rounded down)")
	flags.BoolVarP(&o.Bidirectional, "bidirectional", "b", false, "send both ways at once, and report the sum; for bandwidth only")
	flags.FuncP("connection", "c", "use the transport `TYPE`: "+perftest.Connections()+"; DC needs a ConnectX and SRD an EFA, UC only sends and writes, and UD only sends (default RC)", func(text string) (err error) {
		o.Transport, err = perftest.ParseTransport(text)
		return err
	})
	flags.FuncP("atomic_type", "A", "use the atomic operation `TYPE`: FETCH_AND_ADD (default) or CMP_AND_SWAP", b.setAtomicType)

	number(&o.QPs, "qp", "q", 1, 16384, "use `N` queue pairs; only 1 in a latency test (default 1)")
	number(&o.TxDepth, "tx-depth", "t", 1, 15000, "a send queue holds `N` requests (default: 128 for bandwidth, 1 for latency)")
	number(&o.RxDepth, "rx-depth", "r", 1, 16384, "a receive queue holds `N` requests; writes ignore it, and reads and atomics take only 1 (default: 512; up to 16000 on UC and UD)")
	number(&o.PostList, "post_list", "l", 1, 15000, "post `N` requests at a time, which must divide -n; only 1 in a latency test (default 1)")
	number(&o.CQMod, "cq-mod", "Q", 1, 1024, "ask for one completion in `N`, which must divide an -l above 1 (default: -l if given, else 100, or 1 above 8 KiB; always 1 on EFA)")
	number(&o.Inline, "inline_size", "I", 0, 1024, "send messages of up to `BYTES` inline (default: 0 for bandwidth; for latency 236 for sends, 188 on UD, 32 on EFA, and 220 for writes)")
	number(&o.Reads, "outs", "o", 0, 255, "have `N` reads or atomics in flight (default 16)")
	number(&o.MTU, "mtu", "m", 0, 4096, "packets hold at most `BYTES`; if the ends differ, the smaller applies (default: the most that the GID's interface takes)")
	number(&o.Timeout, "qp-timeout", "u", 0, 31, "resend after 4.096 µs times two to the `N` (default 14)")
	number(&o.ServiceLevel, "sl", "S", 0, 15, "use service level `N`")
	number(&o.TrafficClass, "tclass", "", 0, 255, "use traffic class `N`")
	flags.BoolVarP(&o.Events, "events", "e", false, "sleep until a completion comes, instead of polling; not for writes")

	flags.BoolVar(&o.Gbits, "report_gbits", false, "report Gb/s instead of MiB/s")
	flags.BoolVarP(&o.NoPeak, "noPeak", "N", false, "do not measure the peak bandwidth; implied by -D, and by -n above 20000")
	flags.BoolVarP(&o.Histogram, "report-histogram", "H", false, "draw a histogram of the latencies")
	addSpelling(cmd, "report-histogram", "report-histogrm")
	flags.Func("output", "print for each size only the average `FIGURE`: bandwidth, message_rate or latency", func(text string) (err error) {
		o.Figure, err = perftest.ParseFigure(text)
		return err
	})
	flags.BoolVar(&b.json, "json", false, "print JSON")
	flags.BoolP("CPU-freq", "F", false, "accepted for perftest's sake: our clock does not depend on the CPU's frequency")
}

func (b *benchmark) setAtomicType(text string) error {
	name := strings.ToUpper(strings.TrimSpace(text))
	if b.options.Test.Verb != perftest.Atomic {
		return errors.New("-A is only for atomic tests")
	}
	if name != perftest.FetchAddName && name != perftest.CompareSwapName {
		return fmt.Errorf("want %s or %s", perftest.FetchAddName, perftest.CompareSwapName)
	}
	b.options.CompareSwap = name == perftest.CompareSwapName
	return nil
}
