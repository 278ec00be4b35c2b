// Publish sums up measured figures in docs/performance.md, its chart and the chart of the README.
// tests/bench/measure runs it, in the root of the checkout.
//
//	go run ./tests/bench/publish [DIR]
//
// The instruction counts come from the records of tests/bench. Other figures stay as they are, unless DIR has
// new ones: the output of Go's benchmarks in benchmarks.txt, which may be empty, and any tables of tests/bench/native
// in stock-*.csv and, from a libmlx5 without its fences, in unfenced-*.csv. It writes the ratio of each timed
// request to tests/bench/testdata/native.tsv.
// A page marks the place of each block with the lines "<!-- figures: NAME -->" and "<!-- end -->".
package main

import (
	"fmt"
	"log"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

func main() {
	log.SetFlags(0)
	if len(os.Args) > 2 {
		log.Fatal("usage: publish [DIR]")
	}
	files, err := render(".", strings.Join(os.Args[1:], ""))
	if err != nil {
		log.Fatal(err)
	}
	for path, text := range files {
		if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
			log.Fatal(err)
		}
	}
}

// blocks holds pieces of Markdown by name.
type blocks map[string]string

// render returns the new text of each file, by path.
func render(root, resultsDir string) (map[string]string, error) {
	records := filepath.Join(root, "tests", "bench", "testdata")
	unused, charts, err := countedBlocks(records)
	if err != nil {
		return nil, err
	}
	files := map[string]string{}
	for name, chart := range charts {
		files[filepath.Join(root, "docs", name)] = chart
	}
	if resultsDir != "" {
		fresh, timedRecord, err := resultBlocks(resultsDir)
		if err != nil {
			return nil, err
		}
		maps.Copy(unused, fresh)
		if timedRecord != "" {
			files[filepath.Join(records, "native.tsv")] = timedRecord
		}
	}
	path := filepath.Join(root, "docs", "performance.md")
	page, err := readText(path)
	if err != nil {
		return nil, err
	}
	files[path] = unused.moveInto(page)
	if len(unused) > 0 {
		return nil, fmt.Errorf("%s has no place for the figures %q", path, slices.Sorted(maps.Keys(unused)))
	}
	return files, nil
}

// resultBlocks returns an empty timedRecord if dir has no tables of tests/bench/native.
func resultBlocks(dir string) (_ blocks, timedRecord string, err error) {
	output, err := readText(filepath.Join(dir, "benchmarks.txt"))
	if err != nil {
		return nil, "", err
	}
	all, err := benchmarkBlocks(output)
	if tables, _ := filepath.Glob(filepath.Join(dir, "*.csv")); err != nil || len(tables) == 0 {
		return all, "", err
	}
	timed, timedRecord, err := timedBlocks(dir)
	maps.Copy(all, timed)
	return all, timedRecord, err
}

func readText(path string) (string, error) {
	text, err := os.ReadFile(path)
	return strings.ReplaceAll(string(text), "\r\n", "\n"), err
}

var place = regexp.MustCompile(`(?s)<!-- figures: ([\w -]+) -->\n.*?<!-- end -->`)

// moveInto returns the page with its places filled, and deletes the blocks that it used. Other places stay as they are.
func (b blocks) moveInto(page string) string {
	return place.ReplaceAllStringFunc(page, func(old string) string {
		name := place.FindStringSubmatch(old)[1]
		text, found := b[name]
		if !found {
			return old
		}
		delete(b, name)
		return fmt.Sprintf("<!-- figures: %s -->\n\n%s\n\n<!-- end -->", name, strings.TrimSpace(text))
	})
}

// A table is a heading and rows of cells.
type table [][]string

func (t table) String() string {
	var text strings.Builder
	for i, cells := range t {
		fmt.Fprintf(&text, "| %s |\n", strings.Join(cells, " | "))
		if i == 0 {
			fmt.Fprintf(&text, "|%s\n", strings.Repeat("---|", len(cells)))
		}
	}
	return text.String()
}

func (t table) tsv() string {
	return strings.Join(collect(t, func(cells []string) string { return strings.Join(cells, "\t") + "\n" }), "")
}

// span returns the range of some ratios.
func span(ratios []float64) string {
	least, most := fmt.Sprintf("%.2f", slices.Min(ratios)), fmt.Sprintf("%.2f", slices.Max(ratios))
	if least == most {
		return least
	}
	return least + " to " + most
}

func collect[T, V any](items []T, value func(T) V) (values []V) {
	for _, item := range items {
		values = append(values, value(item))
	}
	return values
}
