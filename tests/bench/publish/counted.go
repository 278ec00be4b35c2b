package main

import (
	"fmt"
	"math"
	"path/filepath"
	"slices"
	"strings"

	"github.com/pureverbs/pureverbs/tests/internal/counts"
)

// A load is the two rows of one kind of request.
type load struct {
	name           string
	alone, batched counts.Row
}

// split returns the loads of a record, and the rows that are not part of one.
func split(record counts.Record) (loads []load, others counts.Record) {
	const alone, batched = "; alone", "; in 16s"
	for _, row := range record {
		name, isAlone := strings.CutSuffix(row.Name, alone)
		partner, paired := record.Find(name + batched)
		switch {
		case isAlone && paired:
			loads = append(loads, load{name, row, partner})
		case !strings.HasSuffix(row.Name, batched):
			others = append(others, row)
		}
	}
	return loads, others
}

// A device is the loads that were counted on one kind of device.
type device struct {
	name, peer string
	loads      []load
}

// countedBlocks makes the tables and the charts of the instruction counts. The charts are by file name.
func countedBlocks(dir string) (_ blocks, charts map[string]string, err error) {
	loads, others := map[string][]load{}, map[string]counts.Record{}
	for _, driver := range []string{"mlx5", "efa", "efa-writes", "rxe"} {
		record, err := counts.Read(filepath.Join(dir, driver+".tsv"))
		if err != nil {
			return nil, nil, err
		}
		loads[driver], others[driver] = split(record)
		if len(loads[driver]) == 0 {
			return nil, nil, fmt.Errorf("the record of %s has no request both alone and in 16s", driver)
		}
	}
	families, err := groupCalls(others["mlx5"])
	if err != nil {
		return nil, nil, err
	}
	devices := []device{
		{"ConnectX", "libibverbs", loads["mlx5"]},
		{"EFA", "libefa", slices.Concat(loads["efa"], loads["efa-writes"])},
		{"Soft-RoCE", "libibverbs", loads["rxe"]},
	}
	return blocks{"verbs": verbsTable(devices).String(), "calls": callsTable(families).String()},
		map[string]string{"performance.svg": draw(loads["mlx5"]), "summary.svg": drawSummary(summarize(devices, families))}, nil
}

// spans returns the range of a ratio over the loads, alone and in batches.
func spans(label string, loads []load, ratio func(counts.Row) float64) []string {
	return []string{
		label,
		span(collect(loads, func(l load) float64 { return ratio(l.alone) })),
		span(collect(loads, func(l load) float64 { return ratio(l.batched) })),
	}
}

func verbsTable(devices []device) table {
	t := table{{"Device", "Alone", "In 16s", "Rows that miss their goal"}}
	for _, d := range devices {
		var rows counts.Record
		for _, l := range d.loads {
			rows = append(rows, l.alone, l.batched)
		}
		label := fmt.Sprintf("%s, %d kinds of request", d.name, len(d.loads))
		t = append(t, append(spans(label, d.loads, counts.Row.Ratio), misses(rows)))
		if d.loads[0].alone.LockFreeC > 0 {
			t = append(t,
				append(spans("The same, against lock-free C", d.loads, func(r counts.Row) float64 { return r.Ours / r.LockFreeC }), ""),
				append(spans("The same, both lock-free", d.loads, func(r counts.Row) float64 { return r.SingleGoroutine / r.LockFreeC }), ""))
		}
	}
	return t
}

// against gives a ratio near its goal a third decimal, so that rounding does not seem to decide.
func against(ratio, goal float64) string {
	text := fmt.Sprintf("%.2f", ratio)
	if math.Abs(ratio-goal) < 0.01 {
		text = fmt.Sprintf("%.3f", ratio)
	}
	if ratio > goal {
		return "**" + text + "**"
	}
	return text
}

func grouped(count float64) string {
	whole := int(math.Round(count))
	if whole < 1000 {
		return fmt.Sprint(whole)
	}
	return fmt.Sprintf("%s,%03d", grouped(float64(whole/1000)), whole%1000)
}
