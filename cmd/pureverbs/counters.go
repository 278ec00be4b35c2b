package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/portcounters"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/progress"
)

// The kernel caches a driver's counters for 10 ms, which would distort the rates of shorter intervals.
const shortestInterval, longestInterval = 100 * time.Millisecond, 24 * time.Hour

// A counterWatch is the command line of counters.
type counterWatch struct {
	devices  []string
	interval time.Duration
	reports  int // 0 for no end
	json     bool
	redraw   bool // whether each report replaces the previous one on a terminal
}

func newCountersCommand() *cobra.Command {
	w := &counterWatch{interval: time.Second, reports: 1}
	cmd := &cobra.Command{
		Use:   "counters",
		Short: "Show each port's rates and errors",
		Long: "Show how fast each RDMA port sends and receives, for all programs together, and which of its\n" +
			"error counters have risen. A terminal is redrawn after each interval, until you press Ctrl-C.\n" +
			"A pipe, a file and --json get one report, unless -n asks for more.\n\n" +
			"An error counts lost or damaged packets, failed requests or faults of the link. A notice counts\n" +
			"what a sound fabric does too, such as slowing a sender down, and is shown only while it rises.\n" +
			"A rate is \"-\" if the device does not count it: Soft-RoCE counts packets but no bytes.\n\n" +
			"The command opens no device and needs no privileges. It also lists devices that pureverbs cannot drive.\n\n" +
			"With --json each report is one line, with format, time and ports. A port has device, port, active,\n" +
			"interval_seconds, the rates that it counts (such as sent_bytes_per_second), troubles (its errors\n" +
			"and notices), counters (all that the kernel has), and error if they could not be read.",
		Example: "  pureverbs counters\n  pureverbs counters -d mlx5_0,mlx5_1 -i 10 -n 0 --json >>counters.jsonl",
		Args:    namedArgs(),
		RunE: func(cmd *cobra.Command, _ []string) error {
			w.redraw = !w.json && progress.Columns(cmd.OutOrStdout()) > 0
			if w.redraw && !cmd.Flags().Changed("count") {
				w.reports = 0
			}
			return w.run(cmd.Context(), kernel.Host(), cmd.OutOrStdout())
		},
	}
	flags := cmd.Flags()
	flags.StringSliceVarP(&w.devices, "device", "d", nil, "show only the devices `NAME,...`, or those that these interfaces lead to (default: all)")
	flags.FuncP("interval", "i", "measure for `TIME`, in seconds or as in 500ms (default 1s)", w.setInterval)
	addNumberFlag(cmd, "count", "n", 0, math.MaxInt32, "stop after `N` reports; 0 is never", func(n int) { w.reports = n })
	flags.BoolVar(&w.json, "json", false, "print each report as a line of JSON")
	return cmd
}

// setInterval takes a bare number as seconds, as watch and vmstat do.
func (w *counterWatch) setInterval(text string) error {
	text = strings.ToLower(strings.TrimSpace(text))
	interval, err := time.ParseDuration(text)
	if err != nil {
		interval, err = time.ParseDuration(text + "s")
	}
	if err != nil || interval < shortestInterval || interval > longestInterval {
		return fmt.Errorf("want a time from %v to %gh, such as 2 or 500ms", shortestInterval, longestInterval.Hours())
	}
	w.interval = interval
	return nil
}

func (w *counterWatch) run(ctx context.Context, system kernel.System, out io.Writer) error {
	// No name of a device or an interface holds white space, so that may separate names as a comma does.
	monitor, err := portcounters.NewMonitor(system, strings.Fields(strings.Join(w.devices, " ")))
	if err != nil {
		return err
	}
	for done := 0; w.reports == 0 || done < w.reports; done++ {
		// A ticker would follow a stalled write with an interval too short to measure.
		select {
		case <-time.After(w.interval):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		report, err := monitor.Next()
		if err != nil {
			return err
		}
		if err := w.write(out, report, done == 0); err != nil {
			return err
		}
	}
	return nil
}

// write sends a report in one piece, so that a terminal does not flicker.
func (w *counterWatch) write(out io.Writer, report portcounters.Report, first bool) error {
	if w.json {
		return json.NewEncoder(out).Encode(report)
	}
	const clearScreen = "\x1b[H\x1b[J"
	var text bytes.Buffer
	switch {
	case w.redraw && w.reports != 1:
		text.WriteString(clearScreen)
	case !first:
		text.WriteString("\n")
	}
	if w.reports != 1 {
		fmt.Fprintf(&text, "%s, every %v\n", report.Time.Local().Format(time.DateTime), w.interval)
	}
	if err := writeTable(&text, append(rateRows(report), troubleRows(report)...)); err != nil {
		return err
	}
	_, err := text.WriteTo(out)
	return err
}

func rateRows(report portcounters.Report) [][]string {
	format := func(rate *float64, scale float64, decimals int) string {
		if rate == nil {
			return "-"
		}
		return strconv.FormatFloat(*rate*scale, 'f', decimals, 64)
	}
	const gigabitsPerByte = 8e-9
	rows := [][]string{{"DEVICE", "PORT", "STATE", "TX Gb/s", "RX Gb/s", "TX PACKETS/s", "RX PACKETS/s", "NEW ERRORS"}}
	var unreadable [][]string
	for _, p := range report.Ports {
		var risen uint64
		for _, change := range p.Troubles {
			if change.Severity == portcounters.Error {
				risen += change.Increase
			}
		}
		state, newErrors := "down", strconv.FormatUint(risen, 10)
		switch {
		case p.Error != "":
			state, newErrors = "unknown", "-"
			unreadable = append(unreadable, nil, []string{fmt.Sprintf("%s port %d: %s", p.Device, p.Number, p.Error)})
		case p.Active:
			state = "active"
		}
		rows = append(rows, []string{
			p.Device, strconv.Itoa(p.Number), state, format(p.SentBytes, gigabitsPerByte, 3), format(p.ReceivedBytes, gigabitsPerByte, 3),
			format(p.SentPackets, 1, 0), format(p.ReceivedPackets, 1, 0), newErrors,
		})
	}
	return append(rows, unreadable...)
}

// troubleRows lists each error that was ever counted, and each notice that has just risen.
func troubleRows(report portcounters.Report) (rows [][]string) {
	for _, p := range report.Ports {
		for _, change := range p.Troubles {
			if change.Severity == portcounters.Notice && change.Increase == 0 {
				continue
			}
			meaning := string(change.Severity) + ": " + change.Meaning
			if change.Saturated {
				meaning += " (the counter is full, and hides further events until it is cleared)"
			} else if change.Restarted {
				meaning += " (the counter has started again)"
			}
			rows = append(rows, []string{
				p.Device, strconv.Itoa(p.Number), change.Name, strconv.FormatUint(change.Increase, 10), strconv.FormatUint(change.Total, 10), meaning,
			})
		}
	}
	if rows == nil {
		return nil
	}
	return append([][]string{nil, {"DEVICE", "PORT", "COUNTER", "NEW", "TOTAL", "MEANING"}}, rows...)
}
