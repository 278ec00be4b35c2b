package demo

import (
	"context"
	"encoding/binary"
	"errors"

	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

const (
	messageSize = 10_000 // several packets at any MTU, the last one short
	wordSize    = 8
	batchSize   = 16
	immediate   = 0x01020304

	// Data moves between odd offsets, and atomics work on an aligned word.
	nearAt, farAt, wordAt = 3, 101, 64
)

// A step posts requests, and makes the same changes to each side's want.
type step struct {
	name  string
	bytes int // or as many as op takes on the device
	run   action
	// op is the operation that the device must have.
	op        work.Op
	inline    bool
	transport uverbs.Transport
	missing   bool
}

type action func(ctx context.Context, p *pair, size int) error

func steps(device *uverbs.Device) []step {
	list := []step{
		{name: "send", bytes: messageSize, run: send(work.OpSend, 0)},
		{name: "send with immediate", bytes: messageSize, run: send(work.OpSendImm, immediate)},
		{name: "send, inline", bytes: 48, run: sendInline, inline: true},
		{name: "send, gathered and scattered", bytes: messageSize, run: sendGathered},
		{name: "send, empty", run: send(work.OpSend, 0)},
		{name: "write", bytes: messageSize, run: write, op: work.OpWrite},
		{name: "write with immediate", bytes: messageSize, run: writeImm, op: work.OpWriteImm},
		{name: "write, 16 with one doorbell", bytes: batchSize * 512, run: writeBatch, op: work.OpWrite},
		{name: "read", bytes: messageSize, run: read, op: work.OpRead},
		{name: "read, then fenced write", bytes: 4096, run: readThenWrite, op: work.OpRead, missing: !device.Features().Ordered},
		{name: "fetch-add", bytes: wordSize, run: fetchAdd, op: work.OpFetchAdd},
		{name: "compare-swap", bytes: wordSize, run: compareSwap, op: work.OpCompareSwap},
		{name: "atomic write", bytes: wordSize, run: atomicWrite, op: work.OpAtomicWrite},
		{name: "write, then flush", bytes: messageSize, run: flush, op: work.OpFlush},
		{name: "bind and revoke a window", bytes: 1000, run: useWindow, op: work.OpBind},
		{name: "unreliable send", bytes: messageSize, run: send(work.OpSend, 0), transport: uverbs.UC},
		{name: "datagram", bytes: 256, run: sendDatagram, transport: uverbs.UD},
	}
	for i := range list {
		s := &list[i]
		if s.transport == uverbs.RC && !device.Supports(uverbs.RC) {
			s.transport = uverbs.SRD
		}
		s.missing = s.missing || !device.Supports(s.transport, s.op)
	}
	return list
}

// fit returns the size of a step on this pair.
func (p *pair) fit(s step) int {
	limits := p.near.qp.Limits(s.op)
	if s.inline {
		return min(s.bytes, limits.MaxInline)
	}
	return int(min(uint32(s.bytes), limits.MaxLen))
}

// push returns a request for size bytes of near, and expects them at far.
func (p *pair) push(op work.Op, offset, size int) work.Send {
	copy(p.far.want[farAt+offset:], p.near.want[nearAt+offset:][:size])
	req := work.Send{Op: op, Local: p.near.span(nearAt+offset, size)}
	if op == work.OpWrite || op == work.OpWriteImm {
		req.Remote = p.far.remote(farAt+offset, size)
	}
	return req
}

// pull is push for a read.
func (p *pair) pull(size int) work.Send {
	copy(p.near.want[nearAt:], p.far.want[farAt:][:size])
	return work.Send{Op: work.OpRead, Local: p.near.span(nearAt, size), Remote: p.far.remote(farAt, size)}
}

func send(op work.Op, imm uint32) action {
	return func(ctx context.Context, p *pair, size int) error {
		req := p.push(op, 0, size)
		req.Imm = imm
		return p.deliver(ctx, req, p.far.span(farAt, size+1), size)
	}
}

func sendInline(ctx context.Context, p *pair, size int) error {
	copy(p.far.want[farAt:], p.near.want[:size])
	return p.deliver(ctx, work.Send{Inline: p.near.want[:size]}, p.far.span(farAt, size), size)
}

// sendGathered sends the tail of a message before its head, into two buffers with a gap between.
func sendGathered(ctx context.Context, p *pair, size int) error {
	const cut, first = 777, 50
	message := append(append([]byte{}, p.near.want[cut:size]...), p.near.want[:cut]...)
	copy(p.far.want, message[:first])
	copy(p.far.want[farAt:], message[first:])
	req := work.Send{Local: append(p.near.span(cut, size-cut), p.near.span(0, cut)...)}
	return p.deliver(ctx, req, append(p.far.span(0, first), p.far.span(farAt, size)...), size)
}

func write(ctx context.Context, p *pair, size int) error {
	return p.near.do(ctx, p.push(work.OpWrite, 0, size))
}

func writeImm(ctx context.Context, p *pair, size int) error {
	req := p.push(work.OpWriteImm, 0, size)
	req.Imm = immediate
	return p.deliver(ctx, req, nil, size)
}

func writeBatch(ctx context.Context, p *pair, size int) error {
	reqs, each := make([]work.Send, batchSize), size/batchSize
	for i := range reqs {
		reqs[i] = p.push(work.OpWrite, i*each, each)
	}
	return p.near.do(ctx, reqs...)
}

func read(ctx context.Context, p *pair, size int) error { return p.near.do(ctx, p.pull(size)) }

// readThenWrite copies within far by way of near. Without the fence, the write could start too early.
func readThenWrite(ctx context.Context, p *pair, size int) error {
	const to = regionSize / 2
	copy(p.far.want[to:], p.far.want[farAt:][:size])
	return p.near.do(ctx, p.pull(size),
		work.Send{Op: work.OpWrite, Flags: work.Fence, Local: p.near.span(nearAt, size), Remote: p.far.remote(to, size)})
}

func (p *pair) word() uint64 { return binary.NativeEndian.Uint64(p.far.want[wordAt:]) }

// atomic runs req on far's word, and expects that to become next and its old value to come back.
func (p *pair) atomic(ctx context.Context, req work.Send, next uint64) error {
	binary.NativeEndian.PutUint64(p.near.want, p.word())
	binary.NativeEndian.PutUint64(p.far.want[wordAt:], next)
	req.Local, req.Remote = p.near.span(0, wordSize), p.far.remote(wordAt, wordSize)
	return p.near.do(ctx, req)
}

func fetchAdd(ctx context.Context, p *pair, _ int) error {
	const delta = 1<<40 + 42
	return p.atomic(ctx, work.Send{Op: work.OpFetchAdd, Add: delta}, p.word()+delta)
}

// compareSwap swaps once, and then tries with a value that no longer matches.
func compareSwap(ctx context.Context, p *pair, _ int) error {
	old := p.word()
	if err := p.atomic(ctx, work.Send{Op: work.OpCompareSwap, Compare: old, Swap: ^old}, ^old); err != nil {
		return err
	}
	if err := p.near.compare("requester"); err != nil {
		return err
	}
	return p.atomic(ctx, work.Send{Op: work.OpCompareSwap, Compare: old, Swap: old + 1}, ^old)
}

func atomicWrite(ctx context.Context, p *pair, size int) error {
	copy(p.far.want[wordAt:], p.near.want[:size])
	return p.near.do(ctx, work.Send{Op: work.OpAtomicWrite, Inline: p.near.want[:size], Remote: p.far.remote(wordAt, size)})
}

func flush(ctx context.Context, p *pair, size int) error {
	req := p.push(work.OpWrite, 0, size)
	return p.near.do(ctx, req, work.Send{Op: work.OpFlush, Remote: req.Remote})
}

// useWindow writes half of its bytes through each of two bindings. Far revokes the first, and near the second.
func useWindow(ctx context.Context, p *pair, size int) error {
	window, err := p.pd.NewMW()
	if err != nil {
		return err
	}
	half := size / 2
	key, err := p.writeThrough(ctx, window, 0, half)
	if err != nil {
		return err
	}
	if err := p.far.do(ctx, work.Send{Op: work.OpInvalidate, Invalidate: key}); err != nil {
		return err
	}
	key, err = p.writeThrough(ctx, window, half, half)
	if err != nil {
		return err
	}
	return errors.Join(p.deliver(ctx, work.Send{Op: work.OpSendInvalidate, Invalidate: key}, nil, 0), window.Close())
}

func (p *pair) writeThrough(ctx context.Context, window *uverbs.MW, offset, size int) (key uint32, err error) {
	bind, err := window.Bind(p.far.mr, farAt+offset, farAt+offset+size, uverbs.RemoteWrite)
	if err != nil {
		return 0, err
	}
	if err := p.far.do(ctx, bind); err != nil {
		return 0, err
	}
	req := p.push(work.OpWrite, offset, size)
	req.Remote = bind.Remote
	return bind.Remote.Key, p.near.do(ctx, req)
}

func sendDatagram(ctx context.Context, p *pair, size int) error {
	const headerAt = farAt - uverbs.DatagramHeaderSize
	length := uverbs.DatagramHeaderSize + size
	err := p.deliver(ctx, p.push(work.OpSend, 0, size), p.far.span(headerAt, length), length)
	copy(p.far.want[headerAt:farAt], p.far.mr.Bytes()[headerAt:]) // the network header is the device's to write
	return err
}
