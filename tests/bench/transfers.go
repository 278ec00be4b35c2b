package bench

import "github.com/pureverbs/pureverbs/work"

// A traffic is one lap of package transfer: some batches of scattered blocks, which go to the peers in turn and are in flight together.
type traffic struct {
	batches, blocks, peers int
	paged                  bool
}

const blockSize = 8 * kib

// transferRow compares a block with a request that libibverbs posts in 16s. The goal stands for 250 instructions.
func transferRow(name string, op work.Op, t traffic) row {
	return row{name: "transfer " + name, layer: transferLayer, load: in16s(call(op, blockSize)), traffic: t, goal: 1.63}
}

var mainTransfers = []row{transferRow("Write, 1,024 blocks of 8 KiB", work.OpWrite, traffic{batches: 1, blocks: 1024, peers: 1})}

var otherTransfers = []row{
	transferRow("Read, 1,024 blocks of 8 KiB", work.OpRead, traffic{batches: 1, blocks: 1024, peers: 1}),
	transferRow("WritePages, 1,024 of 8 KiB", work.OpWrite, traffic{batches: 1, blocks: 1024, peers: 1, paged: true}),
	transferRow("Write, 10,240 blocks of 8 KiB", work.OpWrite, traffic{batches: 1, blocks: 10240, peers: 1}),
	transferRow("Write, 200 batches of 64 to 2 peers", work.OpWrite, traffic{batches: 200, blocks: 64, peers: 2}),
	transferRow("Write, 200 batches of 64 to 200 peers", work.OpWrite, traffic{batches: 200, blocks: 64, peers: 200}),
}
