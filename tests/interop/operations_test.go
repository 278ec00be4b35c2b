//go:build kernel

package interop

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net/netip"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/tests/internal/verbspeer"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

const (
	// Data starts at an odd offset, and guard bytes on either side must stay as they were.
	dataAt, guard = 13, 13
	largest       = 70_001
	regionSize    = dataAt + largest + guard
	// immediate has four different bytes, so that a wrong order shows.
	immediate = 0xf1020304
)

// A link is our queue pair, connected to that of the C peer.
type link struct {
	t      *testing.T
	c      *verbspeer.Peer
	theirs work.Remote
	cq     *uverbs.CQ
	qp     *uverbs.QP
	mr     *uverbs.MR
	seed   uint32
}

func newLink(t *testing.T, gid gidKind) *link {
	here, there := testbed.Pair(t)
	l := &link{t: t, c: verbspeer.Start(t)}
	pd, err := here.Device.NewPD()
	expect.OK(t, err)
	l.mr, err = pd.Alloc(regionSize, uverbs.RemoteRead|uverbs.RemoteWrite|uverbs.RemoteAtomic)
	expect.OK(t, err)
	l.cq, err = here.Device.NewCQ(uverbs.CQConfig{})
	expect.OK(t, err)
	l.qp, err = pd.NewQP(uverbs.QPConfig{SendCQ: l.cq, Source: gid.of(t, here)})
	expect.OK(t, err)

	var remote uverbs.Endpoint
	var addr string
	opened := l.c.Ask(fmt.Sprintf("open device=%s gid-index=%d size=%d", there.Name, gid.of(t, there).Index, regionSize), "ok (.*) inline=.*")
	_, err = fmt.Sscanf(opened[0], "qpn=%d psn=%d lid=%d gid=%s mtu=%d addr=%d rkey=%d size=%d",
		&remote.QPN, &remote.PSN, &remote.LID, &addr, &remote.MTU, &l.theirs.Addr, &l.theirs.Key, &l.theirs.Len)
	expect.OK(t, err)
	remote.GID = netip.MustParseAddr(addr)
	local := l.qp.Endpoint()
	l.c.Ask(fmt.Sprintf("connect qpn=%d psn=%d gid=%v mtu=%d", local.QPN, local.PSN, netip.AddrFrom16(local.GID.As16()), local.MTU), "ok")
	expect.OK(t, l.qp.Connect(remote, uverbs.ConnectConfig{}))
	return l
}

// complete checks our next completion.
func (l *link) complete(op work.Op, size int, hasImm bool) {
	l.t.Helper()
	var done [1]work.Completion
	_, err := l.cq.Wait(testbed.Context(l.t), done[:])
	expect.OK(l.t, err)
	c := done[0]
	expect.OK(l.t, c.Err())
	if c.Op != op || int(c.Len) != size || c.HasImm != hasImm || hasImm && c.Imm != immediate {
		l.t.Fatalf("got %+v, want a %v of %d bytes, with immediate: %v", c, op, size, hasImm)
	}
}

func (l *link) do(req work.Send, size int) {
	l.t.Helper()
	_, err := l.qp.PostSend(req)
	expect.OK(l.t, err)
	l.complete(req.Op, size, false)
}

// doInC has the peer post a request and see it succeed.
func (l *link) doInC(words string) {
	l.t.Helper()
	l.c.Ask("post "+words, "ok")
	l.c.Ask("wait", "ok id=0 status=0 .*")
}

// target returns the words that address our memory from an offset.
func (l *link) target(offset uint64) string {
	return fmt.Sprintf(" addr=%d rkey=%d", l.mr.Remote().Addr+offset, l.mr.Remote().Key)
}

// toC fills both sides, and checks all of the peer's bytes after move has brought it ours.
func (l *link) toC(size int, move func()) {
	l.t.Helper()
	l.seed += 2
	copy(l.mr.Bytes()[dataAt:], verbspeer.Pattern(size, l.seed))
	l.c.Ask(fmt.Sprintf("fill offset=0 length=%d seed=%d", dataAt+size+guard, l.seed+1), "ok")
	move()
	l.c.Ask(fmt.Sprintf("verify offset=0 length=%d seed=%d", dataAt, l.seed+1), "ok")
	l.c.Ask(fmt.Sprintf("verify offset=%d length=%d seed=%d", dataAt, size, l.seed), "ok")
	l.c.Ask(fmt.Sprintf("verify offset=%d from=%[1]d length=%d seed=%d", dataAt+size, guard, l.seed+1), "ok")
}

// fromC is toC in the other direction.
func (l *link) fromC(size int, move func()) {
	l.t.Helper()
	l.seed += 2
	l.c.Ask(fmt.Sprintf("fill offset=%d length=%d seed=%d", dataAt, size, l.seed), "ok")
	want := verbspeer.Pattern(dataAt+size+guard, l.seed+1)
	copy(l.mr.Bytes(), want)
	copy(want[dataAt:], verbspeer.Pattern(size, l.seed))
	move()
	if !bytes.Equal(l.mr.Bytes()[:len(want)], want) {
		l.t.Fatalf("our memory is wrong after a transfer of %d bytes", size)
	}
}

// A shape is how a message of a size is given to each side.
type shape struct {
	size   int
	inline bool
}

// cut divides the data in two elements, unless it is too small.
func (s shape) cut() (spans [][2]int) {
	for _, span := range [][2]int{{dataAt, s.size / 3}, {dataAt + s.size/3, s.size - s.size/3}} {
		if span[1] > 0 {
			spans = append(spans, span)
		}
	}
	return spans
}

func (s shape) local(mr *uverbs.MR) (list []work.SGE) {
	for _, span := range s.cut() {
		list = append(list, mr.Slice(span[0], span[0]+span[1]))
	}
	return list
}

func (s shape) words() (words string) {
	separator := " sge="
	for _, span := range s.cut() {
		words, separator = fmt.Sprintf("%s%s%d:%d", words, separator, span[0], span[1]), ","
	}
	return words
}

// A push is an operation that carries data to the responder.
type push struct {
	op          work.Op
	word        string
	writes, imm bool
}

func (l *link) pushToC(p push, s shape) {
	req := work.Send{Op: p.op, Imm: immediate, Local: s.local(l.mr)}
	if s.inline {
		req.Local, req.Inline = nil, l.mr.Bytes()[dataAt:][:s.size]
	}
	room, arrival := s.words(), fmt.Sprint("recv length=", s.size)
	if p.writes {
		req.Remote = l.theirs.Slice(dataAt, dataAt+s.size)
		room, arrival = "", fmt.Sprint("recv-write-imm length=", s.size)
	}
	if p.imm {
		arrival += fmt.Sprint(" imm=", uint32(immediate))
	}
	if p.op == work.OpWrite {
		l.do(req, s.size)
		return
	}
	l.c.Ask("recv"+room, "ok")
	l.do(req, s.size)
	l.c.Ask("wait", "ok id=0 status=0 op="+arrival)
}

func (l *link) pushFromC(p push, s shape) {
	words, room, arrival := "op="+p.word+s.words(), s.local(l.mr), work.OpRecv
	if s.inline {
		words += " inline=1"
	}
	if p.writes {
		words, room, arrival = words+l.target(dataAt), nil, work.OpRecvWrite
	}
	if p.imm {
		words += fmt.Sprint(" imm=", uint32(immediate))
	}
	if p.op == work.OpWrite {
		l.doInC(words)
		return
	}
	_, err := l.qp.PostRecv(work.Recv{Local: room})
	expect.OK(l.t, err)
	l.doInC(words)
	l.complete(arrival, s.size, p.imm)
}

func TestTransfersAgainstC(t *testing.T) {
	for gid, shapes := range map[gidKind][]shape{
		ipv4:      {{size: 0}, {size: 1}, {size: 60, inline: true}, {size: largest}},
		linkLocal: {{size: 4097}},
	} {
		t.Run(string(gid), func(t *testing.T) {
			l := newLink(t, gid)
			for _, s := range shapes {
				for _, p := range []push{
					{op: work.OpSend, word: "send"},
					{op: work.OpSendImm, word: "send-imm", imm: true},
					{op: work.OpWrite, word: "write", writes: true},
					{op: work.OpWriteImm, word: "write-imm", writes: true, imm: true},
				} {
					t.Logf("%v, %+v", p.op, s)
					l.toC(s.size, func() { l.pushToC(p, s) })
					l.fromC(s.size, func() { l.pushFromC(p, s) })
				}
				t.Logf("read, %+v", s)
				l.toC(s.size, func() { l.doInC("op=read" + s.words() + l.target(dataAt)) })
				l.fromC(s.size, func() {
					l.do(work.Send{Op: work.OpRead, Local: s.local(l.mr), Remote: l.theirs.Slice(dataAt, dataAt+s.size)}, s.size)
				})
			}
		})
	}
}

func TestAtomicsAgainstC(t *testing.T) {
	const (
		wordAt, resultAt        = 0, 8
		before, operand  uint64 = 0x01020304fffffff8, 0x8070605040302010
	)
	l := newLink(t, ipv4)
	memory, order := l.mr.Bytes(), binary.NativeEndian
	for _, c := range []struct {
		req   work.Send
		words string
		after uint64
	}{
		{work.Send{Op: work.OpFetchAdd, Add: operand}, fmt.Sprint("fetch-add add=", operand), before + operand},
		{work.Send{Op: work.OpCompareSwap, Compare: before, Swap: operand}, fmt.Sprint("compare-swap compare=", before, " swap=", operand), operand},
		{work.Send{Op: work.OpCompareSwap, Compare: 1, Swap: operand}, fmt.Sprint("compare-swap compare=1 swap=", operand), before},
	} {
		order.PutUint64(memory[resultAt:], 0)
		l.c.Ask(fmt.Sprint("store offset=", wordAt, " value=", before), "ok")
		c.req.Local, c.req.Remote = []work.SGE{l.mr.Slice(resultAt, resultAt+8)}, l.theirs.Slice(wordAt, wordAt+8)
		l.do(c.req, 8)
		l.c.Ask(fmt.Sprint("load offset=", wordAt), fmt.Sprint("ok value=", c.after))
		if old := order.Uint64(memory[resultAt:]); old != before {
			t.Errorf("our %s returned %#x, want %#x", c.words, old, before)
		}

		order.PutUint64(memory[wordAt:], before)
		l.c.Ask(fmt.Sprint("store value=0 offset=", resultAt), "ok")
		l.doInC(fmt.Sprint("op=", c.words, " sge=", resultAt, ":8", l.target(wordAt)))
		l.c.Ask(fmt.Sprint("load offset=", resultAt), fmt.Sprint("ok value=", before))
		if word := order.Uint64(memory[wordAt:]); word != c.after {
			t.Errorf("the peer's %s left %#x, want %#x", c.words, word, c.after)
		}
	}
}
