package qp_test

import (
	"context"
	"errors"
	"net/netip"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

func TestSourceSelectsTheGID(t *testing.T) {
	node := testbed.One(t)
	gids, err := node.Device.GIDs(0)
	expect.OK(t, err)
	for _, gid := range gids {
		conn, err := qp.Loopback(on(node, qp.Config{Source: gid}))
		if got := keep(t, conn, err).Info().QP.Source; got.Addr != gid.Addr || got.Type != gid.Type {
			t.Errorf("asked for %v, and got %v", gid, got)
		}
	}
	_, err = qp.Prepare(on(node, qp.Config{Source: uverbs.GID{Addr: node.Addr, Type: uverbs.GIDInfiniBand}}))
	expect.Error(t, err, uverbs.ErrInvalid, "prepare", "no GID")
	_, err = qp.Prepare(on(node, qp.Config{Source: gids[0], LocalAddr: netip.MustParseAddrPort("192.0.2.1:0")}))
	expect.Error(t, err, uverbs.ErrInvalid, "only one")
	_, err = qp.Listen(":0", on(node, qp.Config{Source: gids[0]}))
	expect.Error(t, err, uverbs.ErrInvalid, "Source")
	_, err = qp.Dial(testbed.Context(t), ":1", on(node, qp.Config{Source: gids[0]}))
	expect.Error(t, err, uverbs.ErrInvalid, "Source")
}

// connections returns a dialled connection and one from Handshake, each with the first config's end first.
func connections(t *testing.T, first, second qp.Config) [2][2]*qp.Conn {
	a, b := testbed.Pair(t)
	client, server := dial(t, a, listen(t, b, second), first)
	shaken, _ := shake(t, a, b, first, second)
	expect.OK(t, errors.Join(shaken[0].err, shaken[1].err))
	return [2][2]*qp.Conn{{client, server}, {shaken[0].conn, shaken[1].conn}}
}

func TestEachSideKeepsItsSettings(t *testing.T) {
	configs := [2]qp.Config{
		{Port: 1, QP: uverbs.ConnectConfig{Path: uverbs.Path{TrafficClass: 104}, AckTimeout: 4096 << 18, Retries: 3, RNRDelay: 20 * time.Microsecond, RNRRetries: 5}},
		{Port: 1, QP: uverbs.ConnectConfig{Path: uverbs.Path{TrafficClass: 32}, AckTimeout: 4096 << 19, Retries: 4, RNRDelay: 1280 * time.Microsecond, RNRRetries: 6}},
	}
	self, err := qp.Loopback(on(testbed.One(t), configs[0]))
	made := connections(t, configs[0], configs[1])
	for _, ends := range [][]*qp.Conn{made[0][:], made[1][:], {keep(t, self, err)}} {
		for i, conn := range ends {
			attr := conn.Info().QP
			got := uverbs.ConnectConfig{
				Path: uverbs.Path{TrafficClass: attr.Path.TrafficClass}, AckTimeout: attr.AckTimeout, Retries: attr.Retries, RNRDelay: attr.RNRDelay, RNRRetries: attr.RNRRetries,
			}
			if got != configs[i].QP || attr.Port != 1 {
				t.Errorf("asked for %+v, and got %+v", configs[i].QP, attr)
			}
		}
	}
}

func TestLowerCeilingsWin(t *testing.T) {
	low := qp.Config{QP: uverbs.ConnectConfig{MTU: 512, MaxReads: 2}}
	for _, configs := range [][2]qp.Config{{low, {}}, {{}, low}} {
		for _, ends := range connections(t, configs[0], configs[1]) {
			for _, conn := range ends {
				if attr := conn.Info().QP; attr.MTU != 512 || attr.MaxReadsIssued != 2 {
					t.Errorf("got an MTU of %d and %d reads", attr.MTU, attr.MaxReadsIssued)
				}
			}
			region := alloc(t, ends[1].PD(), 2000, everyRight)
			expect.OK(t, ends[0].Write(testbed.Context(t), region.Remote(), testbed.Pattern(2000, 1)))
			testbed.Check(t, region.Bytes(), 1)
		}
	}
}

func TestSendWithoutRNRRetriesSaysThatThePeerHadNoBuffer(t *testing.T) {
	a, b := testbed.Pair(t)
	shaken, _ := shake(t, a, b, qp.Config{QP: uverbs.ConnectConfig{RNRRetries: uverbs.NoRetries}}, qp.Config{DirectRecv: true})
	expect.OK(t, errors.Join(shaken[0].err, shaken[1].err))
	expect.Error(t, shaken[0].conn.Send(testbed.Context(t), nil), work.StatusRNRRetryExceeded, "no receive buffer")
}

func TestAnotherPortIsRefused(t *testing.T) {
	a, b := testbed.Pair(t)
	_, err := qp.Loopback(on(a, qp.Config{Port: 2}))
	expect.Error(t, err, uverbs.ErrInvalid, "2")
	_, err = qp.Dial(testbed.Context(t), listen(t, b, qp.Config{}).Addr().String(), on(a, qp.Config{Port: 2}))
	expect.Error(t, err, uverbs.ErrInvalid, "Port is 2")
	_, err = qp.Dial(testbed.Context(t), listen(t, b, qp.Config{Port: 2}).Addr().String(), on(a, qp.Config{}))
	expect.Error(t, err, uverbs.ErrRejected, "Port is 2")
}

func TestErrorsNameTheOperation(t *testing.T) {
	node := testbed.One(t)
	_, err := qp.Loopback(on(node, qp.Config{MaxMessage: 8}))
	expect.Error(t, err, uverbs.ErrInvalid, "loopback connection: MaxMessage is 8")
	_, err = qp.NewDomain(node.Device, qp.DomainConfig{MaxMessage: 8})
	expect.Error(t, err, uverbs.ErrInvalid, "create a domain: MaxMessage is 8")
	_, err = qp.Handshake(t.Context(), nil, qp.Config{})
	expect.Error(t, err, uverbs.ErrInvalid, "handshake: the stream is nil")
	expect.Error(t, &qp.RejectError{Reason: "busy"}, uverbs.ErrRejected, "busy")

	conn, err := qp.Loopback(on(node, qp.Config{}))
	keep(t, conn, err)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	expect.Error(t, conn.Send(ctx, nil), context.Canceled, "send: ")
	expect.Error(t, conn.Read(ctx, work.Remote{}, nil), context.Canceled, "read: ")
	_, err = conn.Recv(ctx, nil)
	expect.Error(t, err, context.Canceled, "receive: ")
}
