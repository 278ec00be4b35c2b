package main

import (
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
	if got, want := rows(loads).String(), "| a <b> | 1,004 | 1,000 | **1.004** | 50 | 100 | 0.50 |\n"; !strings.HasSuffix(got, want) {
		t.Errorf("got %q, want it to end in %q", got, want)
	}
	if chart := draw(loads); !strings.Contains(chart, "a &lt;b&gt;") || strings.Count(chart, "#d9822b") != 1 {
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
	_, err := timedBlocks(dir)
	expect.Text(t, err, "unfenced-")

	write("unfenced-1.csv", "mlx5,send,16,16,C,10,0.5,0.5\n") // C takes 2 of our times, and 2.5 with fences
	got, err := timedBlocks(dir)
	expect.OK(t, err)
	for name, want := range map[string]string{"timed rows": "| mlx5 send | 0.80 to 0.90 | none | 0.40 |", "fence": " 33% "} {
		if !strings.Contains(got[name], want) {
			t.Errorf("%q lacks %q", got[name], want)
		}
	}

	write("stock-3.csv", "mlx5,send,1,1,C,fast,0.8,0.7\n")
	_, err = timedBlocks(dir)
	expect.Text(t, err, "stock-3.csv:2", "column ns")
}

func TestCalls(t *testing.T) {
	record := counts.Record{
		{Name: "qp Write", Way: "wr, start_poll", Ours: 150, C: 100, Goal: 1.8},
		{Name: "qp Write; late", Way: "wr, start_poll", Ours: 200, C: 100, Goal: 1.8},
		{Name: "socket stream", Way: "rsockets", Ours: 90, C: 100, Goal: 1, Allocations: 15, Doorbells: 9},
	}
	want := "| qp Write | libibverbs | 150 | 100 | 1.50 | 1.8 | **2.00** | 0 |  |\n| socket stream | rsockets | 90 | 100 | 0.90 | 1.0 |  | 15 | 9 |\n"
	if got := calls(record).String(); !strings.HasSuffix(got, want) {
		t.Errorf("got %q, want it to end in %q", got, want)
	}
	summary, err := callsHeadline(record)
	expect.OK(t, err)
	if !strings.Contains(summary.String(), "one caller | libibverbs | 1.50 to 2.00 |") {
		t.Errorf("the summary lacks the range of qp:\n%v", summary)
	}
	_, err = callsHeadline(counts.Record{{Name: "unknown Write"}})
	expect.Text(t, err, "unknown Write")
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
