// Package counts reads, writes and judges the instruction counts that tests/bench records.
package counts

import (
	"bytes"
	"encoding/csv"
	"errors"
	"fmt"
	"math"
	"os"
	"slices"
	"strconv"
)

// Tolerance is the fraction by which a row's ratio may exceed its record.
const Tolerance = 0.05

// ConcurrentTolerance replaces it for several goroutines. They can settle into
// another order of turns from one run to the next, which has changed a row by 13%.
const ConcurrentTolerance = 0.25

// A Row holds the instructions for each request of one row of the benchmark.
type Row struct {
	Name    string
	Goal    float64 // for Ratio
	Ours, C float64 // both thread-safe
	Way     string  // the calls with which C is fastest, or its library
	// Allocations and Doorbells are ours for each request. The latter is 0 where it is not counted.
	Allocations, Doorbells float64

	// Concurrent says that our side has several goroutines. It is not recorded.
	Concurrent bool

	// These are measured only for a record, and are 0 where there is no such mode.
	SingleGoroutine, LockFreeC float64
}

// Ratio is our cost as a multiple of C's.
func (r Row) Ratio() float64 { return r.Ours / r.C }

// A Record is the rows of one driver.
type Record []Row

// Find returns the row that has a name.
func (r Record) Find(name string) (Row, bool) {
	i := slices.IndexFunc(r, func(row Row) bool { return row.Name == name })
	if i < 0 {
		return Row{}, false
	}
	return r[i], true
}

// rareAllocations is how many a request may gain, since the runtime's own queues grow now and then
// among many goroutines. It is less than one in a lap of 64 requests.
const rareAllocations = 0.01

// Judge returns an error if a measured row has no record, or if its ratio or its
// allocations are worse than the record's by more than its tolerance.
func (r Record) Judge(measured Row) error {
	recorded, found := r.Find(measured.Name)
	tolerance := Tolerance
	if measured.Concurrent {
		tolerance = ConcurrentTolerance
	}
	switch {
	case !found:
		return fmt.Errorf("%s: the row has no record", measured.Name)
	case measured.Allocations > recorded.Allocations*(1+tolerance)+rareAllocations:
		return fmt.Errorf("%s: a request makes %.2f allocations, and %.2f are recorded", measured.Name, measured.Allocations, recorded.Allocations)
	case measured.Ours <= 0 || measured.C <= 0:
		return fmt.Errorf("%s: no instructions were counted", measured.Name)
	case measured.Ratio() > recorded.Ratio()*(1+tolerance):
		return fmt.Errorf("%s: the ratio to C is %.3f (%.1f to %.1f instructions), which is %.1f%% worse than the recorded %.3f (%.1f to %.1f)",
			measured.Name, measured.Ratio(), measured.Ours, measured.C,
			100*(measured.Ratio()/recorded.Ratio()-1), recorded.Ratio(), recorded.Ours, recorded.C)
	}
	return nil
}

// Covers returns an error unless the record has exactly the rows with these names.
func (r Record) Covers(names []string) error {
	var errs []error
	for _, name := range names {
		if _, found := r.Find(name); !found {
			errs = append(errs, fmt.Errorf("%s: the row has no record", name))
		}
	}
	for _, row := range r {
		if !slices.Contains(names, row.Name) {
			errs = append(errs, fmt.Errorf("%s: the row is recorded, but missing from the benchmark", row.Name))
		}
	}
	return errors.Join(errs...)
}

// The ratio is in the file for its readers. Read takes it from the counts.
var header = []string{"row", "way of C", "ratio", "goal", "pureverbs", "C", "SingleGoroutine", "lock-free C", "allocations", "doorbells"}

const firstNumber = 3

func (r *Row) numbers() []*float64 {
	return []*float64{&r.Goal, &r.Ours, &r.C, &r.SingleGoroutine, &r.LockFreeC, &r.Allocations, &r.Doorbells}
}

// Read reads a file of tab-separated values that Write has written.
func Read(path string) (Record, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	reader := csv.NewReader(bytes.NewReader(data))
	reader.Comma = '\t'
	lines, err := reader.ReadAll()
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	if len(lines) == 0 || !slices.Equal(lines[0], header) {
		return nil, fmt.Errorf("%s: the columns are not %q", path, header)
	}
	var record Record
	for _, cells := range lines[1:] {
		row := Row{Name: cells[0], Way: cells[1]}
		for i, number := range row.numbers() {
			*number, err = strconv.ParseFloat(cells[firstNumber+i], 64)
			if err != nil {
				return nil, fmt.Errorf("%s: %s: %w", path, row.Name, err)
			}
		}
		if row.Ours <= 0 || row.C <= 0 {
			return nil, fmt.Errorf("%s: %s: a count is not positive", path, row.Name)
		}
		record = append(record, row)
	}
	return record, nil
}

// Write replaces the file at path.
func (r Record) Write(path string) error {
	lines := [][]string{header}
	for _, row := range r {
		cells := []string{row.Name, row.Way, fmt.Sprintf("%.3f", row.Ratio())}
		for _, number := range row.numbers() {
			cells = append(cells, strconv.FormatFloat(math.Round(*number*100)/100, 'f', -1, 64))
		}
		lines = append(lines, cells)
	}
	var text bytes.Buffer
	writer := csv.NewWriter(&text)
	writer.Comma = '\t'
	if err := writer.WriteAll(lines); err != nil {
		return err
	}
	return os.WriteFile(path, text.Bytes(), 0o644)
}
