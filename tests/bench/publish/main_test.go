package main

import (
	"encoding/xml"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/tests/internal/counts"
)

func TestThePagesShowTheRecords(t *testing.T) {
	files, err := render(filepath.Join("..", "..", ".."), "")
	expect.OK(t, err)
	for path, want := range files {
		got, err := readText(path)
		expect.OK(t, err)
		if got != want {
			t.Errorf("%s differs from the records; run: go run ./tests/bench/publish", path)
		}
	}
}

func TestPlaces(t *testing.T) {
	const other = "<!-- figures: b -->\nkept\n<!-- end -->\n"
	b := blocks{"a": "$1 new\n", "c": "no place"}
	got := b.moveInto("<!-- figures: a -->\nold\n<!-- end -->\n" + other)
	if want := "<!-- figures: a -->\n\n$1 new\n\n<!-- end -->\n" + other; got != want || len(b) != 1 {
		t.Errorf("got %q, and %q was left; want %q", got, b, want)
	}
}

func TestMissedGoalsStandOut(t *testing.T) {
	loads := []load{{"a <b>", counts.Row{Ours: 1004, C: 1000, Goal: 1}, counts.Row{Ours: 50, C: 100, Goal: 0.8}}}
	if got, want := verbsTable([]device{{name: "Card", loads: loads}}).String(), "| 1.00 | 0.50 | **1 of 2** |\n"; !strings.HasSuffix(got, want) {
		t.Errorf("got %q, want it to end in %q", got, want)
	}
	if chart := draw(loads); !strings.Contains(chart, "a &lt;b&gt;") || strings.Count(chart, orange) != 1 {
		t.Errorf("the chart needs an escaped label and one orange bar:\n%s", chart)
	}
}

func TestTimings(t *testing.T) {
	dir := t.TempDir()
	write := func(name, lines string) {
		expect.OK(t, os.WriteFile(filepath.Join(dir, name), []byte("driver,request,batch,signalled,peer,ns,ratio,single_ratio\r\n"+lines), 0o600))
	}
	write("stock-1.csv", "mlx5,send,1,1,C,40,0.9,0.8\nmlx5,send,16,16,C,10,0.4,0.4\n")
	write("stock-2.csv", "mlx5,send,1,1,C,50,0.8,0.7\nmlx5,send,16,16,C,10,0.4,0.4\n")
	_, _, err := timedBlocks(dir)
	expect.Text(t, err, "unfenced-")

	write("unfenced-1.csv", "mlx5,send,16,16,C,10,0.5,0.5\n") // C takes 2 of our times, and 2.5 with fences
	got, record, err := timedBlocks(dir)
	expect.OK(t, err)
	if want := "\nmlx5 send\t0.80 to 0.90\tnone\t0.40\n"; !strings.Contains(record, want) {
		t.Errorf("the record %q lacks %q", record, want)
	}
	for name, want := range map[string]string{"timed": "| mlx5 | 0.80 to 0.90 | none | 0.40 |", "fence": " 33% "} {
		if !strings.Contains(got[name], want) {
			t.Errorf("%q lacks %q", got[name], want)
		}
	}

	write("stock-3.csv", "mlx5,send,1,1,C,fast,0.8,0.7\n")
	_, _, err = timedBlocks(dir)
	expect.Text(t, err, "stock-3.csv:2", "column ns")
}

func TestCalls(t *testing.T) {
	record := counts.Record{
		{Name: "qp Write", Way: "wr, start_poll", Ours: 150, C: 100, Goal: 1.8},
		{Name: "qp Write; late", Way: "wr, start_poll", Ours: 200, C: 100, Goal: 1.8},
		{Name: "socket stream", Way: "rsockets", Ours: 90, C: 100, Goal: 1, Allocations: 15, Doorbells: 9},
	}
	families, err := groupCalls(record)
	expect.OK(t, err)
	want := "| `qp`, one caller | libibverbs | 1.50 to 2.00 | **1 of 2** |\n| `socket` streams | rsockets | 0.90 | None |\n"
	if got := callsTable(families).String(); !strings.HasSuffix(got, want) {
		t.Errorf("got %q, want it to end in %q", got, want)
	}
	_, err = groupCalls(counts.Record{{Name: "unknown Write"}})
	expect.Text(t, err, "unknown Write")
}

func TestSummaryShowsWhichSideWins(t *testing.T) {
	for _, c := range []struct {
		ours         []float64
		blue, orange bool
	}{{[]float64{0.5, 0.9}, true, false}, {[]float64{0.5, 2}, true, true}, {[]float64{2}, false, true}, {[]float64{1000}, false, true}} {
		rows := collect(c.ours, func(ours float64) counts.Row { return counts.Row{Ours: ours, C: 1} })
		chart := drawSummary([]section{{"a & b", []spread{{"<c>", "C", rows}}}})
		if strings.Contains(chart, blue) != c.blue || strings.Contains(chart, orange) != c.orange || !strings.Contains(chart, span(c.ours)) {
			t.Errorf("the ratios %v are drawn as:\n%s", c.ours, chart)
		}
		expect.OK(t, xml.Unmarshal([]byte(chart), new(struct{})))
	}
}

func TestBenchmarks(t *testing.T) {
	got, err := benchmarkBlocks("cpu: EPYC\nBenchmarkEcho/pause=10ms-2 \t 3\t 31.10 no-spin-µs\t 80.22 spin-µs\t 2.579 spin/no-spin\t 1234 tcp-µs\nPASS\n")
	expect.OK(t, err)
	if want := "| 10ms | 80.2 | 31.1 | **2.58** | 1,234 |\n"; len(got) != 1 || !strings.HasSuffix(got["Echo"], want) {
		t.Errorf("got %q, want one table that ends in %q", got, want)
	}
	_, err = benchmarkBlocks("BenchmarkEcho/pause=0s 3 80 spin-µs\n")
	expect.Text(t, err, "no-spin-µs")
	_, err = benchmarkBlocks("BenchmarkOther/one 3 80 ns/op\n")
	expect.Text(t, err, "no table for BenchmarkOther")
}
