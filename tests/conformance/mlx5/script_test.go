//go:build kernel && mlx5

package mlx5

import (
	"fmt"
	"math/rand/v2"
	"strings"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// tests/internal/peers/mlx5_replay.c has the same numbers. Requests read the first
// sourceSize bytes of the region, and write only to the rest.
const (
	maxBatch, maxSGE, maxInline, cqSize = 128, 6, 400, 255
	iova, regionSize, sourceSize        = 0x7654000, 32768, 8192
	qkey, dcKey                         = 0x1badcafe, 0x0123456789abcdef
)

var datagramPath = uverbs.Path{FlowLabel: 0xabcde, TrafficClass: 0x68, HopLimit: 9, ServiceLevel: 3, MaxGbps: 40}

// A span is a range of the region.
type span struct{ offset, length int }

// A request is a send request in terms that fit both libraries.
type request struct {
	op        work.Op
	flags     work.Flags
	inline    bool
	immediate uint32
	remote    int    // offset in the region
	a, b      uint64 // add, or compare and swap, or a window's length and access
	list      []span
}

// A batch is the receives that it uses up, and requests for one doorbell.
type batch struct {
	receives [][]span
	requests []request
}

func (b *batch) signalled() (count int) {
	for _, r := range b.requests {
		if r.flags&work.Unsignaled == 0 {
			count++
		}
	}
	return count
}

// An author writes random scripts that a queue pair can carry out.
type author struct {
	*rand.Rand
	kind  string
	bound bool // the window
}

var operations = map[string][]work.Op{
	"rc": {
		work.OpSend, work.OpSendImm, work.OpWrite, work.OpWrite, work.OpWriteImm, work.OpRead,
		work.OpFetchAdd, work.OpCompareSwap, work.OpBind,
	},
	"dc":  {work.OpSend, work.OpSendImm, work.OpWrite, work.OpWriteImm, work.OpRead, work.OpFetchAdd, work.OpCompareSwap},
	"uc":  {work.OpSend, work.OpSendImm, work.OpWrite, work.OpWriteImm, work.OpBind},
	"ud":  {work.OpSend, work.OpSendImm},
	"srq": {work.OpSend, work.OpSendImm, work.OpWriteImm},
}

func hasSRQ(kind string) bool { return kind == "srq" || kind == "dc" }

func (a *author) script(requests int) (script []batch) {
	for requests > 0 {
		b := a.batch()
		script, requests = append(script, b), requests-len(b.requests)
	}
	return script
}

func (a *author) batch() (b batch) {
	for size := max(1, a.IntN(16)-4); len(b.requests) < size; {
		r := a.request()
		b.requests = append(b.requests, r)
		switch r.op {
		case work.OpSend, work.OpSendImm, work.OpWriteImm, work.OpSendInvalidate:
			b.receives = append(b.receives, a.receive())
		}
		// The next bind has to wait for the responder, and libmlx5 reads a window's old key only when it posts.
		if r.op == work.OpSendInvalidate || r.op == work.OpBind {
			break
		}
	}
	b.requests[len(b.requests)-1].flags &^= work.Unsignaled
	return b
}

func (a *author) request() request {
	ops := operations[a.kind]
	r := request{
		op: ops[a.IntN(len(ops))], flags: work.Flags(a.IntN(8)), immediate: a.Uint32(),
		remote: sourceSize + 8*a.IntN(1024), a: a.Uint64(), b: a.Uint64(),
	}
	if r.op == work.OpBind {
		if a.bound = !a.bound; !a.bound {
			r.op = work.OpInvalidate
			if a.kind == "rc" && a.IntN(2) == 0 {
				r.op = work.OpSendInvalidate
			}
		}
	}
	switch r.op {
	case work.OpInvalidate:
	case work.OpBind:
		r.a, r.b = 1+a.Uint64N(4096), a.Uint64()&uint64(everyRight)
	case work.OpFetchAdd, work.OpCompareSwap:
		r.list = []span{{sourceSize + 8*a.IntN(1024), 8}}
	case work.OpRead:
		r.list = a.list(sourceSize, true)
	default:
		if r.list = a.list(0, true); a.IntN(2) == 0 {
			r.inline, r.list = true, []span{{a.IntN(4096), 1 + a.IntN([]int{48, maxInline}[a.IntN(2)])}}
		}
	}
	return r
}

// list returns spans from base on: most often one, and none to maxSGE otherwise.
func (a *author) list(base int, allowEmpty bool) []span {
	list := make([]span, []int{1, a.IntN(maxSGE + 1)}[a.IntN(2)])
	for i := range list {
		list[i] = span{base + a.IntN(4096), 1 + a.IntN(150)}
		if allowEmpty && a.IntN(8) == 0 {
			list[i].length = 0
		}
	}
	return list
}

func (a *author) receive() []span {
	// An empty SGE is left out, except by libmlx5's SRQ, where the device takes it for 2 GiB.
	list := a.list(sourceSize, !hasSRQ(a.kind))
	return append(list[:max(len(list)-1, 0)], span{sourceSize + a.IntN(4096), 1024})
}

var verbsOpcodes = map[work.Op]int{
	work.OpSend: abi.WRSend, work.OpSendImm: abi.WRSendWithImm, work.OpSendInvalidate: abi.WRSendWithInv,
	work.OpWrite: abi.WRRDMAWrite, work.OpWriteImm: abi.WRRDMAWriteWithImm, work.OpRead: abi.WRRDMARead,
	work.OpFetchAdd: abi.WRAtomicFetchAndAdd, work.OpCompareSwap: abi.WRAtomicCmpAndSwp,
	work.OpBind: abi.WRBindMW, work.OpInvalidate: abi.WRLocalInv,
}

// text returns a script as mlx5_replay reads it.
func text(script []batch) string {
	var out strings.Builder
	list := func(list []span) {
		fmt.Fprint(&out, len(list))
		for _, s := range list {
			fmt.Fprintf(&out, " %d %d", s.offset, s.length)
		}
		out.WriteByte('\n')
	}
	for _, b := range script {
		for _, receive := range b.receives {
			out.WriteString("r ")
			list(receive)
		}
		for _, r := range b.requests {
			flags := 0
			for flag, set := range map[int]bool{
				abi.SendSignaled: r.flags&work.Unsignaled == 0, abi.SendFence: r.flags&work.Fence != 0,
				abi.SendSolicited: r.flags&work.Solicited != 0, abi.SendInline: r.inline,
			} {
				if set {
					flags |= flag
				}
			}
			fmt.Fprintf(&out, "s %d %d %d %d %d %d ", verbsOpcodes[r.op], flags, r.immediate, r.remote, r.a, r.b)
			list(r.list)
		}
		fmt.Fprintf(&out, "p %d %d\n", b.signalled(), len(b.receives))
	}
	return out.String()
}
