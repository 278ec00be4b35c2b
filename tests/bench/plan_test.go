package bench

import (
	"slices"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/tests/internal/counts"
	"github.com/pureverbs/pureverbs/work"
)

func TestEveryRowIsRecorded(t *testing.T) {
	for driver, rows := range rowsByDriver {
		record, err := counts.Read(recordPath(driver))
		expect.OK(t, err)
		expect.OK(t, record.Covers(namesOf(rows)))
		if len(record) != len(rows) {
			t.Errorf("%s has %d rows and %d records; each row needs a name of its own", driver, len(rows), len(record))
		}
		for _, r := range rows {
			recorded, _ := record.Find(r.name)
			if r.layer == verbsLayer && recorded.Allocations > 0 {
				t.Errorf("%s: %s is recorded with allocations, which the verbs must not make", driver, r.name)
			}
			if recorded.Goal != r.goal {
				t.Errorf("%s: %s has the goal %v, and its record %v", driver, r.name, r.goal, recorded.Goal)
			}
		}
	}
}

func TestEveryOperationHasRows(t *testing.T) {
	for op := work.OpSend; op < work.OpRecv; op++ {
		inRows := slices.ContainsFunc(verbsLoads, func(n namedLoad) bool {
			return slices.ContainsFunc(n.load.requests, func(r request) bool { return r.op == op })
		})
		if !inRows && op != work.OpFlush && op != work.OpAtomicWrite {
			t.Errorf("no row has a %v", op)
		}
	}
}

func TestPlans(t *testing.T) {
	for _, test := range []struct {
		name                         string
		load                         load
		requests, polls, completions int
	}{
		{"alone", smallWrite.inBatchesOf(1), 64, 64, 64},
		{"in 16s", smallWrite.inBatchesOf(16), 64, 4, 4},
		{"with receives", smallSend.inBatchesOf(16), 64, 4, 68},
		{"on many pairs", onManyPairs(smallWrite.inBatchesOf(16)), 256, 16, 16},
		{"of large requests", plainCall(work.OpWrite, mib), 2, 2, 2},
		{"with one poll", onManyPairs(withOnePoll(smallRead.inBatchesOf(1))), 64, 4, 64},
	} {
		p := test.load.plan(0)
		polls, completions := 0, 0
		for _, s := range p.steps {
			polls, completions = polls+min(s.completions, 1), completions+s.completions
		}
		if len(p.requests()) != test.requests || polls != test.polls || completions != test.completions {
			t.Errorf("%s: %d requests, and %d polls for %d completions; want %d, %d and %d",
				test.name, len(p.requests()), polls, completions, test.requests, test.polls, test.completions)
		}
	}
}
