package rxe

import (
	"sync/atomic"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// The kernel can take a late or repeated acknowledgement for the answer to a read or an
// atomic, and report success with the buffer not filled. The WQE still shows what is missing.

func fetches(op work.Op) bool {
	return op == work.OpRead || op == work.OpFetchAdd || op == work.OpCompareSwap
}

func (q *QP) noteFetch() {
	if !q.hasFetched.Load() {
		q.hasFetched.Store(true)
	}
}

// FoundFailure reports whether c may be of such a request.
func (*QP) FoundFailure(c *work.Completion) bool { return c.Status == work.StatusBadResponse }

// firstUnanswered returns the oldest such request among the pending ones up to number last, or nil.
func (q *QP) firstUnanswered(last uint32) *provider.SendRecord {
	for seq := q.sends.Retired; seq != last; seq++ {
		if record := q.sends.Record(seq); fetches(record.Op) && atomic.LoadUint32(&(*abi.RxeSendWQE)(q.sendRing.slot(q.firstIndex+seq)).DMA.Resid) != 0 {
			return record
		}
	}
	return nil
}
