package transfer_test

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/rdmatest"
	"github.com/pureverbs/pureverbs/transfer"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestMain(m *testing.M) { testbed.Main(m) }

const everyRight = uverbs.RemoteRead | uverbs.RemoteWrite

// A kind is a sort of device.
type kind string

const (
	kernelDevices kind = "kernel"
	ordered       kind = "RC"
	unordered     kind = "SRD"
	readOnly      kind = "SRD without writes"
)

// A bed makes the hosts of one test.
type bed struct {
	*testing.T
	ctx    context.Context
	kind   kind
	fabric *rdmatest.Fabric
	hosts  int
}

func newBed(t *testing.T, k kind) *bed {
	if testbed.Real() && k != kernelDevices {
		t.Skip("it runs in process, which the host does faster")
	}
	return &bed{T: t, ctx: testbed.Context(t), kind: k, fabric: rdmatest.NewFabric(t)}
}

// onEveryDevice runs a test on the kernel's devices if there are any, and else on each kind in process.
func onEveryDevice(t *testing.T, test func(*bed)) {
	if testbed.Real() {
		test(newBed(t, kernelDevices))
		return
	}
	inProcess(t, test)
}

// inProcess runs a test that cuts links or unplugs devices. tests/e2e/cluster does that to a kernel.
func inProcess(t *testing.T, test func(*bed)) {
	t.Parallel()
	for _, k := range []kind{ordered, unordered, readOnly} {
		t.Run(string(k), func(t *testing.T) {
			t.Parallel()
			test(newBed(t, k))
		})
	}
}

type host struct {
	*transfer.Engine
	devices []*uverbs.Device
	addrs   []netip.Addr
	address string
}

func (t *bed) newDevice(addr netip.Addr) *uverbs.Device {
	switch t.kind {
	case kernelDevices:
		return testbed.Nodes(t.T, 2)[t.hosts%2].Device
	case ordered:
		return t.fabric.NewDevice(addr)
	case unordered, readOnly:
	}
	return t.fabric.NewEFA(addr, rdmatest.EFAConfig{NoWrites: t.kind == readOnly})
}

func (t *bed) newHost(ports int, config transfer.Config) *host {
	h := new(host)
	t.hosts++
	for port := range ports {
		addr := netip.AddrFrom4([4]byte{10, 0, byte(port), byte(t.hosts)})
		h.addrs, h.devices = append(h.addrs, addr), append(h.devices, t.newDevice(addr))
	}
	config.Devices = h.devices
	if t.kind == ordered && config.QP.AckTimeout == 0 {
		config.QP.AckTimeout = 4 * time.Millisecond
	}
	var err error
	h.Engine, err = transfer.New(config)
	expect.OK(t, err)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	expect.OK(t, err)
	h.address = listener.Addr().String()
	served := make(chan error)
	go func() { served <- h.Serve(listener) }()
	t.Cleanup(func() {
		if err := h.Close(); err != nil {
			t.Error(err)
		}
		expect.Error(t, <-served, uverbs.ErrClosed)
	})
	return h
}

func (t *bed) dial(from, to *host) *transfer.Peer {
	t.Helper()
	peer, err := from.Dial(t.ctx, to.address)
	expect.OK(t, err)
	return peer
}

func (t *bed) alloc(h *host, name string, size int) *transfer.Segment {
	t.Helper()
	s, err := h.Alloc(name, size, transfer.AnyNode, everyRight)
	expect.OK(t, err)
	return s
}

func (t *bed) open(peer *transfer.Peer, name string) *transfer.RemoteSegment {
	t.Helper()
	r, err := peer.Open(t.ctx, name)
	expect.OK(t, err)
	return r
}

func (t *bed) run(b *transfer.Batch) error {
	if err := b.Submit(); err != nil {
		return err
	}
	return b.Wait(t.ctx)
}

// A rig is two hosts with two ports each, and a segment on each side.
type rig struct {
	*bed
	a, b      *host
	peer      *transfer.Peer // b, as a sees it
	near, far *transfer.Segment
	remote    *transfer.RemoteSegment
	seed      uint64
}

func (t *bed) newRig(size int, config transfer.Config) *rig {
	r := &rig{bed: t, a: t.newHost(2, config), b: t.newHost(2, config)}
	r.near, r.far = t.alloc(r.a, "", size), t.alloc(r.b, "far", size)
	r.peer = t.dial(r.a, r.b)
	r.remote = t.open(r.peer, "far")
	awaitRails(t.T, r.peer, 2)
	return r
}

func railsUp(peer *transfer.Peer) []transfer.Rail {
	return slices.DeleteFunc(peer.Rails(), func(r transfer.Rail) bool { return r.Err != nil })
}

func awaitRails(t *testing.T, peer *transfer.Peer, count int) {
	t.Helper()
	testbed.Await(t, "the rails", func() bool { return len(railsUp(peer)) == count })
}

// bytesBy returns what a peer's rails have moved through a device of either side.
func bytesBy(peer *transfer.Peer, device *uverbs.Device) (bytes uint64) {
	for _, r := range peer.Rails() {
		if r.Local == device.Name() || r.Remote == device.Name() {
			bytes += r.Bytes
		}
	}
	return bytes
}

// writeAll returns a batch that writes a new pattern over the far segment.
func (r *rig) writeAll() *transfer.Batch {
	r.seed++
	testbed.Fill(r.near.Bytes(), r.seed)
	b := r.peer.NewBatch()
	b.Write(r.remote.Slice(0, r.far.Len()), r.near.Slice(0, r.near.Len()))
	return b
}

// readAll returns a batch that reads a new pattern over the near segment. The far one has passed through no device since it was filled.
func (r *rig) readAll() *transfer.Batch {
	r.seed++
	testbed.Fill(r.far.Bytes(), r.seed)
	b := r.peer.NewBatch()
	b.Read(r.near.Slice(0, r.near.Len()), r.remote.Slice(0, r.far.Len()))
	return b
}

// complete runs a result of writeAll or readAll.
func (r *rig) complete(b *transfer.Batch) {
	r.Helper()
	expect.OK(r, r.run(b))
	testbed.Check(r, r.near.Bytes(), r.seed)
	testbed.Check(r, r.far.Bytes(), r.seed)
}

// cut parts a port of one host from all of another's.
func (t *bed) cut(h *host, port int, other *host) (heal func()) {
	for _, addr := range other.addrs {
		t.fabric.Partition(h.addrs[port], addr)
	}
	return func() {
		for _, addr := range other.addrs {
			t.fabric.Heal(h.addrs[port], addr)
		}
	}
}

// stall cuts both rails, for less time than they take to fail if the config is patient.
func (r *rig) stall() (heal func()) {
	first, second := r.cut(r.a, 0, r.b), r.cut(r.a, 1, r.b)
	return func() {
		first()
		second()
	}
}

func patient(config transfer.Config) transfer.Config {
	config.QP.AckTimeout = 250 * time.Millisecond
	return config
}

func (t *bed) notification(h *host) transfer.Notification {
	t.Helper()
	n, err := h.Notification(t.ctx)
	expect.OK(t, err)
	return n
}

// noNotification relies on a batch ending only after its notification has arrived.
func (t *bed) noNotification(h *host) {
	t.Helper()
	ctx, cancel := context.WithCancel(t.ctx)
	cancel()
	if n, err := h.Notification(ctx); err == nil {
		t.Errorf("got the notification %q, want none", n.Data)
	}
}
