package rdmatest_test

import (
	"context"
	"fmt"
	"log"
	"net/netip"
	"time"

	"github.com/pureverbs/pureverbs/rdmatest"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func newQP(device *uverbs.Device) *uverbs.QP {
	return must(must(device.NewPD()).NewQP(uverbs.QPConfig{SendCQ: must(device.NewCQ(uverbs.CQConfig{}))}))
}

func connect(a, b *uverbs.QP, config uverbs.ConnectConfig) {
	for _, err := range []error{a.Connect(b.Endpoint(), config), b.Connect(a.Endpoint(), config)} {
		if err != nil {
			log.Fatal(err)
		}
	}
}

// write writes text to the start of target, and waits for the outcome.
func write(qp *uverbs.QP, target *uverbs.MR, text string) work.Status {
	must(qp.PostSend(work.Send{Op: work.OpWrite, Inline: []byte(text), Remote: target.Remote()}))
	var done [1]work.Completion
	must(qp.Config().SendCQ.Wait(context.Background(), done[:]))
	return done[0].Status
}

// A write reaches its target until the network is cut. In a test, get the
// fabric from NewFabric, which also closes it.
func Example() {
	var fabric rdmatest.Fabric
	defer fabric.Close()
	here, there := netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("10.0.0.2")
	client, server := newQP(fabric.NewDevice(here)), newQP(fabric.NewDevice(there))
	connect(client, server, uverbs.ConnectConfig{AckTimeout: time.Millisecond})
	target := must(server.PD().Alloc(5, uverbs.RemoteWrite))

	fmt.Println(write(client, target, "hello"))
	fabric.Partition(here, there)
	fmt.Println(write(client, target, "again"))
	fmt.Printf("%s\n", target.Bytes())
	// Output:
	// success
	// transport retries exceeded
	// hello
}

// On an EFA, one queue pair reaches every peer, and only a completion proves that a request has arrived.
func ExampleFabric_NewEFA() {
	var fabric rdmatest.Fabric
	defer fabric.Close()
	var (
		qps     [2]*uverbs.QP
		regions [2]*uverbs.MR
	)
	for i, addr := range []string{"10.0.0.1", "10.0.0.2"} {
		device := fabric.NewEFA(netip.MustParseAddr(addr), rdmatest.EFAConfig{})
		pd := must(device.NewPD())
		qps[i] = must(pd.NewQP(uverbs.QPConfig{Transport: uverbs.SRD, SendCQ: must(device.NewCQ(uverbs.CQConfig{}))}))
		check(qps[i].Activate())
		regions[i] = must(pd.Alloc(5, uverbs.RemoteWrite))
	}
	// The target needs an address handle for the writer, too.
	here, there := qps[0].Endpoint(), qps[1].Endpoint()
	must(qps[1].PD().NewAH(here, uverbs.AHConfig{}))
	dest := must(qps[0].PD().NewAH(there, uverbs.AHConfig{})).Dest(there.QPN, there.QKey)

	copy(regions[0].Bytes(), "hello")
	must(qps[0].PostSend(work.Send{Op: work.OpWrite, Local: []work.SGE{regions[0].Slice(0, 5)}, Remote: regions[1].Remote(), Dest: dest}))
	done := make([]work.Completion, 1)
	must(qps[0].Config().SendCQ.Wait(context.Background(), done))
	fmt.Println(done[0].Status, string(regions[1].Bytes()))
	// Output: success hello
}

// A DC target connects to nobody. Whoever has its address, its number and its key can use it.
func ExampleFabric_NewDCDevice() {
	const key = 0xffeeddcc
	var fabric rdmatest.Fabric
	defer fabric.Close()
	client, server := fabric.NewDCDevice(netip.MustParseAddr("10.0.0.1")), fabric.NewDCDevice(netip.MustParseAddr("10.0.0.2"))

	pd := must(client.NewPD())
	buffer := must(pd.Alloc(5, uverbs.RemoteWrite))
	target := must(pd.NewQP(uverbs.QPConfig{
		Transport: uverbs.DCT, RecvCQ: must(client.NewCQ(uverbs.CQConfig{})), SRQ: must(pd.NewSRQ(uverbs.SRQConfig{})),
		Target: uverbs.TargetConfig{Key: key},
	})).Endpoint()

	cq := must(server.NewCQ(uverbs.CQConfig{}))
	initiator := must(must(server.NewPD()).NewQP(uverbs.QPConfig{Transport: uverbs.DCI, SendCQ: cq}))
	check(initiator.Activate())
	handle := must(initiator.PD().NewAH(target, uverbs.AHConfig{}))
	done := make([]work.Completion, 1)
	for _, key := range []uint64{1, key} {
		must(initiator.PostSend(work.Send{Op: work.OpWrite, Inline: []byte("hello"), Remote: buffer.Remote(), Dest: handle.DCDest(target.QPN, key)}))
		must(cq.Wait(context.Background(), done))
		fmt.Printf("%v: %q\n", done[0].Status, buffer.Bytes())
		if done[0].Err() != nil {
			check(initiator.Recover(context.Background()))
		}
	}
	// Output:
	// remote access error: "\x00\x00\x00\x00\x00"
	// success: "hello"
}
