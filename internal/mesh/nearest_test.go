package mesh

import (
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
)

func TestTheNearestOfTheFastestDevicesComeFirst(t *testing.T) {
	for localRank, want := range []string{"near0 near1 far slow", "near1 near0 far slow", "near0 near1 far slow"} {
		candidates := []candidate{{"slow", 25, 10}, {"far", 400, 32}, {"near0", 400, 12}, {"near1", 400, 12}}
		if got := strings.Join(byPreference(candidates, localRank), " "); got != want {
			t.Errorf("member %d of a host prefers %s, want %s", localRank, got, want)
		}
	}
}

func TestJobRecordBytes(t *testing.T) { expect.Hex(t, "a record", jobRecord(7000), "01 1b58") }
