package main

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net/netip"
	"time"

	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

const maxMessage = 32 << 10

// A qpMode is how each rank receives, and what else it sets.
type qpMode struct {
	name     string
	direct   [2]bool
	domain   bool
	window   int
	smallMTU bool // at the server, so that a dialer must ask again
	idle     bool // for long enough that both sides probe
}

var qpModes = []qpMode{
	{name: "default", idle: true},
	{name: "window of 1", window: 1},
	{name: "domain", domain: true, smallMTU: true},
	{name: "direct server", direct: [2]bool{true, false}},
	{name: "direct client", direct: [2]bool{false, true}},
	{name: "direct both", direct: [2]bool{true, true}, idle: true},
}

func (p *pair) runQP() {
	device := must(uverbs.OpenFor(p.addr))
	defer device.Close()
	ways := []struct {
		name    string
		connect func(context.Context, qp.Config) *qp.Conn
	}{{"Dial", p.dial}, {"Handshake", p.handshake}}
	for _, way := range ways {
		for _, mode := range qpModes {
			scenario("qp "+way.name+", "+mode.name, func(ctx context.Context) {
				config := p.qpConfig(mode, device)
				if mode.domain {
					config.Device, config.Domain = nil, must(qp.NewDomain(device, qp.DomainConfig{RecvBuffers: 16}))
					defer config.Domain.Close()
				}
				conn := way.connect(ctx, config)
				wantGreeting(conn.PeerData(), p.other)
				p.converse(ctx, conn, mode.idle)
				p.part(ctx, conn, mode.direct[0])
			})
		}
	}
	scenario("qp Prepare", func(ctx context.Context) {
		conn := p.prepare(qp.Config{Device: device, QP: patient})
		p.converse(ctx, conn, false)
		check(conn.Close())
	})
	scenario("qp rejection", p.reject)
}

func (p *pair) qpConfig(mode qpMode, device *uverbs.Device) qp.Config {
	config := qp.Config{
		Device: device, QP: patient, UserData: greeting(p.rank), MaxMessage: maxMessage,
		DirectRecv: mode.direct[p.rank], RecvDepth: mode.window,
	}
	if mode.idle {
		config.KeepAlive = 100 * time.Millisecond
	}
	if mode.smallMTU && p.isServer() {
		config.QP.MTU = 1024
	}
	return config
}

func (p *pair) dial(ctx context.Context, config qp.Config) *qp.Conn {
	if !p.isServer() {
		return must(qp.Dial(ctx, swap(p, ""), config))
	}
	listener := must(qp.Listen(p.anyPort(), config))
	defer listener.Close()
	swap(p, listener.Addr().String())
	return must(listener.Accept(ctx))
}

func (p *pair) handshake(ctx context.Context, config qp.Config) *qp.Conn {
	stream := p.connectTCP(netip.AddrPortFrom(p.server.Addr(), p.server.Port()+1))
	defer stream.Close()
	conn := must(qp.Handshake(ctx, stream, config))
	// Whatever the handshake has left on the stream would come ahead of this.
	must(stream.Write(greeting(p.rank)))
	next := make([]byte, len(greeting(p.other)))
	must(io.ReadFull(stream, next))
	wantGreeting(next, p.other)
	return conn
}

// prepare also passes an endpoint in both of its marshalled forms.
func (p *pair) prepare(config qp.Config) *qp.Conn {
	pending := must(qp.Prepare(config))
	var fromBytes uverbs.Endpoint
	check(fromBytes.UnmarshalBinary(swap(p, must(pending.Endpoint().MarshalBinary()))))
	equal("the endpoint from text", swap(p, pending.Endpoint()).String(), fromBytes.String())
	conn := must(pending.Connect(fromBytes, patient))
	p.barrier()
	return conn
}

func (p *pair) reject(ctx context.Context) {
	const reason = "not today"
	if p.isServer() {
		refuse := func(_ context.Context, request *qp.Request) ([]byte, error) {
			wantGreeting(request.UserData, p.other)
			return nil, errors.New(reason)
		}
		listener := must(qp.Listen(p.anyPort(), qp.Config{QP: patient, Accept: refuse}))
		defer listener.Close()
		swap(p, listener.Addr().String())
	} else {
		_, err := qp.Dial(ctx, swap(p, ""), qp.Config{QP: patient, UserData: greeting(p.rank)})
		wantError(err, uverbs.ErrRejected)
		rejection, _ := errors.AsType[*qp.RejectError](err)
		equal("the reason", rejection.Reason, reason)
	}
	p.barrier()
}

// converse uses every operation, in both directions.
func (p *pair) converse(ctx context.Context, conn *qp.Conn, idle bool) {
	p.swapMessages(ctx, conn)
	if idle {
		time.Sleep(700 * time.Millisecond)
	}
	p.useMemory(ctx, conn)
	p.barrier()
}

// swapMessages sends several windows of messages, so credits must come back.
func (p *pair) swapMessages(ctx context.Context, conn *qp.Conn) {
	const count = 27
	hasImm := func(number int) bool { return number%3 == 0 }
	together(func() {
		for i := range count {
			message := pattern(sizeOf(i), p.rank, i)
			if hasImm(i) {
				check(conn.SendImm(ctx, message, uint32(i)))
			} else {
				check(conn.Send(ctx, message))
			}
		}
	}, func() {
		buffer := make([]byte, maxMessage)
		for i := range count {
			m := must(conn.Recv(ctx, buffer))
			wantPattern(buffer[:m.Len], sizeOf(i), p.other, i)
			equal("HasImm", m.HasImm, hasImm(i))
			if m.HasImm {
				equal("Imm", m.Imm, uint32(i))
			}
		}
	})
}

func (p *pair) useMemory(ctx context.Context, conn *qp.Conn) {
	const word, size = 8, 50_000
	region := must(conn.PD().Alloc(word+size, everyAccess))
	var remote work.Remote
	check(remote.UnmarshalBinary(swap(p, must(region.Remote().MarshalBinary()))))
	equal("the region from text", swap(p, region.Remote()), remote)
	data := remote.Slice(word, word+size)

	// The empty writes look like each kind of control message, which they must not be taken for.
	notices := []uint32{7, 0xf1a1_0001, 0xf1a2_0000, 0xf1a3_0000, 0xf1a4_0000, 0xf1a5_0000}
	together(func() {
		check(conn.WriteImm(ctx, data, pattern(size, p.rank, 0), notices[0]))
		for _, imm := range notices[1:] {
			check(conn.WriteImm(ctx, data, nil, imm))
		}
	}, func() {
		for _, imm := range notices {
			m := must(conn.Recv(ctx, nil))
			equal("IsWrite", m.IsWrite, true)
			equal("the notice", m.Imm, imm)
		}
		wantPattern(region.Bytes()[word:], size, p.other, 0)
	})
	p.barrier()

	check(conn.Write(ctx, data, pattern(size, p.rank, 1)))
	back := make([]byte, size)
	check(conn.Read(ctx, data, back))
	wantPattern(back, size, p.rank, 1)
	equal("the word before adding", must(conn.FetchAdd(ctx, remote, 5)), 0)
	equal("the word before swapping", must(conn.CompareSwap(ctx, remote, 5, 9)), 5)
	p.barrier()
	equal("this side's word", binary.NativeEndian.Uint64(region.Bytes()), 9)
}

// part ends the messages of both sides. Then the client closes, which a server with DirectRecv is not told.
func (p *pair) part(ctx context.Context, conn *qp.Conn, directServer bool) {
	together(func() { check(conn.Shutdown(ctx)) }, func() {
		_, err := conn.Recv(ctx, nil)
		wantError(err, io.EOF)
	})
	p.barrier()
	if p.isServer() && !directServer {
		<-conn.Done()
		wantError(conn.Err(), qp.ErrPeerClosed)
	}
	if !p.isServer() {
		check(conn.Close())
	}
	p.barrier()
	check(conn.Close())
}
