package pairtest

import (
	"encoding/binary"
	"fmt"

	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

const (
	wordSize = 8
	// operand is what atomics add or swap in. All its bytes differ, so a wrong byte order shows.
	operand = 0x0102030405060708
	// immediateBase does the same for an immediate, to which the size of its request is added.
	immediateBase = 0xa1b20000
	// margin lies ahead of each request's data. It has room for the header of a datagram, and shows a stray write.
	margin = uverbs.DatagramHeaderSize + wordSize
)

// A request is what both hosts post at the same place in a batch.
type request struct {
	op     work.Op
	size   int
	inline bool
	// swapped has the two halves of the data change places, by way of two SGEs.
	swapped bool
	// misses gives a compare-swap a value that does not match.
	misses bool
}

func (r request) String() string {
	switch {
	case r.inline:
		return fmt.Sprintf("an inline %v of %d bytes", r.op, r.size)
	case r.swapped:
		return fmt.Sprintf("a %v of %d bytes in two pieces", r.op, r.size)
	}
	return fmt.Sprintf("a %v of %d bytes", r.op, r.size)
}

func (r request) isSend() bool { return r.op == work.OpSend || r.op == work.OpSendImm }

func (r request) takesReceive() bool { return r.isSend() || r.op == work.OpWriteImm }

func (r request) hasImmediate() bool { return r.op == work.OpSendImm || r.op == work.OpWriteImm }

func (r request) immediate() uint32 { return immediateBase + uint32(r.size) }

// strideFor returns the bytes that each request of a batch gets, if the longest has the given size.
func strideFor(size int) int { return margin + (size+3*wordSize)/wordSize*wordSize }

// encode returns the request for the data at an offset of the areas.
func (l *lane) encode(r request, at int) work.Send {
	send := work.Send{Op: r.op, Dest: l.dest}
	if r.hasImmediate() {
		send.Imm = r.immediate()
	}
	local, remote := at, l.area+at
	if r.op == work.OpRead {
		local, remote = remote, local
	}
	if !r.isSend() {
		send.Remote = l.remote.Slice(remote, remote+r.size)
	}
	result := l.area + at + wordSize // an atomic's old value goes next to the word that the peer's changes
	switch {
	case r.op == work.OpFetchAdd:
		send.Add, send.Local = operand, []work.SGE{l.mr.Slice(result, result+wordSize)}
	case r.op == work.OpCompareSwap:
		send.Compare, send.Swap, send.Local = binary.NativeEndian.Uint64(l.theirs[at:]), operand, []work.SGE{l.mr.Slice(result, result+wordSize)}
		if r.misses {
			send.Compare++
		}
	case r.op == work.OpFlush, r.size == 0:
	case r.inline:
		send.Inline = l.own[at : at+r.size]
	case r.swapped:
		send.Local = []work.SGE{l.mr.Slice(local+r.size/2, local+r.size), l.mr.Slice(local, local+r.size/2)}
	default:
		send.Local = []work.SGE{l.mr.Slice(local, local+r.size)}
	}
	return send
}

// expect notes what arrives once both hosts have run a request. Its data leaves from one offset and
// arrives at another, which differ only for a send that has overtaken another.
func (l *lane) expect(r request, from, to int) {
	want, data := l.want[to:], l.theirs[from:from+r.size]
	switch {
	case r.op == work.OpFetchAdd, r.op == work.OpCompareSwap:
		copy(want[wordSize:], data)
		if r.op == work.OpFetchAdd {
			binary.NativeEndian.PutUint64(want, binary.NativeEndian.Uint64(want)+operand)
		} else if !r.misses {
			binary.NativeEndian.PutUint64(want, operand)
		}
	case r.op == work.OpFlush:
	case r.swapped:
		copy(want, data[r.size/2:])
		copy(want[r.size/2:], data[:r.size/2])
	default:
		copy(want, data)
	}
}
