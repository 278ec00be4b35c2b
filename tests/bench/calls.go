package bench

import (
	"slices"

	"github.com/pureverbs/pureverbs/work"
)

const (
	kib   = 1 << 10
	mib   = 1 << 20
	crowd = 64 // goroutines
)

// call is the load of lone requests from registered memory.
func call(op work.Op, size int) load {
	l := rc(gather(op, size, 1))
	l.batch = 1
	return l
}

// smallCall has its data in plain memory, from where C sends it inline.
func smallCall(op work.Op, size int) load {
	l := call(op, size)
	l.requests[0] = inline(op, size)
	return l
}

// plainCall has C copy the data through registered memory, as the library must.
func plainCall(op work.Op, size int) load {
	l := call(op, size)
	l.plain = true
	return l
}

func in16s(l load) load {
	l.batch = 16
	return l
}

var blockingWrite = row{name: "qp Write, 8 B", layer: connLayer, load: smallCall(work.OpWrite, 8), goal: 1.8}

// mainCalls also run with late completions. A name starts with the package, and the data is
// in plain memory unless the name says otherwise.
var mainCalls = []row{
	blockingWrite,
	{name: "qp Read, 4 KiB registered", layer: connLayer, load: call(work.OpRead, 4*kib), goal: 1.8},
	{name: "qp FetchAdd", layer: connLayer, load: call(work.OpFetchAdd, 8), goal: 1.8},
	{name: "qp Send and Recv, 64 B", layer: connLayer, load: smallCall(work.OpSend, 64), goal: 2.3},
	{name: "qp Do, 16 writes of 8 B", layer: doLayer, load: in16s(smallCall(work.OpWrite, 8)), goal: 1.3},
	{name: "qp Write, 8 B, 64 callers", layer: connLayer, load: smallCall(work.OpWrite, 8), goal: 3.5, callers: crowd},
	{name: "socket stream, 64 B round trip", layer: roundTripLayer, load: call(work.OpSend, 64), goal: 1.2},
	{name: "shmem Put, 8 B", layer: heapLayer, load: smallCall(work.OpWrite, 8), goal: 1.0},
	{name: "shmem Get, 8 B", layer: heapLayer, load: plainCall(work.OpRead, 8), goal: 1.0},
}

var otherCalls = []row{
	{name: "qp Write, 64 B", layer: connLayer, load: smallCall(work.OpWrite, 64), goal: 1.8},
	{name: "qp Write, 4 KiB registered", layer: connLayer, load: call(work.OpWrite, 4*kib), goal: 1.8},
	{name: "qp Write, 4 KiB", layer: connLayer, load: plainCall(work.OpWrite, 4*kib), goal: 1.8},
	{name: "qp Write, 64 KiB", layer: connLayer, load: plainCall(work.OpWrite, 64*kib), goal: 1.8},
	{name: "qp Write, 1 MiB", layer: connLayer, load: plainCall(work.OpWrite, mib), goal: 1.2},
	{name: "qp Read, 64 B", layer: connLayer, load: plainCall(work.OpRead, 64), goal: 1.8},
	{name: "qp Read, 4 KiB", layer: connLayer, load: plainCall(work.OpRead, 4*kib), goal: 1.8},
	{name: "qp Read, 1 MiB", layer: connLayer, load: plainCall(work.OpRead, mib), goal: 1.2},
	{name: "qp CompareSwap", layer: connLayer, load: call(work.OpCompareSwap, 8), goal: 1.8},
	{name: "qp Send and Recv, 4 KiB", layer: connLayer, load: plainCall(work.OpSend, 4*kib), goal: 2.3},
	{name: "qp Do, 16 writes of 4 KiB registered", layer: doLayer, load: in16s(call(work.OpWrite, 4*kib)), goal: 1.3},
	{name: "qp Start, 16 writes of 8 B", layer: startLayer, load: in16s(smallCall(work.OpWrite, 8)), goal: 1.3},

	{name: "qp Write, 4 KiB, 64 callers", layer: connLayer, load: plainCall(work.OpWrite, 4*kib), goal: 3.5, callers: crowd},
	{name: "qp Read, 4 KiB registered, 64 callers", layer: connLayer, load: call(work.OpRead, 4*kib), goal: 3.5, callers: crowd},
	{name: "qp Read, 4 KiB, 64 callers", layer: connLayer, load: plainCall(work.OpRead, 4*kib), goal: 3.5, callers: crowd},
	{name: "qp FetchAdd, 64 callers", layer: connLayer, load: call(work.OpFetchAdd, 8), goal: 3.5, callers: crowd},
	{name: "qp Send and Recv, 64 B, 64 callers", layer: connLayer, load: smallCall(work.OpSend, 64), goal: 5, callers: crowd},

	{name: "socket stream, 4 KiB round trip", layer: roundTripLayer, load: call(work.OpSend, 4*kib), goal: 1.2},
	{name: "socket stream, 64 KiB one way", layer: oneWayLayer, load: call(work.OpSend, 64*kib), goal: 1.0},
	{name: "socket stream, 1 MiB one way", layer: oneWayLayer, load: call(work.OpSend, mib), goal: 1.0},
	{name: "socket message, 64 B", layer: pooledMessageLayer, load: smallCall(work.OpSend, 64), goal: 2.3},
	{name: "socket message, 4 KiB registered", layer: registeredMessageLayer, load: call(work.OpSend, 4*kib), goal: 2.3},
	{name: "socket message, 16 of 4 KiB registered", layer: registeredMessageLayer, load: in16s(call(work.OpSend, 4*kib)), goal: 2.3},

	{name: "shmem Put, 4 KiB registered", layer: heapLayer, load: call(work.OpWrite, 4*kib), goal: 1.0},
	{name: "shmem Get, 4 KiB registered", layer: heapLayer, load: call(work.OpRead, 4*kib), goal: 1.0},
	{name: "shmem 16 StartPut of 8 B and Quiet", layer: heapLayer, load: in16s(smallCall(work.OpWrite, 8)), goal: 1.0},

	{name: "s3rdma GET, 64 MiB registered", layer: objectLayer, load: call(work.OpWrite, 64*mib), goal: 1.2},

	// Both members are counted, against one message.
	{name: "shmem Barrier of two", layer: heapBarrierLayer, load: smallCall(work.OpSend, 64), goal: 3.5},
	{name: "group Barrier of two", layer: groupBarrierLayer, load: smallCall(work.OpSend, 64), goal: 3.5},
}

// callRows are the rows of the packages above the verbs.
var callRows = slices.Concat(mainCalls, otherCalls, late(mainCalls), mainTransfers, otherTransfers, late(mainTransfers))

func late(rows []row) []row {
	rows = slices.Clone(rows)
	for i := range rows {
		rows[i].name += "; late"
		rows[i].load.late = true
	}
	return rows
}
