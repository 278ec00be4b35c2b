package conformance

import (
	"encoding/binary"
	"math"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// sizes lie around the limits of inline data, packets and pages.
var sizes = []int{0, 1, 7, 8, 63, 64, 65, 1023, 1024, 1025, 4095, 4096, 4097, 3*4096 + 5}

const immediate = 0x01020304

func TestOperations(t *testing.T) {
	onEveryKernelInterface(t, func(t *testing.T, nodeA, nodeB *testbed.Node) {
		a, b := connectNodes(t, nodeA, nodeB, uverbs.QPConfig{})
		for _, op := range []work.Op{work.OpSend, work.OpSendImm, work.OpWrite, work.OpWriteImm, work.OpRead} {
			for _, size := range sizes {
				transfer(a, b, op, size)
			}
			transfer(b, a, op, 100)
		}
		if a.Device.Features().Atomics {
			atomics(a, b)
		}
		a.expectNothing()
		b.expectNothing()
	})
}

// transfer moves size bytes between odd addresses, and checks them, their surroundings and the completions.
func transfer(a, b *end, op work.Op, size int) {
	const localAt, remoteAt, margin = 3, 5, 16
	t, id := a.t, math.MaxUint64-uint64(size)
	t.Helper()
	source, target, targetAt := a.buf[localAt:][:size], b.buf[:size+margin], remoteAt
	if op == work.OpRead {
		source, target, targetAt = b.buf[remoteAt:][:size], a.buf[:size+margin], localAt
	}
	patternSeed++
	testbed.Fill(source, patternSeed)
	clear(target)

	req := work.Send{ID: id, Op: op, Local: a.local(localAt, localAt+size), Imm: immediate}
	isSend, hasImm := op == work.OpSend || op == work.OpSendImm, op == work.OpSendImm || op == work.OpWriteImm
	received := work.OpRecvWrite
	if isSend {
		received = work.OpRecv
		b.postRecv(id, b.local(remoteAt, regionSize))
	} else if req.Remote = b.remote(remoteAt, regionSize); hasImm {
		b.postRecv(id, nil)
	}
	equal(t, "the completed length", int(a.do(req).Len), size)
	if isSend || hasImm {
		c := b.expect(id, received)
		if int(c.Len) != size || c.HasImm != hasImm || hasImm && c.Imm != immediate {
			t.Errorf("%v of %d bytes arrived as %+v", op, size, c)
		}
	}
	testbed.Check(t, target[targetAt:][:size], patternSeed)
	untouched(t, "the memory before the target", target[:targetAt])
	untouched(t, "the memory after the target", target[targetAt+size:])
}

func word(b []byte) uint64 { return binary.NativeEndian.Uint64(b) }

func atomics(a, b *end) {
	const start = 0x0102030405060708
	binary.NativeEndian.PutUint64(b.buf[8:], start)
	old := uint64(start)
	for _, step := range []struct {
		req  work.Send
		want uint64
	}{
		{work.Send{Op: work.OpFetchAdd, Add: 0xff}, start + 0xff},
		{work.Send{Op: work.OpFetchAdd, Add: math.MaxUint64}, start + 0xfe},
		{work.Send{Op: work.OpCompareSwap, Compare: start, Swap: 1}, start + 0xfe},
		{work.Send{Op: work.OpCompareSwap, Compare: start + 0xfe, Swap: 1 << 63}, 1 << 63},
	} {
		step.req.Local, step.req.Remote = a.local(0, 8), b.remote(8, 16)
		a.do(step.req)
		equal(a.t, "the old value", word(a.buf), old)
		equal(a.t, "the new value", word(b.buf[8:]), step.want)
		old = step.want
	}
}

func TestLargeTransfers(t *testing.T) {
	size := scaled(1<<20) + 1
	a, b := connected(t, uverbs.QPConfig{})
	here, there := a.alloc(size, fullAccess), b.alloc(size, fullAccess)
	testbed.Fill(here.Bytes(), 1)
	a.do(work.Send{Op: work.OpWrite, Local: sges(here, 0, size), Remote: there.Remote()})
	clear(here.Bytes())
	a.do(work.Send{Op: work.OpRead, Local: sges(here, 0, size), Remote: there.Remote()})
	clear(there.Bytes())
	b.postRecv(0, sges(there, 0, size))
	a.do(work.Send{Local: sges(here, 0, size)})
	b.expect(0, work.OpRecv)
	testbed.Check(t, there.Bytes(), 1)
}

func TestScatterGather(t *testing.T) {
	const size = 9000
	a, b := connected(t, uverbs.QPConfig{})
	// Pieces that are out of order, in two regions, and empty.
	pieces := func(e *end) (list []work.SGE, memory [][]byte) {
		other := e.alloc(5000, uverbs.LocalWrite)
		return []work.SGE{e.mr.Slice(20000, 20001), other.Slice(0, 5000), e.mr.Slice(7, 7), e.mr.Slice(10000, 13999)},
			[][]byte{e.buf[20000:20001], other.Bytes(), e.buf[10000:13999]}
	}
	join := func(memory [][]byte) (all []byte) {
		for _, piece := range memory {
			all = append(all, piece...)
		}
		return all
	}
	gather, gathered := pieces(a)
	scatter, scattered := pieces(b)

	testbed.Fill(b.buf[:size], 1)
	a.do(work.Send{Op: work.OpRead, Local: gather, Remote: b.remote(0, size)})
	testbed.Check(t, join(gathered), 1)

	a.do(work.Send{Op: work.OpWrite, Local: gather, Remote: b.remote(30000, regionSize)})
	testbed.Check(t, b.buf[30000:][:size], 1)

	b.postRecv(0, scatter)
	a.do(work.Send{Local: gather})
	equal(t, "the received length", b.expect(0, work.OpRecv).Len, size)
	testbed.Check(t, join(scattered), 1)
}

func TestInlineIsCopiedByThePost(t *testing.T) {
	const maxInline = 200
	a, b := connected(t, uverbs.QPConfig{MaxInline: maxInline, SendDepth: 4})
	for size := 1; size <= maxInline; size += 11 - size%2 {
		data := testbed.Pattern(size, uint64(size))
		// With no receive posted yet, the device still has the send when data is cleared.
		a.post(work.Send{ID: 1, Inline: data}, work.Send{ID: 2, Op: work.OpWrite, Inline: data, Remote: b.remote(1000, 2000)})
		clear(data)
		b.postRecv(0, b.local(0, size))
		a.expect(1, work.OpSend)
		a.expect(2, work.OpWrite)
		b.expect(0, work.OpRecv)
		testbed.Check(t, b.buf[:size], uint64(size))
		testbed.Check(t, b.buf[1000:][:size], uint64(size))
	}
	a.do(work.Send{Op: work.OpWrite, Inline: testbed.Pattern(maxInline, 0), Remote: b.mr.Remote()})
	testbed.Check(t, b.buf[:maxInline], 0)
}

func TestZeroLengthNeedsNoMemory(t *testing.T) {
	a, b := connected(t, uverbs.QPConfig{})
	b.postRecv(1, nil)
	b.postRecv(2, nil)
	for _, op := range []work.Op{work.OpSend, work.OpWrite, work.OpRead, work.OpWriteImm} {
		a.do(work.Send{Op: op, Imm: immediate})
	}
	equal(t, "the length", b.expect(1, work.OpRecv).Len, 0)
	equal(t, "the immediate", b.expect(2, work.OpRecvWrite).Imm, immediate)
}

func TestFenceWaitsForReads(t *testing.T) {
	const size = 16 << 10
	a, b := connected(t, uverbs.QPConfig{})
	testbed.Fill(b.buf[:size], 1)
	a.post(
		work.Send{ID: 1, Op: work.OpRead, Flags: work.Unsignaled, Local: a.local(0, size), Remote: b.remote(0, size)},
		work.Send{ID: 2, Op: work.OpWrite, Flags: work.Fence, Local: a.local(0, size), Remote: b.remote(size, 2*size)})
	a.expect(2, work.OpWrite)
	testbed.Check(t, b.buf[size:2*size], 1)
}

// Batches of a size that shares no factor with the rings' wrap them at every place.
func TestUnsignaledBatchesWrapTheRings(t *testing.T) {
	const batch = 7
	a, b := connected(t, uverbs.QPConfig{SendDepth: batch, RecvDepth: batch})
	for round := range uint64(20) {
		var (
			sends [batch]work.Send
			recvs [batch]work.Recv
		)
		testbed.Fill(a.buf[:batch*100], round)
		for i := range batch {
			id := round*batch + uint64(i)
			sends[i] = work.Send{ID: id, Op: work.OpSendImm, Imm: uint32(id), Flags: work.Unsignaled, Local: a.local(i*100, i*100+100)}
			recvs[i] = work.Recv{ID: id, Local: b.local(i*100, i*100+100)}
		}
		sends[batch-1].Flags = 0
		must(b.qp.PostRecv(recvs[:]...))(t)
		a.post(sends[:]...)
		a.expect(sends[batch-1].ID, work.OpSendImm)
		for _, recv := range recvs {
			equal(t, "the immediate", b.expect(recv.ID, work.OpRecv).Imm, uint32(recv.ID))
		}
		testbed.Check(t, b.buf[:batch*100], round)
	}
	a.expectNothing()
}

func TestSeparateCQs(t *testing.T) {
	node := testbed.One(t)
	recvCQ := must(node.Device.NewCQ(uverbs.CQConfig{}))(t)
	e := newEnd(t, node, uverbs.QPConfig{RecvCQ: recvCQ}).loopback()
	e.postRecv(1, nil)
	e.do(work.Send{ID: 2})
	equal(t, "the ID on the receive CQ", e.nextOn(recvCQ).ID, 1)
	e.expectNothing()
}

func TestManyQPsShareACQAndACounter(t *testing.T) {
	const each = 4
	a, b := newEnds(t, uverbs.QPConfig{})
	add := work.Send{Op: work.OpFetchAdd, Add: 1, Remote: b.remote(0, 8)}
	if !a.Device.Features().Atomics {
		expect.Error(t, failure(a.loopback().qp.PostSend(add)), uverbs.ErrUnsupported, "Features")
		return
	}
	count, left := scaled(30), map[uint32]int{}
	for i := range count {
		config := uverbs.QPConfig{SendDepth: each, RecvDepth: 1, SendCQ: a.cq}
		client := a.sibling(config)
		config.SendCQ = b.cq
		connect(client, b.sibling(config), uverbs.ConnectConfig{})
		for j := i * each; j < (i+1)*each; j++ {
			add.Local = a.local(j*8, j*8+8)
			client.post(add)
		}
		left[client.qp.Number()] = each
	}
	for range count * each {
		c := a.next()
		expect.OK(t, c.Err())
		if left[c.QPN]--; left[c.QPN] < 0 {
			t.Errorf("a completion too many for QP %d", c.QPN)
		}
	}
	tickets := map[uint64]bool{}
	for j := range count * each {
		tickets[word(a.buf[j*8:])] = true
	}
	equal(t, "the number of distinct old values", len(tickets), count*each)
	equal(t, "the counter", word(b.buf), uint64(count*each))
}

func TestFlush(t *testing.T) {
	a, b := connected(t, uverbs.QPConfig{})
	if !a.Device.Features().Flush {
		expect.Error(t, failure(a.qp.PostSend(work.Send{Op: work.OpFlush, Remote: b.remote(0, 8)})), uverbs.ErrUnsupported, "Features")
		expect.Error(t, failure(b.pd.Alloc(8, uverbs.RemoteFlush)), uverbs.ErrUnsupported, "Features.Flush")
		return
	}
	target := b.alloc(5000, uverbs.RemoteWrite|uverbs.RemoteFlush)
	testbed.Fill(a.buf, 1)
	a.post(work.Send{Op: work.OpWrite, Flags: work.Unsignaled, Local: a.local(0, 5000), Remote: target.Remote()})
	a.do(work.Send{Op: work.OpFlush, Remote: target.Remote()})
	testbed.Check(t, target.Bytes(), 1)
	expect.Error(t, a.fail(work.Send{Op: work.OpFlush, Remote: b.remote(0, 8)}, work.StatusRemoteAccess), work.StatusRemoteAccess, "lacks the right")
}

func TestAtomicWrite(t *testing.T) {
	a, b := connected(t, uverbs.QPConfig{MaxInline: -1})
	req := work.Send{Op: work.OpAtomicWrite, Inline: testbed.Pattern(8, 1), Remote: b.remote(8, 16)}
	if !a.Device.Features().AtomicWrite {
		expect.Error(t, failure(a.qp.PostSend(req)), uverbs.ErrUnsupported, "Features")
		return
	}
	a.do(req)
	testbed.Check(t, b.buf[8:16], 1)
	untouched(t, "the memory after the word", b.buf[16:])
}

func TestUnreliableConnection(t *testing.T) {
	a, b := connected(t, uverbs.QPConfig{Transport: uverbs.UC})
	for _, size := range sizes {
		exchange(a, b, size)
		transfer(a, b, work.OpSendImm, size)
		transfer(a, b, work.OpWriteImm, size)
	}
	for _, op := range []work.Op{work.OpRead, work.OpFetchAdd, work.OpCompareSwap} {
		expect.Error(t, failure(a.qp.PostSend(work.Send{Op: op, Local: a.local(0, 8), Remote: b.remote(0, 8)})), uverbs.ErrUnsupported, "transport")
	}

	// A refused write is lost in silence, and the connection lives on.
	guarded := b.alloc(8, uverbs.LocalWrite)
	a.do(work.Send{Op: work.OpWrite, Inline: []byte("intruder"), Remote: guarded.Remote()})
	exchange(a, b, 100)
	untouched(t, "a region without RemoteWrite", guarded.Bytes())
}
