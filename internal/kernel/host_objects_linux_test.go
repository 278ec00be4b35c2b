package kernel

import (
	"maps"
	"testing"

	"github.com/vishvananda/netlink/nl"

	"github.com/pureverbs/pureverbs/abi"
)

func TestSummaryMayHaveUnknownAttributes(t *testing.T) {
	const limit = 118 // RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY_MAX of Linux 7.3
	want := map[string]uint64{"ctx": 2, "qp": 5}
	var summary []byte
	for kind, count := range want {
		entry := nl.NewRtAttr(abi.NLDevAttrResSummaryEntry, nil)
		entry.AddRtAttr(abi.NLDevAttrResSummaryEntryName, nl.ZeroTerminated(kind))
		entry.AddRtAttr(abi.NLDevAttrResSummaryEntryCurr, nl.Uint64Attr(count))
		entry.AddRtAttr(limit, nl.Uint64Attr(1000))
		summary = append(summary, entry.Serialize()...)
	}
	if got, err := parseSummary(summary); err != nil || !maps.Equal(got, want) {
		t.Errorf("got %v and %v, want %v", got, err, want)
	}
	if got, err := parseSummary(summary[:len(summary)-1]); err == nil {
		t.Errorf("a summary that is cut short gave %v", got)
	}
}
