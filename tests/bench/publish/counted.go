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

func countedBlocks(dir string) (_ blocks, chart string, err error) {
	loads, others := map[string][]load{}, map[string]counts.Record{}
	for _, driver := range []string{"mlx5", "efa", "efa-writes", "rxe"} {
		record, err := counts.Read(filepath.Join(dir, driver+".tsv"))
		if err != nil {
			return nil, "", err
		}
		loads[driver], others[driver] = split(record)
		if len(loads[driver]) == 0 {
			return nil, "", fmt.Errorf("the record of %s has no request both alone and in 16s", driver)
		}
	}
	summary, err := callsHeadline(others["mlx5"])
	if err != nil {
		return nil, "", err
	}
	return blocks{
		"counted headline": headline(loads).String(),
		"counted ranges":   ranges(loads["mlx5"]).String(),
		"mlx5 rows":        rows(loads["mlx5"]).String(),
		"efa rows":         rows(loads["efa"]).String(),
		"efa writes":       rows(loads["efa-writes"]).String(),
		"rxe rows":         rows(loads["rxe"]).String(),
		"calls headline":   summary.String(),
		"mlx5 calls":       calls(others["mlx5"]).String(),
		"rxe calls":        calls(others["rxe"]).String(),
	}, draw(loads["mlx5"]), nil
}

// spans returns the range of a ratio over the loads, alone and in batches.
func spans(label string, loads []load, ratio func(counts.Row) float64) []string {
	return []string{
		label,
		span(collect(loads, func(l load) float64 { return ratio(l.alone) })),
		span(collect(loads, func(l load) float64 { return ratio(l.batched) })),
	}
}

func headline(loads map[string][]load) table {
	mlx5, efa, rxe := loads["mlx5"], slices.Concat(loads["efa"], loads["efa-writes"]), loads["rxe"]
	return table{
		{"Instructions to post and poll", "Alone", "In 16s"},
		spans(fmt.Sprintf("All %d kinds of request on the modelled ConnectX", len(mlx5)), mlx5, counts.Row.Ratio),
		spans("The same, with neither side taking locks", mlx5, withoutLocks),
		spans(fmt.Sprintf("All %d kinds on the modelled EFA, against libefa", len(efa)), efa, counts.Row.Ratio),
		spans("Write, read and send on Soft-RoCE, with the kernel's work", rxe, counts.Row.Ratio),
	}
}

func withoutLocks(r counts.Row) float64 { return r.SingleGoroutine / r.LockFreeC }

func ranges(loads []load) table {
	return table{
		{"Ratio over all rows", "Alone", "In 16s"},
		spans("pureverbs to thread-safe C", loads, counts.Row.Ratio),
		spans("The goal for that ratio", loads, func(r counts.Row) float64 { return r.Goal }),
		spans("pureverbs to lock-free C", loads, func(r counts.Row) float64 { return r.Ours / r.LockFreeC }),
		spans("pureverbs with `SingleGoroutine` to lock-free C", loads, withoutLocks),
	}
}

func rows(loads []load) table {
	t := table{{"Request", "Alone: pureverbs", "C", "Ratio", "In 16s: pureverbs", "C", "Ratio"}}
	for _, l := range loads {
		t = append(t, append(append([]string{l.name}, cells(l.alone)...), cells(l.batched)...))
	}
	return t
}

func cells(r counts.Row) []string { return []string{grouped(r.Ours), grouped(r.C), judged(r)} }

func judged(r counts.Row) string { return against(r.Ratio(), r.Goal) }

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
