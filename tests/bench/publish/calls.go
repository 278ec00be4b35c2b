package main

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/pureverbs/pureverbs/tests/internal/counts"
)

const lateSuffix = "; late"

// peerOf names the library that a row is compared with.
func peerOf(r counts.Row) string {
	if strings.Contains(r.Way, "poll") {
		return "libibverbs"
	}
	return r.Way
}

// calls lists rows of the packages above the verbs. A row with late completions shares the line of its namesake.
func calls(record counts.Record) table {
	t := table{{"Call", "Peer", "pureverbs", "Peer's", "Ratio", "Goal", "Ratio when late", "Allocations", "Doorbells"}}
	for _, r := range record {
		if strings.HasSuffix(r.Name, lateSuffix) {
			continue
		}
		var lateRatio, doorbells string
		if late, found := record.Find(r.Name + lateSuffix); found {
			lateRatio = judged(late)
		}
		if r.Doorbells > 0 {
			doorbells = fmt.Sprintf("%.3g", r.Doorbells)
		}
		t = append(t, slices.Concat([]string{r.Name, peerOf(r)}, cells(r),
			[]string{fmt.Sprintf("%.1f", r.Goal), lateRatio, fmt.Sprintf("%.2g", r.Allocations), doorbells}))
	}
	return t
}

// families sum up the calls. A row belongs to the first whose pattern matches its name.
var families = []struct{ label, pattern string }{
	{"`qp`, among 64 goroutines", `^qp .*callers`},
	{"`qp`, one caller", `^qp `},
	{"`socket`, streams", `^socket stream`},
	{"`socket`, messages", `^socket message`},
	{"A barrier of two, against one message", `Barrier`},
	{"`shmem`, puts and gets", `^shmem `},
	{"`transfer`, each block of a batch", `^transfer `},
	{"`s3rdma`, a GET of 64 MiB", `^s3rdma `},
}

func callsHeadline(record counts.Record) (table, error) {
	t, left := table{{"Instructions above the verbs, on the modelled ConnectX", "Peer", "Ratio"}}, slices.Clone(record)
	for _, family := range families {
		var members counts.Record
		pattern := regexp.MustCompile(family.pattern)
		left = slices.DeleteFunc(left, func(r counts.Row) bool {
			belongs := pattern.MatchString(r.Name)
			if belongs {
				members = append(members, r)
			}
			return belongs
		})
		if len(members) > 0 {
			t = append(t, []string{family.label, peerOf(members[0]), span(collect(members, counts.Row.Ratio))})
		}
	}
	if len(left) > 0 {
		return nil, fmt.Errorf("the row %q is in none of the families of calls.go", left[0].Name)
	}
	return t, nil
}
