// Package layers passes checked data through each of the upper packages, for tests of how they connect.
package layers

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strconv"
	"sync/atomic"
	"testing"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/socket"
	"github.com/pureverbs/pureverbs/uverbs"
)

// Settings are those that all the packages have. The zero value leaves them at their defaults.
type Settings struct {
	Device      *uverbs.Device
	QP          uverbs.ConnectConfig
	MeetOverTCP bool
}

// size is several packets at every MTU.
const size = 20_000

var lastPort atomic.Int32

// Ports returns the first of count ports that no earlier test of this run has used. Hosts that
// run the same tests get different ones after a power cut, so they swap the result.
func Ports(count int) int { return 21000 + int(lastPort.Add(int32(count))) - count }

// ServerPorts is how many ports Serve takes.
const ServerPorts = 4

func at(host string, port int) string { return net.JoinHostPort(host, strconv.Itoa(port)) }

func check(got []byte, err error) error {
	if err == nil && !bytes.Equal(got, testbed.Pattern(size, 1)) {
		return fmt.Errorf("%d bytes arrived, and are not those that were sent", len(got))
	}
	return err
}

func (s Settings) qp() qp.Config {
	return qp.Config{Device: s.Device, QP: s.QP, MeetOverTCP: s.MeetOverTCP}
}

func (s Settings) messages() socket.Config {
	return socket.Config{Device: s.Device, QP: s.QP, MeetOverTCP: s.MeetOverTCP, Buffers: 4}
}

// Serve listens on host for one Visit: with qp.Listen, for a stream, for messages, and over TCP for
// qp.Handshake. The result waits until the visit is over, and fails the test unless all data was right.
func Serve(t *testing.T, host string, port int, s Settings) (wait func()) {
	t.Helper()
	ctx := testbed.Context(t)
	conns, err := qp.Listen(at(host, port), s.qp())
	closeLater(t, conns, err)
	streams, err := (&socket.ListenConfig{Device: s.Device, QP: s.QP, MeetOverTCP: s.MeetOverTCP}).Listen(ctx, "rdma", at(host, port+1))
	closeLater(t, streams, err)
	receiver, err := socket.ListenMessages("rdma", at(host, port+2), s.messages())
	closeLater(t, receiver, err)
	plain, err := net.Listen("tcp", at("", port+3))
	closeLater(t, plain, err)

	served := make(chan error, 1)
	go func() {
		err := receive(ctx, conns.Accept)
		if err == nil {
			err = readStream(streams)
		}
		if err == nil {
			err = receiveMessage(ctx, receiver)
		}
		if err == nil {
			err = receive(ctx, func(ctx context.Context) (*qp.Conn, error) { return shake(ctx, plain.Accept, s) })
		}
		served <- err
	}()
	return func() {
		t.Helper()
		select {
		case err := <-served:
			expect.OK(t, err)
		case <-ctx.Done():
			t.Fatal(context.Cause(ctx))
		}
	}
}

func closeLater(t *testing.T, c io.Closer, err error) {
	t.Helper()
	expect.OK(t, err)
	t.Cleanup(func() { expect.OK(t, c.Close()) })
}

func shake(ctx context.Context, connect func() (net.Conn, error), s Settings) (*qp.Conn, error) {
	stream, err := connect()
	if err != nil {
		return nil, err
	}
	defer stream.Close()
	return qp.Handshake(ctx, stream, s.qp())
}

func receive(ctx context.Context, connect func(context.Context) (*qp.Conn, error)) error {
	conn, err := connect(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	buffer := make([]byte, size)
	message, err := conn.Recv(ctx, buffer)
	if err := check(buffer[:message.Len], err); err != nil {
		return err
	}
	if _, err := conn.Recv(ctx, buffer); !errors.Is(err, qp.ErrPeerClosed) {
		return fmt.Errorf("the peer has closed, and Recv returns %w", err)
	}
	return nil
}

func readStream(listener net.Listener) error {
	conn, err := listener.Accept()
	if err != nil {
		return err
	}
	defer conn.Close()
	return check(io.ReadAll(conn))
}

func receiveMessage(ctx context.Context, receiver *socket.Receiver) error {
	for _, want := range []socket.Kind{socket.Connected, socket.Received, socket.Left} {
		m, err := receiver.Next(ctx)
		switch {
		case err != nil:
			return err
		case m.Kind != want || m.Err != nil:
			return errors.Join(fmt.Errorf("got news of kind %v, want %v", m.Kind, want), m.Err)
		case want == socket.Received:
			if err := check(m.Data, nil); err != nil {
				return err
			}
			m.Release()
		}
	}
	return nil
}

// Visit sends data to a Serve in each way, and returns what the connections of qp.Dial and qp.Handshake were like.
func Visit(t *testing.T, host string, port int, s Settings) (dialed, shaken qp.Info) {
	t.Helper()
	ctx, data := testbed.Context(t), testbed.Pattern(size, 1)
	send := func(conn *qp.Conn, err error) qp.Info {
		t.Helper()
		expect.OK(t, err)
		info := conn.Info()
		expect.OK(t, errors.Join(conn.Send(ctx, data), conn.Close()))
		return info
	}
	dialed = send(qp.Dial(ctx, at(host, port), s.qp()))

	stream, err := (&socket.Dialer{Device: s.Device, QP: s.QP, MeetOverTCP: s.MeetOverTCP}).DialContext(ctx, "rdma", at(host, port+1))
	expect.OK(t, err)
	_, err = stream.Write(data)
	expect.OK(t, errors.Join(err, stream.Close()))

	sender, err := socket.DialSender(ctx, "rdma", at(host, port+2), s.messages())
	expect.OK(t, err)
	buffer, err := sender.Buffer(ctx)
	if err == nil {
		buffer.Data = append(buffer.Data, data...)
		err = sender.SendBuffer(buffer)
	}
	expect.OK(t, errors.Join(err, sender.Close()))

	return dialed, send(shake(ctx, func() (net.Conn, error) { return net.Dial("tcp", at(host, port+3)) }, s))
}

// Member joins a group, passes a multicast from its lowest rank through it, and leaves. It returns the name of its device.
func Member(ctx context.Context, config group.Config) (device string, err error) {
	g, err := group.Join(ctx, config)
	if err != nil {
		return "", err
	}
	defer func() { err = errors.Join(err, g.Close()) }()
	cast, err := g.NewMulticast(ctx, group.MulticastConfig{BlockSize: size / 2})
	if err != nil {
		return "", err
	}
	if cast.Root() == config.Rank {
		err = cast.Send(ctx, testbed.Pattern(size, 1))
	} else {
		err = check(cast.Recv(ctx, nil))
	}
	if err != nil {
		return "", err
	}
	return g.PD().Device().Name(), g.Barrier(ctx)
}
