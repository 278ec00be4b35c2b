package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/pureverbs/pureverbs/internal/numa"
	"github.com/pureverbs/pureverbs/internal/progress"
	"github.com/pureverbs/pureverbs/uverbs"
)

type topoOptions struct {
	reads int
	load  bool
}

const topoHelp = `Time 1-byte reads over a queue pair connected to itself, with the thread and its memory on
each NUMA node in turn. Print the minimum, median, 99th percentile and maximum, and name the
node with the lowest median, its lead over the next, and the node that the kernel reports.

A node without a processor or memory that the process may use is skipped, with a note. On
Soft-RoCE the processor does the reading, so the times show scheduling and not distance.
In the JSON, "numa_node" is the kernel's node, or -1.`

func newTopoCommand() *cobra.Command {
	const maxReads = 10_000_000
	var (
		options topoOptions
		device  string
		asJSON  bool
	)
	cmd := &cobra.Command{
		Use:     "topo",
		Short:   "Find the NUMA node nearest a device",
		Long:    topoHelp,
		Example: "  pureverbs topo -d mlx5_0 --load",
		Args: func(cmd *cobra.Command, args []string) error {
			if options.reads < 1 || options.reads > maxReads {
				return usageErrorf("-n is %d, but must be from 1 to %d", options.reads, maxReads)
			}
			return namedArgs()(cmd, args)
		},
		RunE: func(cmd *cobra.Command, _ []string) error {
			nodes, err := numa.Nodes()
			if err != nil {
				return err
			}
			dev, err := uverbs.Open(device)
			if err != nil {
				return err
			}
			defer dev.Close()
			result, err := measureTopology(cmd.Context(), dev, nodes, options, cmd.ErrOrStderr())
			if err != nil {
				return err
			}
			if asJSON {
				return writeJSON(cmd.OutOrStdout(), result)
			}
			return result.write(cmd.OutOrStdout())
		},
	}
	addDeviceFlag(cmd, &device, "the first usable device")
	cmd.Flags().IntVarP(&options.reads, "reads", "n", 10000, "time `N` reads from each node, at most 10,000,000, after up to 100 untimed ones")
	cmd.Flags().BoolVar(&options.load, "load", false, "keep four 256 KiB reads of the same node's memory in flight on a second queue pair")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

type topology struct {
	Device     string        `json:"device"`
	Software   bool          `json:"software"`
	KernelNode int           `json:"numa_node"`
	Nearest    int           `json:"nearest_node"`
	Nodes      []nodeLatency `json:"nodes"`
}

type nodeLatency struct {
	Node      int     `json:"number"`
	CPUs      int     `json:"cpus"`
	Skipped   string  `json:"skipped,omitempty"`
	Min       float64 `json:"min_usec"`
	Median    float64 `json:"median_usec"`
	P99       float64 `json:"p99_usec"`
	Max       float64 `json:"max_usec"`
	LoadBytes int64   `json:"load_bytes"`
}

// summarize takes percentiles by nearest rank. It sorts times, which must not be empty.
func (l *nodeLatency) summarize(times []time.Duration) {
	slices.Sort(times)
	percentile := func(p int) float64 {
		return float64(times[max((len(times)*p+99)/100-1, 0)]) / float64(time.Microsecond)
	}
	l.Min, l.Median, l.P99, l.Max = percentile(0), percentile(50), percentile(99), percentile(100)
}

func measureTopology(ctx context.Context, dev *uverbs.Device, nodes []numa.Node, options topoOptions, terminal io.Writer) (topology, error) {
	info := dev.Info()
	result := topology{Device: info.Name, Software: info.PCI == "", KernelNode: info.NUMANode}
	for _, node := range nodes {
		latency := nodeLatency{Node: node.ID, CPUs: len(node.CPUs)}
		var err error
		if len(node.CPUs) == 0 {
			latency.Skipped = "no processor that this process may use"
		} else {
			bar := progress.Start(terminal, fmt.Sprint("node ", node.ID), int64(options.reads))
			err = latency.measure(ctx, dev, node, options, bar)
			bar.Finish()
		}
		if errors.Is(err, numa.ErrNoMemory) {
			latency.Skipped = numa.ErrNoMemory.Error()
		} else if err != nil {
			return result, fmt.Errorf("read from NUMA node %d: %w", node.ID, err)
		}
		result.Nodes = append(result.Nodes, latency)
	}
	measured := result.measured()
	if len(measured) == 0 {
		return result, errors.New("no NUMA node has both a processor and memory for this process: widen its cpuset")
	}
	result.Nearest = measured[0].Node
	return result, nil
}

// measured returns the nodes that were not skipped, nearest first.
func (t topology) measured() []nodeLatency {
	nodes := slices.DeleteFunc(slices.Clone(t.Nodes), func(l nodeLatency) bool { return l.Skipped != "" })
	slices.SortStableFunc(nodes, func(a, b nodeLatency) int { return cmp.Compare(a.Median, b.Median) })
	return nodes
}

func (t topology) write(w io.Writer) error {
	micros := func(usec float64) string { return fmt.Sprintf("%.2f", usec) }
	rows := [][]string{{"NODE", "CPUS", "MIN µs", "MEDIAN µs", "P99 µs", "MAX µs"}}
	var notes []string
	for _, l := range t.Nodes {
		if l.Skipped != "" {
			notes = append(notes, fmt.Sprintf("Node %d was skipped: it has %s.", l.Node, l.Skipped))
			continue
		}
		rows = append(rows, []string{strconv.Itoa(l.Node), strconv.Itoa(l.CPUs), micros(l.Min), micros(l.Median), micros(l.P99), micros(l.Max)})
	}
	if nodes := t.measured(); len(nodes) == 1 {
		notes = append(notes, fmt.Sprintf("Node %d is nearest to %s, as the only one measured.", t.Nearest, t.Device))
	} else {
		notes = append(notes, fmt.Sprintf("Node %d is nearest to %s, by %s µs in the median.", t.Nearest, t.Device, micros(nodes[1].Median-nodes[0].Median)))
	}
	if t.KernelNode >= 0 {
		notes = append(notes, fmt.Sprintf("The kernel places %s on node %d.", t.Device, t.KernelNode))
	}
	if t.Software {
		notes = append(notes, "This is a software device, so the times show scheduling and not distance.")
	}
	rows = append(rows, nil)
	for _, note := range notes {
		rows = append(rows, []string{note})
	}
	return writeTable(w, rows)
}
