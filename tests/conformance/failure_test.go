package conformance

import (
	"cmp"
	"fmt"
	"net/netip"
	"runtime"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/sim"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

var localKeyStatuses = []work.Status{work.StatusLocalProtection, work.StatusLocalOperation}

func TestNoDeviceIsExplained(t *testing.T) {
	_, err := uverbs.Open("no-such-device")
	switch listed := must(uverbs.Devices())(t); {
	case len(listed) > 0:
		expect.Error(t, err, uverbs.ErrNoDevice, "no-such-device", "choose from", listed[0].Name)
	case runtime.GOOS == "linux" && runtime.GOARCH != "amd64" && runtime.GOARCH != "arm64":
		expect.Error(t, err, uverbs.ErrNoDevice)
		expect.Error(t, err, uverbs.ErrUnsupported, runtime.GOARCH, "build for amd64 or arm64")
		expect.Text(t, uverbs.Diagnose(t.Context(), netip.Addr{}).Err(), "build for amd64 or arm64")
	case runtime.GOOS == "linux":
		expect.Error(t, err, uverbs.ErrNoDevice, "the kernel lists none", "modprobe rdma_rxe", "pureverbs link add")
	default:
		expect.Error(t, err, uverbs.ErrNoDevice, "need Linux", "rdmatest")
	}
}

func TestMemlockIsExplained(t *testing.T) {
	node := testbed.InProcess(t, 1)[0]
	node.System.(*sim.Device).SetLockLimit(64 << 10)
	exceedMemlock(t, node)
}

// exceedMemlock needs a limit of 64 KiB.
func exceedMemlock(t *testing.T, node *testbed.Node) {
	pd := must(node.Device.NewPD())(t)
	expect.Error(t, failure(pd.Alloc(1<<20, uverbs.LocalWrite)), uverbs.ErrMemlock, "1048576 bytes", "limit of 65536", "ulimit -l")
	// Neither the failure nor a closed region keeps any of the allowance.
	for range 3 {
		expect.OK(t, must(pd.Alloc(32<<10, uverbs.LocalWrite))(t).Close())
	}
}

func TestBadRemoteKeyStandsApartFromFlushes(t *testing.T) {
	a, b := connected(t, uverbs.QPConfig{})
	reqs := []work.Send{a.writeTo(b)}
	reqs[0].Remote.Key ^= 0x55
	for id := range uint64(10) {
		req := a.writeTo(b)
		req.ID, req.Op, req.Flags = id+1, []work.Op{work.OpRead, work.OpWrite}[id%2], work.Flags(id/5)*work.Unsignaled
		reqs = append(reqs, req)
	}
	testbed.Fill(a.buf[:8], 1)
	a.post(reqs...)
	expect.Error(t, a.expectFailure(0, work.OpWrite, work.StatusRemoteAccess), work.StatusRemoteAccess, "remote key is wrong", "fresh Remote")
	for _, req := range reqs[1:] {
		expect.Error(t, a.expectFailure(req.ID, req.Op, work.StatusFlushed), work.StatusFlushed, "QP.Err")
	}
	expect.Error(t, a.qp.Err(), work.StatusRemoteAccess, "write (ID 0)")
	equal(t, "the state", a.state(), uverbs.StateError)
	untouched(t, "the target", b.buf)
}

func TestRemoteAccessIsChecked(t *testing.T) {
	a, b := connected(t, uverbs.QPConfig{})
	closed, small := b.alloc(8, fullAccess), b.alloc(64, fullAccess)
	beyond, before := small.Remote(), small.Remote()
	beyond.Addr, before.Addr = beyond.Addr+57, before.Addr-1
	cases := map[string]work.Send{
		"write without the right": {Op: work.OpWrite, Remote: b.alloc(8, fullAccess&^uverbs.RemoteWrite).Remote()},
		"read without the right":  {Op: work.OpRead, Remote: b.alloc(8, fullAccess&^uverbs.RemoteRead).Remote()},
		"past the end":            {Op: work.OpWrite, Remote: beyond},
		"before the start":        {Op: work.OpWrite, Remote: before},
		"another PD":              {Op: work.OpWrite, Remote: must(must(b.Device.NewPD())(t).Alloc(8, fullAccess))(t).Remote()},
		"closed region":           {Op: work.OpRead, Remote: closed.Remote()},
	}
	if a.Device.Features().Atomics {
		cases["atomic without the right"] = work.Send{Op: work.OpFetchAdd, Remote: b.alloc(8, fullAccess&^uverbs.RemoteAtomic).Remote()}
	}
	expect.OK(t, closed.Close())
	testbed.Fill(a.buf[:8], 1)
	for name, req := range cases {
		req.Local = a.local(0, 8)
		a.post(req)
		equal(t, "the status of "+name, a.next().Status, work.StatusRemoteAccess)
		reconnect(a, b, uverbs.ConnectConfig{})
	}
	untouched(t, "the region", small.Bytes())
	testbed.Check(t, a.buf[:8], 1)
}

// Only the last packet of such a write takes a receive, so the first is refused without one.
func TestLongWriteWithImmediateChecksItsKeyFirst(t *testing.T) {
	a, b := connected(t, uverbs.QPConfig{})
	req := work.Send{Op: work.OpWriteImm, Local: a.local(0, 10000), Remote: b.alloc(10000, uverbs.RemoteRead).Remote()}
	reconnect(a, b, uverbs.ConnectConfig{RNRRetries: uverbs.NoRetries})
	if !isSoftware(b.Node) {
		b.postRecv(1, nil) // hardware may look for it at once
	}
	_ = a.fail(req, work.StatusRemoteAccess)
}

func TestLimitsOfOperationsWithFixedData(t *testing.T) {
	a, _ := connected(t, uverbs.QPConfig{})
	noData := uverbs.OpLimits{MaxLen: a.qp.Limits(work.OpWrite).MaxLen}
	for op, want := range map[work.Op]uverbs.OpLimits{
		work.OpFetchAdd: {MaxLen: 8, MaxSGE: 1}, work.OpCompareSwap: {MaxLen: 8, MaxSGE: 1}, work.OpAtomicWrite: {MaxLen: 8, MaxInline: 8},
		work.OpBind: noData, work.OpInvalidate: noData, work.OpFlush: noData, work.OpRecv: {},
	} {
		if !a.Device.Supports(uverbs.RC, op) {
			want = uverbs.OpLimits{}
		}
		equal(t, "the limits of "+op.String(), a.qp.Limits(op), want)
	}
}

func TestMessageBeyondThePortsLimitIsRefused(t *testing.T) {
	a, b := connected(t, uverbs.QPConfig{})
	limit := cmp.Or(capsOf(a.Node).MaxMessage, must(a.Device.Port(0))(t).MaxMessage)
	equal(t, "the stated limit", a.qp.Limits(work.OpWrite).MaxLen, limit)
	req := a.writeTo(b)
	req.Local[0].Len, req.Remote.Len = limit+1, 1<<32
	expect.Error(t, failure(a.qp.PostSend(req)), uverbs.ErrInvalid, fmt.Sprint("limit of ", limit))
	a.do(a.writeTo(b))
}

// Linux 6.12's rxe reports these as plain flushes.
func TestBadLocalKeyIsExplained(t *testing.T) {
	a, b := connected(t, uverbs.QPConfig{})
	wrongKey, outside := a.writeTo(b), a.writeTo(b)
	wrongKey.Local[0].Key ^= 0x55
	outside.Local[0].Addr += regionSize - 7
	readOnly := work.Send{Op: work.OpRead, Local: sges(a.alloc(8, 0), 0, 8), Remote: b.remote(0, 8)}
	for _, req := range []work.Send{wrongKey, outside, readOnly} {
		exchange(a, b, 8)
		err := a.fail(req, localKeyStatuses...)
		expect.Text(t, err, "local key is wrong", "MR.Slice")
		expect.Text(t, a.qp.Err(), "local key is wrong")
		reconnect(a, b, uverbs.ConnectConfig{})
	}
}

func TestBadReceiveFailsBothEnds(t *testing.T) {
	a, b := connected(t, uverbs.QPConfig{})
	for cause, local := range map[string][]work.SGE{
		"longer than the receive buffer": b.local(0, 99),
		"local key is wrong":             sges(b.alloc(100, 0), 0, 100),
	} {
		testbed.Fill(a.buf[:100], 1)
		b.postRecv(1, local)
		b.postRecv(2, b.local(200, 300))
		err := a.fail(work.Send{Local: a.local(0, 100)}, work.StatusRemoteOperation, work.StatusRemoteInvalid)
		expect.Text(t, err, "receive buffer is too small")
		err = b.expectFailure(1, work.OpRecv, work.StatusLocalOperation, work.StatusLocalLength, work.StatusLocalProtection)
		expect.Text(t, err, cause)
		_ = b.expectFailure(2, work.OpRecv, work.StatusFlushed)
		untouched(t, "the memory after the buffer", b.buf[99:])
		reconnect(a, b, uverbs.ConnectConfig{})
	}
}

func TestOverfilledQueuesSayHowManyWerePosted(t *testing.T) {
	const depth = 5
	a, b := connected(t, uverbs.QPConfig{SendDepth: depth, RecvDepth: depth, MaxSendSGE: 2, MaxRecvSGE: 2, MaxInline: 16})
	write := a.writeTo(b)
	posted, err := a.qp.PostSend(slices.Repeat([]work.Send{write}, depth+2)...)
	equal(t, "sends posted to a short queue", posted, depth)
	expect.Error(t, err, uverbs.ErrQueueFull, "send queue is full", "poll its CQ", "SendDepth")
	for range depth {
		a.expect(0, work.OpWrite)
	}
	posted, err = b.qp.PostRecv(make([]work.Recv, depth+1)...)
	equal(t, "receives posted to a short queue", posted, depth)
	expect.Error(t, err, uverbs.ErrQueueFull, "receive queue is full", "RecvDepth")

	silent := write
	silent.Flags = work.Unsignaled
	posted, err = a.qp.PostSend(slices.Repeat([]work.Send{silent}, depth)...)
	equal(t, "unsignalled sends posted", posted, depth-1)
	expect.Error(t, err, uverbs.ErrUnsignaled, "signal at least one in every 5")
	a.do(write)

	three := slices.Repeat(a.local(0, 1), 3)
	expect.Error(t, failure(a.qp.PostRecv(work.Recv{Local: three})), uverbs.ErrInvalid, "3 SGEs", "MaxRecvSGE is 2")
	for cause, bad := range map[string]work.Send{
		"MaxSendSGE is 2":       {Local: three},
		"MaxInline is 16":       {Inline: make([]byte, 17)},
		"outside the region":    {Local: a.local(0, regionSize+1)},
		"exceeds the 7":         {Op: work.OpWrite, Local: write.Local, Remote: b.remote(0, 7)},
		"has no Remote":         {Op: work.OpRead, Local: write.Local},
		"both Local and Inline": {Local: write.Local, Inline: []byte{1}},
		"not a multiple of 8":   {Op: work.OpFetchAdd, Local: write.Local, Remote: b.remote(4, 12)},
	} {
		posted, err := a.qp.PostSend(write, bad, write)
		equal(t, "sends posted before a bad one", posted, 1)
		expect.Error(t, err, uverbs.ErrInvalid, cause, "1 of 3 posted")
		a.expect(0, work.OpWrite)
	}
	transfer(a, b, work.OpWrite, 100)
	a.expectNothing()
}

func TestReceiverNotReady(t *testing.T) {
	a, b := connected(t, uverbs.QPConfig{})
	a.post(work.Send{ID: 1, Inline: testbed.Pattern(8, 1)})
	transfer(b, a, work.OpRead, 100) // a round trip, after which the send has been refused
	a.expectNothing()
	b.postRecv(2, b.local(0, 8))
	a.expect(1, work.OpSend)
	b.expect(2, work.OpRecv)
	testbed.Check(t, b.buf[:8], 1)

	for _, retries := range []uverbs.Retries{uverbs.NoRetries, 2} {
		reconnect(a, b, uverbs.ConnectConfig{RNRRetries: retries})
		expect.Error(t, a.fail(work.Send{}, work.StatusRNRRetryExceeded), work.StatusRNRRetryExceeded, "peer had no receive buffer", "post receives")
		equal(t, "the receiver's state", b.state(), uverbs.StateReadyToSend)
	}
}

// This is what rxe does, and so a program's tests must meet it. Hardware waits on.
func TestLongRNRDelayUsesUpRetriesInProcess(t *testing.T) {
	nodes := testbed.InProcess(t, 2)
	a, b := newEnd(t, nodes[0], uverbs.QPConfig{}), newEnd(t, nodes[1], uverbs.QPConfig{})
	connect(a, b, uverbs.ConnectConfig{AckTimeout: time.Millisecond, RNRDelay: 5 * time.Millisecond, Retries: 1, RNRRetries: 6})
	_ = a.fail(work.Send{}, work.StatusRetryExceeded)
}

// impatient gives up on a silent peer soon. No request may be expected to succeed with it.
var impatient = uverbs.ConnectConfig{AckTimeout: 5 * time.Millisecond, Retries: 1}

func TestVanishedPeerIsExplained(t *testing.T) {
	a, b := newEnds(t, uverbs.QPConfig{})
	connect(a, b, impatient)
	expect.OK(t, b.qp.Close())
	expect.Error(t, a.fail(a.writeTo(b), work.StatusRetryExceeded), work.StatusRetryExceeded, "peer does not answer", "pureverbs doctor")
	attr, peer := must(a.qp.Query())(t), b.qp.Endpoint().GID.String()
	if !attr.Path.Global {
		peer = fmt.Sprint("LID ", b.qp.Endpoint().LID)
	}
	expect.Error(t, a.qp.Err(), work.StatusRetryExceeded, "from "+attr.Source.String(), a.Device.Info().Netdev, fmt.Sprintf("to QP %d at %s", b.qp.Number(), peer))
}

func TestLatePeerIsRetried(t *testing.T) {
	a, b := newEnds(t, uverbs.QPConfig{})
	expect.OK(t, a.qp.Connect(b.qp.Endpoint(), uverbs.ConnectConfig{AckTimeout: 200 * time.Millisecond})) // an adapter's default is ten times that
	a.post(a.writeTo(b))
	expect.OK(t, b.qp.Connect(a.qp.Endpoint(), uverbs.ConnectConfig{}))
	a.expect(0, work.OpWrite)
}

func TestPartitionAndHeal(t *testing.T) {
	a, b := newEnds(t, uverbs.QPConfig{})
	if !isEthernet(t, a.Node) {
		t.Skip("a test can cut only a network interface")
	}
	connect(a, b, uverbs.ConnectConfig{AckTimeout: 20 * time.Millisecond, Retries: uverbs.RetryForever})
	hasty, _ := connect(a.sibling(uverbs.QPConfig{}), b.sibling(uverbs.QPConfig{}), impatient)
	heal := testbed.Cut(t, a.Node, b.Node)

	a.post(work.Send{Op: work.OpFetchAdd, Add: 1, Local: a.local(8, 16), Remote: b.remote(8, 16)})
	_ = hasty.fail(hasty.writeTo(b), work.StatusRetryExceeded)
	a.expectNothing()
	heal()
	a.expect(0, work.OpFetchAdd)
	equal(t, "a counter after one add with retries", word(b.buf[8:]), 1)
}

func TestUnknownPeerIsExplainedInProcess(t *testing.T) {
	e := newEnd(t, testbed.InProcess(t, 1)[0], uverbs.QPConfig{})
	remote := e.qp.Endpoint()
	remote.GID = netip.MustParseAddr("10.9.9.9")
	expect.Error(t, e.qp.Connect(remote, uverbs.ConnectConfig{}), syscall.ENETUNREACH, "10.9.9.9", "10.0.0.1", "eth0")
}

func TestUnplugFailsEveryWaiter(t *testing.T) {
	nodes := testbed.InProcess(t, 2)
	a, b := connectNodes(t, nodes[0], nodes[1], uverbs.QPConfig{})
	waiters := []func() error{a.waiter(), a.waiter()}
	events := a.Device.Events(a.ctx)
	a.System.(*sim.Device).Unplug()
	awaitEvent(t, events, uverbs.EventDeviceLost)
	for _, result := range waiters {
		expect.Error(t, result(), uverbs.ErrDeviceLost, "close it")
	}
	expect.Error(t, failure(a.cq.Poll(nil)), uverbs.ErrDeviceLost)
	expect.Error(t, failure(a.qp.PostSend(a.writeTo(b))), uverbs.ErrDeviceLost)
	expect.Error(t, a.qp.Drain(a.ctx), uverbs.ErrDeviceLost)
}

func TestEachDeviceLimitIsNamed(t *testing.T) {
	e := newEnd(t, testbed.One(t), uverbs.QPConfig{})
	limits := must(e.Device.Attr())(t)
	before, _ := e.Objects(t)
	newCQ := func(config uverbs.CQConfig) error { return failure(e.Device.NewCQ(config)) }
	newSRQ := func(config uverbs.SRQConfig) error { return failure(e.pd.NewSRQ(config)) }
	newQP := func(config uverbs.QPConfig) error {
		config.SendCQ = e.cq
		return failure(e.pd.NewQP(config))
	}
	for _, c := range []struct {
		field string
		limit int
		try   func(int) error
	}{
		{"Size", limits.MaxCQSize, func(n int) error { return newCQ(uverbs.CQConfig{Size: n}) }},
		{"size", limits.MaxCQSize, e.cq.Resize},
		{"Vector", limits.Vectors, func(n int) error { return newCQ(uverbs.CQConfig{Vector: n}) }},
		{"SendDepth", limits.MaxDepth, func(n int) error { return newQP(uverbs.QPConfig{SendDepth: n}) }},
		{"RecvDepth", limits.MaxDepth, func(n int) error { return newQP(uverbs.QPConfig{RecvDepth: n}) }},
		{"MaxSendSGE", limits.MaxSGE, func(n int) error { return newQP(uverbs.QPConfig{MaxSendSGE: n}) }},
		{"MaxRecvSGE", limits.MaxSGE, func(n int) error { return newQP(uverbs.QPConfig{MaxRecvSGE: n}) }},
		{"MaxInline", limits.MaxInline, func(n int) error { return newQP(uverbs.QPConfig{MaxInline: n}) }},
		{"Depth", limits.MaxSRQDepth, func(n int) error { return newSRQ(uverbs.SRQConfig{Depth: n}) }},
		{"MaxSGE", limits.MaxSRQSGE, func(n int) error { return newSRQ(uverbs.SRQConfig{MaxSGE: n}) }},
	} {
		expect.Error(t, c.try(c.limit+1), uverbs.ErrInvalid, c.field, fmt.Sprint("limit of ", c.limit))
	}
	expect.Error(t, failure(e.Device.Port(limits.Ports+1)), uverbs.ErrInvalid, "no port")
	expect.Error(t, newQP(uverbs.QPConfig{Port: limits.Ports + 1}), uverbs.ErrInvalid, "no port")
	after, _ := e.Objects(t)
	equal(t, "the number of objects after the refusals", after, before)

	// The limits themselves are granted, and can be read back.
	widest := e.sibling(uverbs.QPConfig{SendDepth: 2, MaxSendSGE: limits.MaxSGE, MaxRecvSGE: limits.MaxSGE, MaxInline: limits.MaxInline}).loopback()
	equal(t, "the granted MaxInline", widest.qp.Config().MaxInline, limits.MaxInline)
	widest.do(work.Send{Op: work.OpWrite, Inline: testbed.Pattern(limits.MaxInline, 1), Remote: e.mr.Remote()})
	var bytewise []work.SGE
	for i := range limits.MaxSGE {
		bytewise = append(bytewise, e.mr.Slice(i, i+1))
	}
	widest.do(work.Send{Op: work.OpWrite, Local: bytewise, Remote: e.remote(2000, 3000)})
	testbed.Check(t, e.buf[:limits.MaxInline], 1)
	testbed.Check(t, e.buf[2000:][:limits.MaxSGE], 1)
}
