//go:build kernel && cluster

package cluster

import (
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/transfer"
	"github.com/pureverbs/pureverbs/uverbs"
)

// In a transferRing, each host has an engine on all its devices, and dials the next by its management name.
type transferRing struct {
	*testbed.Cluster
	t           *testing.T
	engine      *transfer.Engine
	next        *transfer.Peer
	own, shared *transfer.Segment
	remote      *transfer.RemoteSegment
	round       uint64
}

const transferSize = 512 << 10

func newTransferRing(t *testing.T, timeout time.Duration) *transferRing {
	r := &transferRing{Cluster: testbed.JoinCluster(t), t: t}
	var err error
	r.engine, err = transfer.New(transfer.Config{Window: 128 << 10, Timeout: timeout})
	expect.OK(t, err)
	t.Cleanup(func() { expect.OK(t, r.engine.Close()) })
	r.own, err = r.engine.Alloc("", transferSize, transfer.AnyNode, uverbs.LocalWrite)
	expect.OK(t, err)
	r.shared, err = r.engine.Alloc("shared", transferSize, transfer.AnyNode, uverbs.RemoteRead|uverbs.RemoteWrite)
	expect.OK(t, err)
	listener, err := net.Listen("tcp", ":0")
	expect.OK(t, err)
	go r.engine.Serve(listener) //nolint:errcheck // it ends with the engine

	ctx, to := testbed.Context(t), (r.Rank+1)%r.Size
	r.next, err = r.engine.Dial(ctx, fmt.Sprint(r.Name(to), ":", testbed.Swap(r.Cluster, listener.Addr().(*net.TCPAddr).Port)[to]))
	expect.OK(t, err)
	r.remote, err = r.next.Open(ctx, "shared")
	expect.OK(t, err)
	r.awaitRails()
	return r
}

// rail returns the state of the rail between the two hosts' devices of one name.
func (r *transferRing) rail(device string) transfer.Rail {
	rails := r.next.Rails()
	if i := slices.IndexFunc(rails, func(rail transfer.Rail) bool { return rail.Local == device && rail.Remote == device }); i >= 0 {
		return rails[i]
	}
	return transfer.Rail{Err: fmt.Errorf("%s is not among the rails %+v", device, rails)}
}

func (r *transferRing) awaitRails() {
	r.t.Helper()
	testbed.Await(r.t, "both rails", func() bool { return r.rail("rxe0").Err == nil && r.rail("rxe1").Err == nil })
	r.Barrier("the rails are up")
}

// write has each host write a new pattern to the next, which checks it once it is notified, and then puts another in its place.
func (r *transferRing) write() {
	r.t.Helper()
	ctx, b := testbed.Context(r.t), r.next.NewBatch()
	r.round += 2
	testbed.Fill(r.own.Bytes(), r.round)
	b.Write(r.remote.Slice(0, transferSize), r.own.Slice(0, transferSize))
	b.Notify(fmt.Append(nil, r.round))
	expect.OK(r.t, b.Submit())
	n, err := r.engine.Notification(ctx)
	expect.OK(r.t, err)
	if string(n.Data) != fmt.Sprint(r.round) {
		r.t.Errorf("got the notification %q, want %d", n.Data, r.round)
	}
	testbed.Check(r.t, r.shared.Bytes(), r.round)
	testbed.Fill(r.shared.Bytes(), r.round+1)
	expect.OK(r.t, b.Wait(ctx))
	r.Barrier("written")
}

// read has each host read and check what the next has put in place of the last write.
func (r *transferRing) read() {
	r.t.Helper()
	b := r.next.NewBatch()
	b.Read(r.own.Slice(0, transferSize), r.remote.Slice(0, transferSize))
	expect.OK(r.t, b.Submit())
	expect.OK(r.t, b.Wait(testbed.Context(r.t)))
	testbed.Check(r.t, r.own.Bytes(), r.round+1)
	r.Barrier("read")
}

// useBothRails waits for them to be up.
func (r *transferRing) useBothRails() {
	r.t.Helper()
	r.awaitRails()
	first, second := r.rail("rxe0").Bytes, r.rail("rxe1").Bytes
	r.write()
	r.read()
	if r.rail("rxe0").Bytes == first || r.rail("rxe1").Bytes == second {
		r.t.Errorf("a rail has moved nothing: %+v", r.next.Rails())
	}
}

// impair sets netem's options on an interface, until it is called with none or the test ends.
func (r *transferRing) impair(netdev, options string) {
	command := "tc qdisc replace dev " + netdev + " root handle 1: netem limit 100000 "
	testbed.Configure(r.t, command+options, command)
	r.Barrier("impaired")
}

// wantHiddenFailure checks that the engine has counted a rail's failure since before, under one of the causes, and no failed batch.
func (r *transferRing) wantHiddenFailure(before transfer.Stats, causes ...string) {
	r.t.Helper()
	now := r.engine.Stats()
	rose := func(cause string) bool { return now.RailFailures[cause] > before.RailFailures[cause] }
	if !slices.ContainsFunc(causes, rose) || now.Errors != nil || now.FailedPeers != 0 {
		r.t.Errorf("want a rail failure by one of %q, and no other failure; the engine had %+v,\nand now has %+v", causes, before, now)
	}
	r.t.Logf("rail failures: %v", now.RailFailures)
}

// The first rail holds its packets for longer than a request is tried. They arrive after the receiver has reused its memory.
func TestTransferStopsTheLateWritesOfAFailedRail(t *testing.T) {
	r := newTransferRing(t, time.Minute)
	r.useBothRails()
	before := r.engine.Stats()
	r.impair("rail0", "delay 4s")
	r.write()
	expect.Text(t, r.rail("rxe0").Err, "does not answer")
	r.wantHiddenFailure(before, "retry_exceeded")
	if now := r.engine.Stats(); now.RetriedBytes == before.RetriedBytes || now.BytesWritten-before.BytesWritten != transferSize {
		t.Errorf("want retried bytes, and the write counted once; the engine had %+v,\nand now has %+v", before, now)
	}
	held := func() bool { return !strings.Contains(testbed.Shell(t, "tc -s qdisc show dev rail0"), "backlog 0b") }
	r.impair("rail0", "")
	testbed.Await(t, "the late packets", func() bool { return !held() })
	r.awaitRails()
	r.read()
	r.useBothRails()
}

// Adding the device anew also mends what the link's going down does to the connection manager.
func TestTransferOutlastsALinkAndADevice(t *testing.T) {
	r := newTransferRing(t, time.Minute)
	before := r.engine.Stats()
	r.Barrier("counted")
	testbed.Configure(t, "ip link set rail1 down", "ip link set rail1 up")
	r.write()
	testbed.Await(t, "the rail to be down", func() bool { return strings.Contains(fmt.Sprint(r.rail("rxe1").Err), "bring its link up") })
	r.wantHiddenFailure(before, "port_down", "retry_exceeded", "device_error") // the write may fail before the port's event comes
	r.Barrier("down")
	testbed.Shell(t, "ip link set rail1 up")
	r.useBothRails()

	before = r.engine.Stats()
	r.Barrier("counted again")
	// Deleting returns only once the engine has let go of the device.
	testbed.Configure(t, "rdma link del rxe1", "rdma link show rxe1/1 || rdma link add rxe1 type rxe netdev rail1")
	r.write()
	r.read()
	r.wantHiddenFailure(before, "device_lost", "port_down") // the peer may lose its device first
	testbed.Shell(t, "rdma link add rxe1 type rxe netdev rail1")
	r.useBothRails()
}

func TestTransferSaysWhyEachRailAndThePeerAreGone(t *testing.T) {
	r := newTransferRing(t, 6*time.Second)
	r.impair("rail0", "loss 100%")
	r.impair("rail1", "loss 100%")
	b := r.next.NewBatch()
	b.Write(r.remote.Slice(0, transferSize), r.own.Slice(0, transferSize))
	expect.OK(t, b.Submit())
	expect.Error(t, b.Wait(testbed.Context(t)), transfer.ErrNoRail, "rail rxe0 to rxe0: ", "rail rxe1 to rxe1: ")
	r.Barrier("stranded")

	r.impair("mgmt", "loss 100%")
	<-r.next.Done()
	expect.Error(t, b.Submit(), transfer.ErrPeerGone, "6s")
	r.Barrier("alone")
}

func TestTransferCommandAndExample(t *testing.T) {
	c := testbed.JoinCluster(t)
	server := c.Name(commandServer)
	if p := commandPair(t, c, "pureverbs bench transfer", "waiting for a client", "pureverbs bench transfer -D 1 -s 16K -n 32 "+server); c.Rank == commandClient {
		p.Wait(0, "rxe0   rxe0", "rxe1   rxe1", "checked")
	} else if p != nil {
		p.Wait(0)
	}
	c.Barrier("measured")
	if p := commandPair(t, c, "kvcache prefill :7472", "listening on", "kvcache decode "+server+":7472"); c.Rank == commandClient {
		p.Wait(0, "prompt 0: 5 pages", "prompt 3: 17 pages")
	}
	c.Barrier("decoded")
}
