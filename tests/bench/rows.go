package bench

import (
	"fmt"

	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// A row is a load that a layer of the library and its peer both run.
type row struct {
	name  string
	load  load
	layer layer
	goal  float64 // for the ratio of our instructions to the peer's
	// callers is the number of goroutines that share the calls, if there are several. The peer always has one thread.
	callers int
	traffic traffic // our side's, in the transferLayer
}

// concurrent reports whether our side has several goroutines.
func (r row) concurrent() bool {
	return r.callers > 1 || r.layer == oneWayLayer || r.layer == heapBarrierLayer || r.layer == groupBarrierLayer
}

// A layer is the calls with which our side of a row makes its requests. The peer is
// rsockets for streams, UCX for the transfers of a heap, and otherwise libibverbs.
type layer int

const (
	verbsLayer layer = iota
	connLayer        // a blocking call of qp.Conn for each request
	doLayer          // Conn.Do for each batch
	startLayer       // Conn.Start and Op.Wait for each batch
	roundTripLayer
	oneWayLayer
	pooledMessageLayer     // Sender.SendBuffer
	registeredMessageLayer // Sender.Send
	heapLayer
	heapBarrierLayer
	groupBarrierLayer
	transferLayer
	objectLayer // an s3rdma Writer for each request
)

// A load is some requests, which repeat in turn, and the queues that carry them.
type load struct {
	requests  []request
	batch     int // requests for each post, of which the last is signaled
	transport uverbs.Transport
	srq       bool // whether the receivers share a receive queue
	// pairs is the number of senders, each with its receiver, that take turns on the one CQ. 0 means 1.
	pairs int
	// onePoll has every sender post before the poll. Otherwise each post has a poll of its own.
	onePoll bool
	// plain has the data in memory that is not registered, so that it must be copied.
	plain bool
	// late has the first poll after each post find nothing, as it does on a card.
	late bool
	// unordered is for EFA, where every request is signaled and the queues have its limits.
	unordered bool
}

// A request is for the send queue. One that uses up a receive comes with that receive, which has as many SGEs.
type request struct {
	op     work.Op
	size   int // bytes, or mostInline
	sges   int
	inline bool
}

// mostInline stands for the device's limit on inline data.
const mostInline = -1

func inline(op work.Op, size int) request       { return request{op: op, size: size, inline: true} }
func gather(op work.Op, size, sges int) request { return request{op: op, size: size, sges: sges} }

func rc(requests ...request) load { return load{transport: uverbs.RC, requests: requests} }
func uc(requests ...request) load { return load{transport: uverbs.UC, requests: requests} }
func ud(requests ...request) load { return load{transport: uverbs.UD, requests: requests} }
func dc(requests ...request) load { return load{transport: uverbs.DCI, requests: requests, srq: true} }

func srd(requests ...request) load {
	return load{transport: uverbs.SRD, requests: requests, unordered: true}
}

func unordered(l load) load {
	l.unordered = true
	return l
}

func withSRQ(l load) load {
	l.srq = true
	return l
}

func onManyPairs(l load) load {
	l.pairs = 16
	return l
}

func withOnePoll(l load) load {
	l.onePoll = true
	return l
}

// A namedLoad has no batch yet.
type namedLoad struct {
	name string
	load load
}

var (
	smallWrite = namedLoad{"write, 8 B inline", rc(inline(work.OpWrite, 8))}
	smallRead  = namedLoad{"read, 64 B", rc(gather(work.OpRead, 64, 1))}
	smallSend  = namedLoad{"send, 64 B", rc(gather(work.OpSend, 64, 1))}
)

// verbsLoads has every operation but flush and atomic write, which a ConnectX lacks.
// The inline sizes lie on both sides of the ends of mlx5's 64-byte blocks, and of BlueFlame's limit.
var verbsLoads = []namedLoad{
	smallWrite,
	{"write, 27 B inline", rc(inline(work.OpWrite, 27))},
	{"write, 64 B inline", rc(inline(work.OpWrite, 64))},
	{"write, 101 B inline", rc(inline(work.OpWrite, 101))},
	{"write, 220 B inline", rc(inline(work.OpWrite, 220))},
	{"write, 512 B inline", rc(inline(work.OpWrite, 512))},
	{"write, the most inline", rc(inline(work.OpWrite, mostInline))},
	{"write, 4 KiB", rc(gather(work.OpWrite, 4096, 1))},
	{"write, 4 KiB in 2 SGEs", rc(gather(work.OpWrite, 4096, 2))},
	{"write, 4 KiB in 4 SGEs", rc(gather(work.OpWrite, 4096, 4))},
	{"write with immediate, empty", rc(request{op: work.OpWriteImm})},
	{"write with immediate, 8 B inline", rc(inline(work.OpWriteImm, 8))},
	{"write with immediate, 4 KiB", rc(gather(work.OpWriteImm, 4096, 1))},
	{"read, 4 KiB", rc(gather(work.OpRead, 4096, 1))},
	{"read, 4 KiB in 2 SGEs", rc(gather(work.OpRead, 4096, 2))},
	{"read, 4 KiB in 4 SGEs", rc(gather(work.OpRead, 4096, 4))},
	{"fetch-add", rc(gather(work.OpFetchAdd, 8, 1))},
	{"compare-swap", rc(gather(work.OpCompareSwap, 8, 1))},
	{"send, 8 B inline", rc(inline(work.OpSend, 8))},
	{"send, 64 B inline", rc(inline(work.OpSend, 64))},
	{"send, the most inline", rc(inline(work.OpSend, mostInline))},
	smallSend,
	{"send, 4 KiB in 2 SGEs", rc(gather(work.OpSend, 4096, 2))},
	{"send, 4 KiB in 4 SGEs", rc(gather(work.OpSend, 4096, 4))},
	{"send with immediate, 64 B", rc(gather(work.OpSendImm, 64, 1))},
	{"bind and invalidate", rc(request{op: work.OpBind}, request{op: work.OpInvalidate})},
	{"bind and send with invalidate", rc(request{op: work.OpBind}, gather(work.OpSendInvalidate, 64, 1))},

	{"UC write, 8 B inline", uc(inline(work.OpWrite, 8))},
	{"UC write, 4 KiB in 2 SGEs", uc(gather(work.OpWrite, 4096, 2))},
	{"UC send, 64 B", uc(gather(work.OpSend, 64, 1))},
	{"UD send, 8 B inline", ud(inline(work.OpSend, 8))},
	{"UD send, 128 B inline", ud(inline(work.OpSend, 128))},
	{"UD send, 1 KiB", ud(gather(work.OpSend, 1024, 1))},
	{"UD send with immediate, 1 KiB in 4 SGEs", ud(gather(work.OpSendImm, 1024, 4))},

	{"DC write, 8 B inline", dc(inline(work.OpWrite, 8))},
	{"DC write, 4 KiB", dc(gather(work.OpWrite, 4096, 1))},
	{"DC read, 4 KiB in 2 SGEs", dc(gather(work.OpRead, 4096, 2))},
	{"DC fetch-add", dc(gather(work.OpFetchAdd, 8, 1))},
	{"DC send, 64 B", dc(gather(work.OpSend, 64, 1))},

	{"SRQ send, 64 B", withSRQ(smallSend.load)},
	{"SRQ send, 4 KiB in 4 SGEs", withSRQ(rc(gather(work.OpSend, 4096, 4)))},
	{"SRQ UD send, 1 KiB in 2 SGEs", withSRQ(ud(gather(work.OpSend, 1024, 2)))},

	{"16 QPs, write, 8 B inline", onManyPairs(smallWrite.load)},
	{"16 QPs, send, 64 B", onManyPairs(smallSend.load)},
	{"16 QPs and one poll, read, 256 B", onManyPairs(withOnePoll(rc(gather(work.OpRead, 256, 1))))},

	{"mixed write, read, fetch-add and send", rc(
		inline(work.OpWrite, 8), gather(work.OpRead, 4096, 1), gather(work.OpFetchAdd, 8, 1), gather(work.OpSend, 64, 1))},
	{"mixed writes, inline and in SGEs", rc(
		inline(work.OpWrite, 5), gather(work.OpWrite, 4096, 1), inline(work.OpWrite, 90), gather(work.OpWrite, 4096, 4))},
	{"mixed sends and writes with immediates", rc(
		gather(work.OpSend, 1024, 2), gather(work.OpWriteImm, 4096, 1), inline(work.OpSendImm, 32), inline(work.OpSend, 64))},
}

// efaLoads has what Debian's libefa can do.
var efaLoads = []namedLoad{
	{"read, 4 KiB", srd(gather(work.OpRead, 4096, 1))},
	{"send, 8 B inline", srd(inline(work.OpSend, 8))},
	{"send, the most inline", srd(inline(work.OpSend, mostInline))},
	{"send, 64 B", srd(gather(work.OpSend, 64, 1))},
	{"send, 4 KiB in 2 SGEs", srd(gather(work.OpSend, 4096, 2))},
	{"send with immediate, 64 B", srd(gather(work.OpSendImm, 64, 1))},
	{"UD send, 8 B inline", unordered(ud(inline(work.OpSend, 8)))},
	{"UD send, 1 KiB", unordered(ud(gather(work.OpSend, 1024, 1)))},
	{"UD send with immediate, 1 KiB in 2 SGEs", unordered(ud(gather(work.OpSendImm, 1024, 2)))},
	{"16 QPs, send, 64 B", onManyPairs(srd(gather(work.OpSend, 64, 1)))},
	{"16 QPs and one poll, read, 256 B", onManyPairs(withOnePoll(srd(gather(work.OpRead, 256, 1))))},
	{"mixed reads and sends", srd(gather(work.OpRead, 4096, 1), inline(work.OpSend, 8), gather(work.OpSend, 1024, 2), inline(work.OpSendImm, 32))},
}

// efaWriteLoads need a later libefa, which the flag -libefa names.
var efaWriteLoads = []namedLoad{
	{"write, 4 KiB", srd(gather(work.OpWrite, 4096, 1))},
	{"write with immediate, 4 KiB", srd(gather(work.OpWriteImm, 4096, 1))},
	{"mixed sends and writes with immediates", srd(
		gather(work.OpSend, 1024, 2), gather(work.OpWriteImm, 4096, 1), inline(work.OpSendImm, 32), gather(work.OpWrite, 4096, 1))},
}

// rowsByDriver lists what is counted and recorded on each kind of device.
// On rxe nearly all instructions are the kernel's, so a few rows say everything.
// They are small, since a timer tick would meet most laps of large ones.
var rowsByDriver = map[string][]row{
	"mlx5":       append(aloneAndInBatches(verbsLoads, 0.8), callRows...),
	"efa":        aloneAndInBatches(efaLoads, 0.8),
	"efa-writes": aloneAndInBatches(efaWriteLoads, 0.8),
	"rxe":        append(aloneAndInBatches([]namedLoad{smallWrite, smallRead, smallSend}, 1.0), blockingWrite),
}

func (n namedLoad) inBatchesOf(batch int) load {
	n.load.batch = batch
	return n.load
}

func aloneAndInBatches(loads []namedLoad, goalInBatches float64) (rows []row) {
	const batch, goalAlone = 16, 1.0
	for _, n := range loads {
		rows = append(rows,
			row{name: n.name + "; alone", load: n.inBatchesOf(1), goal: goalAlone},
			row{name: fmt.Sprintf("%s; in %ds", n.name, batch), load: n.inBatchesOf(batch), goal: goalInBatches})
	}
	return rows
}

func recordPath(driver string) string { return "testdata/" + driver + ".tsv" }

func namesOf(rows []row) (names []string) {
	for _, r := range rows {
		names = append(names, r.name)
	}
	return names
}
