package rxe

import (
	"fmt"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// Linux 6.1 transmits inside the doorbell, so only a small batch may ring it
// behind the scheduler's back. Each request counts for at least one packet.
// The limit, some 700,000 instructions, lets in 64 small requests: a longer call
// loses its P, and taking one back costs as much as several requests.
const (
	briefBatchBytes = 72 << 10
	packetCostBytes = 1 << 10
)

// stopAt ends a post at r, which follows seq others, and was to go on until there were end.
func (q *QP) stopAt(r *work.Send, seq, end uint32) (int, error) {
	written := seq - q.sends.Posted
	if written > 0 {
		q.sends.Commit(provider.Previous(r), seq)
		if err := q.ring(); err != nil {
			return int(written), err
		}
	}
	return provider.PostStopped(q, r, written, end-seq)
}

// PostMarker posts an empty send for the kernel to flush.
func (q *QP) PostMarker() error {
	wr := &q.beginSend(q.sends.Posted).WR
	wr.Opcode, wr.SendFlags = abi.WRSend, abi.SendSignaled
	q.sends.AdmitMarker(q.sends.Posted)
	return q.ring()
}

// ring hands the ledger's requests to the kernel. The system call cannot be
// skipped for a busy queue: the kernel may go idle without looking again.
func (q *QP) ring() error {
	q.sendRing.produce(q.firstIndex + q.sends.Posted)
	if err := q.doorbell.Fire(false); err != nil {
		return doorbellFailed(err)
	}
	return nil
}

func doorbellFailed(err error) error {
	return fmt.Errorf("%w: the requests are in the ring, but the doorbell failed: %w", provider.ErrBroken, err)
}

// AfterResume rings the doorbell: only then does the kernel look at the requests that it held back.
func (q *QP) AfterResume() error { return q.ring() }

// BeforePause clears the first free slot. The kernel takes an idle queue for drained
// only if that slot looks unused, which after one lap of the ring it does not.
func (q *QP) BeforePause() { q.beginSend(q.sends.Posted) }
