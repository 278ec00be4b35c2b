package main

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/pureverbs/pureverbs/tests/internal/counts"
)

// A family is the rows of similar calls in the packages above the verbs.
type family struct {
	label string
	rows  counts.Record
}

// familyPatterns define the families. A row belongs to the first whose pattern matches its name.
var familyPatterns = []struct{ label, pattern string }{
	{"`qp`, 64 callers", `^qp .*callers`},
	{"`qp`, one caller", `^qp `},
	{"`socket` streams", `^socket stream`},
	{"`socket` messages", `^socket message`},
	{"Barrier of two", `Barrier`},
	{"`shmem` puts and gets", `^shmem `},
	{"`transfer`, each block", `^transfer `},
	{"`s3rdma`, 64 MiB GET", `^s3rdma `},
}

// groupCalls returns the families that have rows in the record.
func groupCalls(record counts.Record) (families []family, err error) {
	left := slices.Clone(record)
	for _, p := range familyPatterns {
		f, pattern := family{label: p.label}, regexp.MustCompile(p.pattern)
		left = slices.DeleteFunc(left, func(r counts.Row) bool {
			belongs := pattern.MatchString(r.Name)
			if belongs {
				f.rows = append(f.rows, r)
			}
			return belongs
		})
		if len(f.rows) > 0 {
			families = append(families, f)
		}
	}
	if len(left) > 0 {
		return nil, fmt.Errorf("the row %q is in none of the families of calls.go", left[0].Name)
	}
	return families, nil
}

// peer names the library that the family is compared with.
func (f family) peer() string {
	if way := f.rows[0].Way; !strings.Contains(way, "poll") {
		return way
	}
	return "libibverbs"
}

func callsTable(families []family) table {
	t := table{{"Calls", "Peer", "Ratio", "Rows that miss their goal"}}
	for _, f := range families {
		t = append(t, []string{f.label, f.peer(), span(collect(f.rows, counts.Row.Ratio)), misses(f.rows)})
	}
	return t
}

// misses says how many of the rows are worse than their goals.
func misses(rows counts.Record) string {
	missed := 0
	for _, r := range rows {
		if r.Ratio() > r.Goal {
			missed++
		}
	}
	if missed == 0 {
		return "None"
	}
	return fmt.Sprintf("**%d of %d**", missed, len(rows))
}
