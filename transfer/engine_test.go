package transfer_test

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
	"net/http/httptest"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/rdmatest"
	"github.com/pureverbs/pureverbs/transfer"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestNewRefusesBadConfigs(t *testing.T) {
	fabric := rdmatest.NewFabric(t)
	device := fabric.NewDevice(netip.MustParseAddr("10.0.0.1"))
	for phrase, config := range map[string]transfer.Config{
		"Window is 1":    {Window: 1},
		"MaxPeers is -1": {MaxPeers: -1},
		"Timeout is 1ms": {Timeout: time.Millisecond},
		"AckTimeout":     {QP: uverbs.ConnectConfig{AckTimeout: -1}},
		"Devices[0]":     {Devices: []*uverbs.Device{nil}},
		"Devices[1]":     {Devices: []*uverbs.Device{device, device}},
	} {
		_, err := transfer.New(config)
		expect.Error(t, err, uverbs.ErrInvalid, phrase)
	}
	sendsOnly := fabric.NewEFA(netip.MustParseAddr("10.0.0.2"), rdmatest.EFAConfig{NoReads: true})
	_, err := transfer.New(transfer.Config{Devices: []*uverbs.Device{device, sendsOnly}})
	expect.Error(t, err, uverbs.ErrUnsupported, sendsOnly.Name(), "neither read nor write")
}

func TestTheZeroConfigTakesEveryDevice(t *testing.T) {
	if !testbed.Guest() {
		t.Skip("it would use whatever devices this machine has")
	}
	bed := newBed(t, kernelDevices)
	engine, err := transfer.New(transfer.Config{})
	expect.OK(t, err)
	defer engine.Close()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	expect.OK(t, err)
	go engine.Serve(listener) //nolint:errcheck // it ends with the engine
	h := &host{Engine: engine, address: listener.Addr().String()}
	r := &rig{bed: bed, near: bed.alloc(h, "", 100_000), far: bed.alloc(h, "far", 100_000), peer: bed.dial(h, h)}
	r.remote = bed.open(r.peer, "far")
	devices, err := uverbs.Devices()
	expect.OK(t, err)
	awaitRails(t, r.peer, len(devices))
	r.complete(r.writeAll())
}

func TestAnEFAThatWritesMeetsOneThatDoesNot(t *testing.T) {
	bed := newBed(t, unordered)
	r := &rig{bed: bed, a: bed.newHost(1, transfer.Config{})}
	bed.kind = readOnly
	r.b = bed.newHost(1, transfer.Config{})
	r.near, r.far, r.peer = bed.alloc(r.a, "", 1000), bed.alloc(r.b, "far", 1000), bed.dial(r.a, r.b)
	r.remote = bed.open(r.peer, "far")
	r.complete(r.writeAll())
	var err error
	r.near, err = r.a.Register("", make([]byte, 1000), 0)
	expect.OK(t, err)
	expect.Error(t, r.writeAll().Submit(), uverbs.ErrInvalid, "register that with RemoteRead")
}

func TestPeersMeetOverTLS(t *testing.T) {
	certified := httptest.NewTLSServer(nil)
	defer certified.Close()
	roots := x509.NewCertPool()
	roots.AddCert(certified.Certificate())

	bed := newBed(t, ordered)
	a, b := bed.newHost(1, transfer.Config{}), bed.newHost(1, transfer.Config{})
	listener, err := tls.Listen("tcp", "127.0.0.1:0", &tls.Config{Certificates: certified.TLS.Certificates})
	expect.OK(t, err)
	served := make(chan error)
	go func() { served <- b.Serve(listener) }()
	conn, err := tls.Dial("tcp", listener.Addr().String(), &tls.Config{RootCAs: roots})
	expect.OK(t, err)
	peer, err := a.Attach(bed.ctx, conn)
	expect.OK(t, err)
	_, err = a.Dial(bed.ctx, listener.Addr().String())
	expect.Error(t, err, transfer.ErrPeerGone)

	expect.OK(t, listener.Close())
	expect.Error(t, <-served, net.ErrClosed)
	batch := peer.NewBatch()
	batch.Notify(nil)
	expect.OK(t, bed.run(batch))
	if _, isTLS := bed.notification(b).From.Conn().(*tls.Conn); !isTLS {
		t.Error("the peer's Conn is not the TLS connection")
	}
}

// A mutedConn drops what is written, as a cut cable would.
type mutedConn struct {
	net.Conn
	muted atomic.Bool
}

func (c *mutedConn) Write(b []byte) (int, error) {
	if c.muted.Load() {
		return len(b), nil
	}
	return c.Conn.Write(b)
}

func TestASilentPeerIsGivenUpAndAnIdleOneIsNot(t *testing.T) {
	if testbed.Real() {
		t.Skip("it needs the clock of a synctest bubble")
	}
	synctest.Test(t, func(t *testing.T) {
		fabric := rdmatest.NewFabric(t)
		near, far := net.Pipe()
		conns := []*mutedConn{{Conn: near}, {Conn: far}}
		peers, errs := make([]*transfer.Peer, 2), make([]error, 2)
		var wg sync.WaitGroup
		for i, timeout := range []time.Duration{2 * time.Second, time.Hour} {
			device := fabric.NewDevice(netip.AddrFrom4([4]byte{10, 0, 0, byte(1 + i)}))
			engine, err := transfer.New(transfer.Config{Devices: []*uverbs.Device{device}, Timeout: timeout})
			expect.OK(t, err)
			defer engine.Close()
			wg.Go(func() { peers[i], errs[i] = engine.Attach(t.Context(), conns[i]) })
		}
		wg.Wait()
		expect.OK(t, errors.Join(errs...))
		time.Sleep(time.Minute)
		expect.OK(t, peers[0].Err())

		conns[1].muted.Store(true)
		b := peers[0].NewBatch()
		b.Notify(nil)
		expect.OK(t, b.Submit())
		expect.Error(t, b.Wait(t.Context()), transfer.ErrPeerGone, "silent for 2s", "the notification may not have")
	})
}
