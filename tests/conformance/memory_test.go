package conformance

import (
	"os"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// reach writes a pattern through remote, and checks that it lands in memory.
func (e *end) reach(remote work.Remote, memory []byte) {
	e.t.Helper()
	patternSeed++
	testbed.Fill(e.buf[:len(memory)], patternSeed)
	e.do(work.Send{Op: work.OpWrite, Local: e.local(0, len(memory)), Remote: remote})
	testbed.Check(e.t, memory, patternSeed)
}

// refused checks that peer denies an operation on remote, and connects the two again.
func (e *end) refused(peer *end, op work.Op, remote work.Remote) {
	e.t.Helper()
	_ = e.fail(work.Send{Op: op, Local: e.local(0, 8), Remote: remote}, work.StatusRemoteAccess)
	reconnect(e, peer, uverbs.ConnectConfig{})
}

func TestRegisterTheCallersMemory(t *testing.T) {
	inAnyOrder(t)
	a, b := connected(t, uverbs.QPConfig{})
	a.needs(work.OpWrite)
	var onStack [100]byte
	for _, memory := range [][]byte{onStack[:], make([]byte, 1), make([]byte, 10000)[4093:9001]} {
		for _, access := range []uverbs.Access{uverbs.RemoteWrite, uverbs.RemoteWrite | uverbs.RelaxedOrdering} {
			a.reach(must(b.pd.Register(memory, access))(t).Remote(), memory)
		}
	}
	expect.Error(t, failure(b.pd.Register(nil, 0)), uverbs.ErrInvalid, "empty")
	expect.Error(t, failure(b.pd.Alloc(-1, 0)), uverbs.ErrInvalid, "size")
	expect.Error(t, failure(b.pd.Alloc(8, 1<<30)), uverbs.ErrInvalid, "unknown flags")
}

func TestRegisterAtAChosenAddress(t *testing.T) {
	inAnyOrder(t)
	a, b := connected(t, uverbs.QPConfig{})
	a.needs(work.OpWrite)
	memory := b.buf[:10000]
	for _, addr := range []uint64{0, 0x1234_5678_0000_0000} {
		mr := must(b.pd.RegisterAt(memory, addr, rightsOf(b.Node)))(t)
		equal(t, "the region's address", mr.Remote().Addr, addr)
		a.reach(work.Remote{Addr: addr + 5000, Len: 100, Key: mr.Remote().Key}, memory[5000:5100])

		testbed.Fill(memory[4000:4200], addr)
		b.do(work.Send{Op: work.OpWrite, Local: sges(mr, 4000, 4200), Remote: a.mr.Remote()})
		testbed.Check(t, a.buf[:200], addr)
	}
	expect.Error(t, failure(b.pd.RegisterAt(memory, 1, 0)), uverbs.ErrInvalid, "offset within its page")
}

func TestReregister(t *testing.T) {
	onEveryKernelInterface(t, func(t *testing.T, nodeA, nodeB *testbed.Node) {
		a, b := connectNodes(t, nodeA, nodeB, uverbs.QPConfig{})
		mr := b.alloc(100, uverbs.RemoteRead)
		expect.OK(t, mr.Reregister(nil, uverbs.RemoteWrite))
		a.reach(mr.Remote(), mr.Bytes())
		a.refused(b, work.OpRead, mr.Remote())

		expect.OK(t, mr.Reregister(nil, uverbs.LocalWrite|uverbs.RemoteRead))
		a.do(work.Send{Op: work.OpRead, Local: a.local(0, 8), Remote: mr.Remote()})
		a.refused(b, work.OpWrite, mr.Remote())

		old, other := mr.Remote(), make([]byte, 200)
		expect.OK(t, mr.Reregister(other, fullAccess))
		expect.Error(t, mr.Reregister([]byte{}, fullAccess), uverbs.ErrInvalid)
		a.reach(mr.Remote(), other)
		a.refused(b, work.OpRead, old)
	})
}

func TestLargeAllocationIsAlignedForHugePages(t *testing.T) {
	inAnyOrder(t)
	const size, hugePage = 4<<20 + 100, 2 << 20
	a, b := connected(t, uverbs.QPConfig{})
	a.needs(work.OpWrite)
	mr := b.alloc(size, uverbs.RemoteWrite)
	equal(t, "the offset within a huge page", mr.Remote().Addr%hugePage, 0)
	for _, at := range []int{hugePage - 100, size - 200} {
		a.reach(mr.Remote().Slice(at, at+200), mr.Bytes()[at:at+200])
	}
}

func TestOnDemandPaging(t *testing.T) {
	inAnyOrder(t)
	a, b := connected(t, uverbs.QPConfig{})
	a.needs(work.OpWrite)
	mr, err := b.pd.Alloc(os.Getpagesize()+16000, uverbs.RemoteWrite|uverbs.OnDemand)
	if !b.Device.Features().OnDemandPaging {
		expect.Error(t, err, uverbs.ErrUnsupported, "Features.OnDemandPaging")
		return
	}
	expect.OK(t, err)
	a.reach(mr.Remote(), mr.Bytes())
	for _, at := range []int{100, os.Getpagesize() - 100} { // inside a page, and across two
		a.reach(mr.Remote().Slice(at, at+200), mr.Bytes()[at:at+200])
	}
}

func TestDMABufMustBeOne(t *testing.T) {
	node, file := testbed.One(t), must(os.Open(os.DevNull))(t)
	defer file.Close()
	_, err := must(node.Device.NewPD())(t).RegisterDMABuf(int(file.Fd()), 0, 4096, uverbs.LocalWrite)
	if node.Device.Features().DMABuf {
		expect.Text(t, err, "must be a dma-buf")
	} else {
		expect.Error(t, err, uverbs.ErrUnsupported, "Features.DMABuf")
	}
}

// A windowed is a connection whose end b has a window and a region to bind it to.
type windowed struct {
	a, b   *end
	window *uverbs.MW
	region *uverbs.MR
}

// withWindow runs test, or checks that a device without windows says so.
func withWindow(t *testing.T, nodeA, nodeB *testbed.Node, test func(windowed)) {
	if !nodeB.Device.Features().Windows {
		expect.Error(t, failure(must(nodeB.Device.NewPD())(t).NewMW()), uverbs.ErrUnsupported, "Features.Windows")
		return
	}
	a, b := connectNodes(t, nodeA, nodeB, uverbs.QPConfig{Windows: true})
	test(windowed{a, b, must(b.pd.NewMW())(t), b.alloc(4096, uverbs.LocalWrite|uverbs.BindWindows)})
}

// bind binds the window to bytes 100 to 199, and checks that a peer can write there if access allows.
func (w windowed) bind(access uverbs.Access) work.Remote {
	w.b.t.Helper()
	req := must(w.window.Bind(w.region, 100, 200, access))(w.b.t)
	w.b.do(req)
	if access&uverbs.RemoteWrite != 0 {
		w.a.reach(req.Remote, w.region.Bytes()[100:200])
	}
	return req.Remote
}

func TestStaleWindowKeysFail(t *testing.T) {
	onEveryKernelInterface(t, func(t *testing.T, nodeA, nodeB *testbed.Node) {
		withWindow(t, nodeA, nodeB, func(w windowed) {
			a, b := w.a, w.b
			remote := w.bind(fullAccess)
			b.do(work.Send{Op: work.OpInvalidate, Invalidate: remote.Key})
			a.refused(b, work.OpRead, remote)

			remote = w.bind(fullAccess)
			b.postRecv(1, b.local(0, 8))
			a.do(work.Send{Op: work.OpSendInvalidate, Invalidate: remote.Key, Inline: []byte("done")})
			equal(t, "the invalidated key", b.expect(1, work.OpRecv).Invalidated, remote.Key)
			if again := w.bind(fullAccess); again.Key == remote.Key {
				t.Error("a new binding has the old key")
			}
			a.refused(b, work.OpRead, remote)
		})
	})
}

func TestWindowGrantsOnlyWhatWasBound(t *testing.T) {
	nodeA, nodeB := testbed.Pair(t)
	withWindow(t, nodeA, nodeB, func(w windowed) {
		a, b := w.a, w.b
		a.refused(b, work.OpRead, w.region.Remote())
		a.refused(b, work.OpWrite, w.bind(uverbs.RemoteRead))

		stranger, itsPeer := connect(a.sibling(uverbs.QPConfig{}), b.sibling(uverbs.QPConfig{}), uverbs.ConnectConfig{})
		stranger.refused(itsPeer, work.OpRead, w.bind(fullAccess))

		expect.Error(t, failure(w.window.Bind(b.mr, 0, 8, uverbs.RemoteRead)), uverbs.ErrInvalid, "BindWindows")
		expect.Error(t, failure(w.window.Bind(w.region, 0, 4097, uverbs.RemoteRead)), uverbs.ErrInvalid, "outside")
		expect.Text(t, b.fail(must(w.window.Bind(w.region, 0, 8, uverbs.RemoteRead))(t), work.StatusBind), "still bound")
		reconnect(a, b, uverbs.ConnectConfig{})

		// A bound window holds up the closing of neither its region nor its queue pair.
		remote := w.bind(fullAccess)
		expect.OK(t, w.region.Close())
		a.refused(b, work.OpRead, remote)
		w.region = b.alloc(4096, uverbs.LocalWrite|uverbs.BindWindows)
		w.bind(fullAccess)
		expect.OK(t, b.qp.Close())
	})
}

// Linux's rxe follows a null pointer here, so a program's tests must not let it pass.
func TestInvalidatingAnUnboundWindowFailsInProcess(t *testing.T) {
	nodes := testbed.InProcess(t, 2)
	withWindow(t, nodes[0], nodes[1], func(w windowed) {
		revoke := work.Send{Op: work.OpInvalidate, Invalidate: w.bind(fullAccess).Key}
		w.b.do(revoke)
		expect.Text(t, w.b.fail(revoke, work.StatusLocalOperation), "not that of a bound window")
		reconnect(w.a, w.b, uverbs.ConnectConfig{})

		w.b.postRecv(1, nil)
		w.a.post(work.Send{Op: work.OpSendInvalidate, Invalidate: revoke.Invalidate})
		_ = w.b.expectFailure(1, work.OpRecv, work.StatusRemoteInvalid)
	})
}

func TestRxeHasNoWindowsOnUC(t *testing.T) {
	e := newEnd(t, testbed.InProcess(t, 1)[0], uverbs.QPConfig{})
	expect.Error(t, failure(e.pd.NewQP(uverbs.QPConfig{Transport: uverbs.UC, SendCQ: e.cq, Windows: true})), uverbs.ErrUnsupported, "cannot use windows", "use RC")
}

// Until its failure is polled, a second bind looks as if it had moved the window.
func TestFailedRebindHoldsUpNoClose(t *testing.T) {
	nodeA, nodeB := testbed.Pair(t)
	withWindow(t, nodeA, nodeB, func(w windowed) {
		w.bind(fullAccess)
		expect.OK(t, w.b.qp.Fail())
		w.b.post(must(w.window.Bind(w.b.alloc(8, uverbs.BindWindows), 0, 8, uverbs.RemoteRead))(t))
		expect.OK(t, w.region.Close())
	})
	withWindow(t, nodeA, nodeB, func(w windowed) {
		w.bind(fullAccess)
		other := w.b.sibling(uverbs.QPConfig{Windows: true}).loopback()
		expect.OK(t, other.qp.Fail())
		other.post(must(w.window.Bind(w.region, 0, 8, uverbs.RemoteRead))(t))
		expect.OK(t, w.b.qp.Close())
	})
}
