package qp_test

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/internal/test/testgroup"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/socket"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A documented maximum of any package on the engine works, or is refused under the name and with the number that the user wrote.
func TestDocumentedMaxima(t *testing.T) {
	node := testbed.One(t)
	loopback := func(config qp.Config) func(*testing.T) error {
		return func(t *testing.T) error {
			config.Device, config.MaxMessage = node.Device, 64
			conn, err := qp.Loopback(config)
			if err != nil {
				return err
			}
			defer conn.Close()
			received := background(func() error {
				_, err := conn.Recv(testbed.Context(t), make([]byte, 64))
				return err
			})
			return errors.Join(conn.Send(testbed.Context(t), []byte{1}), received())
		}
	}
	domain := func(t *testing.T) error {
		d, err := qp.NewDomain(node.Device, qp.DomainConfig{MaxMessage: 64, RecvBuffers: 8192})
		if err != nil {
			return err
		}
		defer d.Close()
		return loopback(qp.Config{Domain: d, RecvDepth: 8192})(t)
	}
	messages := func(config socket.Config) func(*testing.T) error {
		return func(t *testing.T) error {
			config.Device, config.BufferSize = node.Device, 64
			receiver, err := socket.ListenMessages("rdma", netip.AddrPortFrom(node.Addr, 0).String(), config)
			if err != nil {
				return err
			}
			defer receiver.Close()
			sender, err := socket.DialSender(testbed.Context(t), "rdma", receiver.Addr().String(), config)
			if err != nil {
				return err
			}
			defer sender.Close()
			return errors.Join(sender.Send(1), sender.Close())
		}
	}
	link := func(config group.LinkConfig) func(*testing.T) error {
		return func(t *testing.T) error {
			l, err := testgroup.Join(t, []*testbed.Node{node}, group.Config{})[0].Connect(context.Background(), 0, config)
			if err != nil {
				return err
			}
			return errors.Join(l.PostRecv(group.Recv{}), l.PostSend(group.Send{}))
		}
	}
	for _, maximum := range []struct {
		layer, field string
		value        int
		use          func(*testing.T) error
	}{
		{"qp", "RecvDepth", 8192, loopback(qp.Config{RecvDepth: 8192})},
		{"qp with DirectRecv", "RecvDepth", 8192, loopback(qp.Config{RecvDepth: 8192, DirectRecv: true})},
		{"qp", "SendDepth", 8192, loopback(qp.Config{SendDepth: 8192})},
		{"qp", "RecvBuffers", 8192, domain},
		{"socket", "Buffers", 4096, messages(socket.Config{Buffers: 4096})},
		{"socket", "SendDepth", 4000, messages(socket.Config{SendDepth: 4000})},
		{"socket with the most Buffers", "SendDepth", 4000, messages(socket.Config{SendDepth: 4000, Buffers: 4096})},
		{"socket with many parts", "SendDepth", 4000, messages(socket.Config{SendDepth: 4000, MaxParts: 28})},
		{"socket", "MaxParts", 1024, messages(socket.Config{MaxParts: 1024})},
		{"link", "SendDepth", 8000, link(group.LinkConfig{SendDepth: 8000})},
		{"link", "RecvDepth", 8000, link(group.LinkConfig{RecvDepth: 8000})},
	} {
		t.Run(maximum.layer+" "+maximum.field, func(t *testing.T) {
			err := maximum.use(t)
			if err == nil {
				return
			}
			t.Log(err)
			expect.Error(t, err, uverbs.ErrInvalid)
			if want := fmt.Sprintf("%s is %d", maximum.field, maximum.value); !strings.Contains(err.Error(), want) {
				t.Errorf("the refusal does not say %q", want)
			}
		})
	}
}
