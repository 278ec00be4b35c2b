package faults

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/pureverbs/pureverbs/cm"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// bulk is too large to go inline or in one copy.
var bulk = testbed.Pattern(40<<10, 2)

func ended() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}

func anyPort(node *testbed.Node) string { return netip.AddrPortFrom(node.Addr, 0).String() }

// meet runs the two sides of a connection through the connection manager, with a server for each request.
func (r *trial) meet(client func(*bench, *cm.Conn), servers ...func(*bench, *cm.Conn)) {
	a, b := r.open(0), r.open(1)
	r.onBench(a, func(near *bench) {
		r.onBench(b, func(far *bench) {
			r.arm()
			listener := must(cm.Listen(anyPort(r.nodes[1]), cm.Config{Device: b}))(r, "listen")
			defer r.close(listener)
			r.together(func() {
				conn := must(cm.Resolve(r.ctx, listener.Addr().String(), cm.Config{Device: a}))(r, "resolve")
				defer r.close(conn)
				client(near, conn)
			}, func() {
				for _, server := range servers {
					conn := must(listener.Next(r.meeting))(r, "listen")
					defer r.close(conn)
					server(far, conn)
				}
			})
		})
	})
}

func playConnect(r *trial) {
	r.meet(func(b *bench, conn *cm.Conn) {
		qp := b.newQP(uverbs.QPConfig{})
		r.must("connect", conn.Connect(r.meeting, qp, cm.Params{}))
		must(qp.PostSend(work.Send{Local: b.source()}))(r, "post send")
		select {
		case <-conn.Done():
		case <-time.After(time.Minute): // only a request would find out that the peer has vanished
			if !r.fault.unplug {
				r.t.Error("the peer's Disconnect and Close went unnoticed")
			}
		}
		if err := conn.Err(); !errors.Is(err, cm.ErrDisconnected) {
			r.must("connection", err)
		}
	}, func(b *bench, conn *cm.Conn) {
		qp := b.newQP(uverbs.QPConfig{})
		must(qp.PostRecv(b.room()))(r, "post receive")
		r.must("accept", conn.Accept(r.meeting, qp, cm.Params{}))
		defer func() { r.note("connection", ignore(conn.Err(), cm.ErrDisconnected)) }()
		var done [1]work.Completion
		must(b.cq.Wait(r.meeting, done[:]))(r, "CQ")
		r.must("", done[0].Err())
		b.arrived()
		r.must("disconnect", conn.Disconnect())
	})
}

// ignore returns err unless it is the expected one.
func ignore(err, expected error) error {
	if errors.Is(err, expected) {
		return nil
	}
	return err
}

func playReject(r *trial) {
	r.meet(func(b *bench, conn *cm.Conn) {
		err := conn.Connect(r.meeting, b.newQP(uverbs.QPConfig{}), cm.Params{})
		if err == nil {
			r.t.Error("a rejected request succeeded")
		}
		r.must("connect", ignore(err, uverbs.ErrRejected))
		if rejected, _ := errors.AsType[*cm.RejectError](err); !bytes.HasPrefix(rejected.Data, greeting[:8]) {
			r.must("connect", err)
		}
	}, func(_ *bench, conn *cm.Conn) { r.must("reject", conn.Reject(greeting[:8])) })
}

func playSmallerMTU(r *trial) {
	accept := func(b *bench, conn *cm.Conn) error {
		return conn.Accept(r.meeting, b.newQP(uverbs.QPConfig{}), cm.Params{QP: uverbs.ConnectConfig{MTU: 1024}})
	}
	r.meet(func(b *bench, conn *cm.Conn) {
		r.must("connect", conn.Connect(r.meeting, b.newQP(uverbs.QPConfig{}), cm.Params{}))
	}, func(b *bench, conn *cm.Conn) {
		r.must("accept", ignore(accept(b, conn), syscall.EMSGSIZE))
	}, func(b *bench, conn *cm.Conn) { r.must("accept", accept(b, conn)) })
}

// plain and shared return the config of a connection, without and with a Domain, and what to call when done with it.
func (r *trial) plain(device *uverbs.Device) (qp.Config, func()) {
	return qp.Config{Device: device, Spin: -1, MaxMessage: 1024, Logger: r.logger()}, func() {}
}

func (r *trial) shared(device *uverbs.Device) (qp.Config, func()) {
	domain := must(qp.NewDomain(device, qp.DomainConfig{Spin: -1, MaxMessage: 1024, RecvBuffers: 8}))(r, "")
	return qp.Config{Domain: domain, Logger: r.logger()}, func() { r.close(domain) }
}

type configurer func(*uverbs.Device) (qp.Config, func())

// offer sends the peer the key of a new region.
func (r *trial) offer(conn *qp.Conn) {
	region := must(conn.PD().Alloc(len(bulk), fullAccess))(r, "allocate")
	r.must("", conn.Send(r.ctx, must(region.Remote().MarshalBinary())(r, "")))
}

// use tries every operation on the region that was offered, and then shuts down.
func (r *trial) use(conn *qp.Conn) {
	buffer := make([]byte, len(bulk))
	var remote work.Remote
	r.must("", remote.UnmarshalBinary(buffer[:must(conn.Recv(r.ctx, buffer))(r, "").Len]))
	r.must("", conn.Write(r.ctx, remote, bulk))
	r.must("", conn.Read(r.ctx, remote, buffer))
	r.same(buffer, bulk)
	must(conn.FetchAdd(r.ctx, remote, 1))(r, "")
	r.must("", conn.Shutdown(r.ctx))
}

func (r *trial) awaitEOF(conn *qp.Conn) {
	_, err := conn.Recv(r.ctx, nil)
	r.must("", ignore(err, io.EOF))
}

func playLoopback(r *trial)       { r.loopback(r.plain) }
func playDomainLoopback(r *trial) { r.loopback(r.shared) }
func playDial(r *trial)           { r.dial(r.plain) }
func playDomainDial(r *trial)     { r.dial(r.shared) }

func (r *trial) loopback(configure configurer) {
	device := r.open(0)
	r.arm()
	config, done := configure(device)
	defer done()
	conn := must(qp.Loopback(config))(r, "")
	defer func() {
		r.close(conn)
		// The Domain's Close would fail too, but may be years away.
		if r.fault.call == destroy("QP") && !r.fault.unplug {
			r.wantCause(r.fault.errno)
		}
	}()
	r.offer(conn)
	r.use(conn)
	r.awaitEOF(conn)
}

// converse runs both sides of a connection.
func (r *trial) converse(client, server func() *qp.Conn) {
	r.together(func() {
		conn := client()
		defer r.close(conn)
		r.use(conn)
	}, func() {
		conn := server()
		defer r.close(conn)
		r.offer(conn)
		r.awaitEOF(conn)
	})
}

func (r *trial) dial(configure configurer) {
	a, b := r.open(0), r.open(1)
	r.arm()
	near, done := configure(a)
	defer done()
	far, done := configure(b)
	defer done()
	listener := must(qp.Listen(anyPort(r.nodes[1]), far))(r, "listen")
	defer r.close(listener)
	r.converse(
		func() *qp.Conn { return must(qp.Dial(r.ctx, listener.Addr().String(), near))(r, "dial") },
		func() *qp.Conn { return must(listener.Accept(r.meeting))(r, "listen") })
}

func playHandshake(r *trial) {
	side := func(device *uverbs.Device, stream net.Conn) func() *qp.Conn {
		return func() *qp.Conn {
			defer stream.Close()
			config, _ := r.plain(device)
			return must(qp.Handshake(r.ctx, stream, config))(r, "handshake")
		}
	}
	a, b := r.open(0), r.open(1)
	r.arm()
	near, far := net.Pipe()
	r.converse(side(a, near), side(b, far))
}
