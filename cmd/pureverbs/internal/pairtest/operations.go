package pairtest

import (
	"slices"

	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

const (
	// shallowDepth makes the rings small, so that they wrap around many times.
	shallowDepth = 32
	// largeSize is many packets at every MTU.
	largeSize = 64 << 10
	// fullArea holds four large requests, and the empty send that follows them.
	fullArea = 5 * (largeSize + 128)
)

var dataOps = []work.Op{work.OpSend, work.OpSendImm, work.OpWrite, work.OpWriteImm, work.OpRead}

// everyOperation runs all that both ends have on a transport, apart from the operations of memory windows.
func (r *rail) everyOperation(s *stage, transport uverbs.Transport) error {
	l, err := r.openLane(s, laneConfig{transport: transport, depth: shallowDepth, area: fullArea})
	if err != nil {
		return err
	}
	return l.exchangeAll(l.operationBatches())
}

func (l *lane) operationBatches() (batches []*batch) {
	for _, op := range dataOps {
		if l.rail.supports(l.transport, op) {
			batches = slices.Concat(batches, l.pack(l.boundaryRequests(op, false)), l.pack(l.boundaryRequests(op, true)))
		}
	}
	return slices.Concat(batches, l.wordBatches(), l.wrappingBatches())
}

func (r *rail) sharedReceives(s *stage) error {
	l, err := r.openLane(s, laneConfig{transport: uverbs.RC, depth: shallowDepth, area: fullArea / 4, shared: true})
	if err != nil {
		return err
	}
	return l.exchangeAll(l.wrappingBatches())
}

func (l *lane) exchangeAll(batches []*batch) error {
	for _, b := range batches {
		if err := l.exchange(b); err != nil {
			return err
		}
	}
	return nil
}

// boundaryRequests returns requests of the sizes at which a device changes its ways, and of one byte less and more.
func (l *lane) boundaryRequests(op work.Op, inline bool) (requests []request) {
	limit, mtu := l.limits[op], l.rail.settings.MTU
	longest := int(min(limit.Bytes, largeSize+1))
	if inline {
		longest = int(limit.Inline)
	}
	// Up to 32 or 64 bytes travel inside a completion of mlx5's.
	sizes := []int{1, longest - 1, longest}
	for _, boundary := range []int{32, 64, int(l.limits[work.OpSend].Inline), mtu, 2 * mtu} {
		sizes = append(sizes, boundary-1, boundary, boundary+1)
	}
	if longest > largeSize {
		sizes[1] = 1 // one large request is enough
	}
	if !inline && (request{op: op}).isSend() {
		requests = append(requests, request{op: op})
	}
	slices.Sort(sizes)
	for _, size := range slices.Compact(sizes) {
		if size > 0 && size <= longest {
			requests = append(requests, request{op: op, size: size, inline: inline})
		}
	}
	if size := min(mtu+mtu/2, longest-2) &^ 1; !inline && limit.SGEs > 1 && !slices.Contains(sizes, size) {
		requests = append(requests, request{op: op, size: size, swapped: true})
	}
	return requests
}

// pack divides requests among batches that fit the lane, each with room for one request more.
func (l *lane) pack(requests []request) (batches []*batch) {
	for len(requests) > 0 {
		count, longest := 1, requests[0].size
		for ; count < min(len(requests), l.depth-1); count++ {
			longest = max(longest, requests[count].size)
			if (count+2)*strideFor(longest) > l.area {
				break
			}
		}
		batches, requests = append(batches, &batch{requests: requests[:count]}), requests[count:]
	}
	return batches
}

// wordBatches returns the atomics, and a flush.
func (l *lane) wordBatches() []*batch {
	all := []request{
		{op: work.OpFetchAdd, size: wordSize}, {op: work.OpCompareSwap, size: wordSize}, {op: work.OpCompareSwap, size: wordSize, misses: true},
		{op: work.OpAtomicWrite, size: wordSize, inline: true}, {op: work.OpFlush, size: wordSize},
	}
	return l.pack(slices.DeleteFunc(all, func(r request) bool { return !l.rail.supports(l.transport, r.op) }))
}

// wrappingBatches returns batches that nearly fill the queues. Their requests take different numbers of
// blocks in the send ring, so that some straddle its end. Every other batch has one doorbell for all.
func (l *lane) wrappingBatches() (batches []*batch) {
	ops := []work.Op{work.OpSend, work.OpSendImm}
	if l.rail.supports(l.transport, work.OpWrite) {
		ops = append(ops, work.OpWrite)
	}
	for n := range 4 {
		b := &batch{chained: n%2 == 1}
		for i := range l.depth - 1 {
			// The step shares no factor with the modulus, so the sizes of a batch all differ.
			r := request{op: ops[(n+i)%len(ops)], size: 1 + (n*l.depth+i)*37%inlineLimit}
			r.inline = r.size <= int(l.limits[r.op].Inline)
			b.requests = append(b.requests, r)
		}
		batches = append(batches, b)
	}
	return batches
}
