package conformance

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/bridge"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

func TestMain(m *testing.M) { testbed.Main(m) }

const (
	regionSize = 64 << 10
	fullAccess = uverbs.RemoteWrite | uverbs.RemoteRead | uverbs.RemoteAtomic
)

// must unwraps a result: must(f())(t) ends the test if f fails.
func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		expect.OK(t, err)
		return value
	}
}

// failure returns the error of a call whose result does not matter.
func failure[T any](_ T, err error) error { return err }

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s is %v, want %v", what, got, want)
	}
}

// scaled returns a count of repetitions, which is a tenth in a short run.
func scaled(count int) int {
	if testing.Short() {
		return max(count/10, 1)
	}
	return count
}

// onEveryKernelInterface runs a test on the usual system, on one without ioctls, and on one without netlink.
func onEveryKernelInterface(t *testing.T, test func(t *testing.T, a, b *testbed.Node)) {
	views := map[string]func(kernel.System) kernel.System{
		"ioctl": nil,
		"write": func(system kernel.System) kernel.System { return steadyGIDs{kernel.WithoutIoctl(system)} },
	}
	if testbed.Real() {
		views["sysfs"] = func(kernel.System) kernel.System { return kernel.SysfsHost() }
	}
	for name, view := range views {
		t.Run(name, func(t *testing.T) {
			a, b := testbed.Pair(t)
			if name == "write" && !isSoftware(a) {
				device, err := verbs.Open(view(a.System), a.Name)
				if errors.Is(err, uverbs.ErrUnsupported) {
					t.Skip(err) // the provider needs ioctls
				}
				expect.OK(t, must(device, err)(t).Close())
			}
			if view != nil {
				a, b = a.Through(t, view(a.System)), b.Through(t, view(b.System))
			}
			test(t, a, b)
		})
	}
}

// steadyGIDs reads each real device's table only once. Without ioctls that is a
// thousand files, which take an emulated machine half a second.
type steadyGIDs struct{ kernel.System }

var knownGIDs = map[string][]abi.GIDEntry{}

func (s steadyGIDs) GIDs(dev kernel.Device, port int) (gids []abi.GIDEntry, err error) {
	key := fmt.Sprint(dev.Name, "/", port)
	if knownGIDs[key] == nil || !testbed.Real() {
		knownGIDs[key], err = s.System.GIDs(dev, port)
	}
	return knownGIDs[key], err
}

// An end is a queue pair with a region to work on.
type end struct {
	*testbed.Node
	t   *testing.T
	ctx context.Context
	pd  *uverbs.PD
	cq  *uverbs.CQ // the send CQ, which by default serves receives too
	qp  *uverbs.QP
	mr  *uverbs.MR
	buf []byte
	// dest, if it is set, goes into each request that has none.
	dest work.Dest
}

// newEnd makes what config leaves out. All of it is closed with the node's device.
func newEnd(t *testing.T, node *testbed.Node, config uverbs.QPConfig) *end {
	t.Helper()
	e := &end{Node: node, t: t, ctx: testbed.Context(t), pd: must(node.Device.NewPD())(t)}
	e.mr = e.alloc(regionSize, rightsOf(node))
	e.buf = e.mr.Bytes()
	return e.sibling(config)
}

var orderless sync.Map // of the names of tests

// inAnyOrder says that a test and its subtests need reliable queue pairs, but no order. On a device without RC they then use SRD.
func inAnyOrder(t *testing.T) { orderless.Store(t.Name(), true) }

// sibling returns an end with e's domain and region, and another queue pair.
// On a device without the transport, it checks the refusal and skips the test.
func (e *end) sibling(config uverbs.QPConfig) *end {
	e.t.Helper()
	s := *e
	if config.SendCQ == nil {
		config.SendCQ = must(e.Device.NewCQ(uverbs.CQConfig{}))(e.t)
	}
	_, anyOrder := orderless.Load(strings.Split(e.t.Name(), "/")[0])
	standsIn := anyOrder && config.Transport == uverbs.RC && !e.Device.Features().Ordered
	if standsIn {
		config.Transport = uverbs.SRD
	}
	if !e.Device.Supports(config.Transport) {
		expect.Error(e.t, failure(e.pd.NewQP(config)), uverbs.ErrUnsupported, "no "+config.Transport.String())
		e.t.Skipf("%s has no %v", e.Name, config.Transport)
	}
	s.cq, s.qp = config.SendCQ, must(e.pd.NewQP(config))(e.t)
	if !standsIn && slices.Contains([]uverbs.Transport{uverbs.UD, uverbs.SRD, uverbs.DCI}, config.Transport) {
		expect.OK(e.t, s.qp.Activate())
	}
	return &s
}

func newEnds(t *testing.T, config uverbs.QPConfig) (a, b *end) {
	t.Helper()
	nodeA, nodeB := testbed.Pair(t)
	return newEnd(t, nodeA, config), newEnd(t, nodeB, config)
}

func connect(a, b *end, config uverbs.ConnectConfig) (*end, *end) {
	a.t.Helper()
	a.connectTo(b, config)
	b.connectTo(a, config)
	return a, b
}

func (e *end) connectTo(peer *end, config uverbs.ConnectConfig) {
	e.t.Helper()
	if e.qp.Config().Transport != uverbs.SRD {
		expect.OK(e.t, e.qp.Connect(peer.qp.Endpoint(), config))
		return
	}
	expect.OK(e.t, e.qp.ActivateWith(config))
	e.dest = e.destOf(peer.qp.Endpoint(), uverbs.AHConfig{})
}

func connectNodes(t *testing.T, a, b *testbed.Node, config uverbs.QPConfig) (*end, *end) {
	t.Helper()
	return connect(newEnd(t, a, config), newEnd(t, b, config), uverbs.ConnectConfig{})
}

func connected(t *testing.T, config uverbs.QPConfig) (a, b *end) {
	t.Helper()
	nodeA, nodeB := testbed.Pair(t)
	return connectNodes(t, nodeA, nodeB, config)
}

// reconnect gives two ends a fresh connection, whatever happened to the last.
func reconnect(a, b *end, config uverbs.ConnectConfig) {
	a.t.Helper()
	expect.OK(a.t, errors.Join(a.qp.Reset(), b.qp.Reset()))
	connect(a, b, config)
}

// loopback connects e to itself.
func (e *end) loopback() *end {
	e.t.Helper()
	e.connectTo(e, uverbs.ConnectConfig{})
	return e
}

func (e *end) alloc(size int, access uverbs.Access) *uverbs.MR {
	e.t.Helper()
	return must(e.pd.Alloc(size, access))(e.t)
}

func sges(mr *uverbs.MR, from, to int) []work.SGE { return []work.SGE{mr.Slice(from, to)} }

func (e *end) local(from, to int) []work.SGE   { return sges(e.mr, from, to) }
func (e *end) remote(from, to int) work.Remote { return e.mr.Remote().Slice(from, to) }

// writeTo returns a request that writes e's first word to peer's.
func (e *end) writeTo(peer *end) work.Send {
	return work.Send{Op: work.OpWrite, Local: e.local(0, 8), Remote: peer.remote(0, 8)}
}

func (e *end) post(reqs ...work.Send) {
	e.t.Helper()
	for i := range reqs {
		reqs[i].Dest = cmp.Or(reqs[i].Dest, e.dest)
	}
	equal(e.t, "the number of posted sends", must(e.qp.PostSend(reqs...))(e.t), len(reqs))
}

func (e *end) postRecv(id uint64, local []work.SGE) {
	e.t.Helper()
	if srq := e.qp.Config().SRQ; srq != nil {
		must(srq.PostRecv(work.Recv{ID: id, Local: local}))(e.t)
		return
	}
	must(e.qp.PostRecv(work.Recv{ID: id, Local: local}))(e.t)
}

func (e *end) nextOn(cq *uverbs.CQ) work.Completion {
	e.t.Helper()
	var done [1]work.Completion
	must(cq.Wait(e.ctx, done[:]))(e.t)
	return done[0]
}

func (e *end) next() work.Completion {
	e.t.Helper()
	return e.nextOn(e.cq)
}

// expect checks that the next completion is the success of the given request.
func (e *end) expect(id uint64, op work.Op) work.Completion {
	e.t.Helper()
	c := e.next()
	if c.Err() != nil || c.ID != id || c.Op != op || c.QPN != e.qp.Number() {
		e.t.Fatalf("completion %+v (%v), want the success of %v %d on QP %d", c, c.Err(), op, id, e.qp.Number())
	}
	return c
}

// expectFailure checks that the next completion has one of the statuses, which differ among devices.
func (e *end) expectFailure(id uint64, op work.Op, statuses ...work.Status) error {
	e.t.Helper()
	c := e.next()
	if !slices.Contains(statuses, c.Status) || c.ID != id || c.Op != op {
		e.t.Fatalf("%v %d ended with %q, want %v %d to end with one of %q", c.Op, c.ID, c.Status, op, id, statuses)
	}
	return c.Err()
}

// do posts a request and waits for its success.
func (e *end) do(req work.Send) work.Completion {
	e.t.Helper()
	e.post(req)
	return e.expect(req.ID, req.Op)
}

// fail posts a request and waits for its failure.
func (e *end) fail(req work.Send, statuses ...work.Status) error {
	e.t.Helper()
	e.post(req)
	return e.expectFailure(req.ID, req.Op, statuses...)
}

func (e *end) expectNothing() {
	e.t.Helper()
	var done [1]work.Completion
	if must(e.cq.Poll(done[:]))(e.t) > 0 {
		e.t.Errorf("unexpected completion %+v", done[0])
	}
}

func (e *end) state() uverbs.State {
	e.t.Helper()
	return must(e.qp.Query())(e.t).State
}

var patternSeed uint64

// exchange sends a fresh pattern of size bytes from a to b, and checks it. A UD end needs a dest.
func exchange(a, b *end, size int, dest ...work.Dest) {
	a.t.Helper()
	patternSeed++
	const offset = regionSize / 2 // keeps the two apart if a is b
	header := len(dest) * uverbs.DatagramHeaderSize
	testbed.Fill(a.buf[:size], patternSeed)
	b.postRecv(1, b.local(offset, offset+header+size))
	req := work.Send{ID: 2, Local: a.local(0, size), Dest: cmp.Or(dest...)}
	if a == b {
		a.post(req)
		for range 2 {
			c := a.next()
			expect.OK(a.t, c.Err())
		}
	} else {
		a.do(req)
		equal(a.t, "the received length", int(b.expect(1, work.OpRecv).Len), header+size)
	}
	testbed.Check(a.t, b.buf[offset+header:][:size], patternSeed)
}

func untouched(t *testing.T, what string, b []byte) {
	t.Helper()
	if at := slices.IndexFunc(b, func(c byte) bool { return c != 0 }); at >= 0 {
		t.Errorf("byte %d of %s was overwritten", at, what)
	}
}

func awaitEvent(t *testing.T, events iter.Seq[uverbs.Event], want uverbs.EventType) uverbs.Event {
	t.Helper()
	for event := range events {
		if event.Type == want {
			return event
		}
	}
	t.Fatalf("the events ended without %q", want)
	return uverbs.Event{}
}

// inBackground runs f in a goroutine, and returns the function that waits for its error.
func inBackground(f func() error) (result func() error) {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return func() error { return <-done }
}

// waiter starts a Wait that is expected to fail.
func (e *end) waiter() (result func() error) {
	return inBackground(func() error { return failure(e.cq.Wait(e.ctx, make([]work.Completion, 1))) })
}

// isSoftware reports whether the device runs on the host's CPU, with no adapter or wire.
func isSoftware(node *testbed.Node) bool { return node.Device.Info().PCI == "" }

func isEthernet(t *testing.T, node *testbed.Node) bool { return must(node.Device.Port(0))(t).Ethernet }

// capsOf returns what the device's provider states beyond Features.
func capsOf(node *testbed.Node) *provider.Caps { return verbs.Caps(node.Device) }

var verbs = bridge.Get[uverbs.Device, uverbs.PD, uverbs.CQ, uverbs.QP]()

// rightsOf returns the part of fullAccess that the device has.
func rightsOf(node *testbed.Node) uverbs.Access {
	features, access := node.Device.Features(), uverbs.LocalWrite
	for right, has := range map[uverbs.Access]bool{uverbs.RemoteRead: features.Reads, uverbs.RemoteWrite: features.Writes, uverbs.RemoteAtomic: features.Atomics} {
		if has {
			access |= right
		}
	}
	return access
}
