package qp_test

import (
	"context"
	"errors"
	"io"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

func TestOneCallReceivesFromAllConnections(t *testing.T) {
	const clients, messages = 6, 80
	a, b := testbed.Pair(t)
	ctx, domain := testbed.Context(t), newDomain(t, b, qp.DomainConfig{Pollers: 3, MaxMessage: 256})
	_, err := domain.Recv(&endsOnceWaitedOn{Context: t.Context()}) // from now on it sees handshakes too
	expect.Error(t, err, context.Canceled)
	listener, next := listen(t, b, qp.Config{Domain: domain}), map[*qp.Conn]int{}
	for range clients {
		client, server := dial(t, a, listener, qp.Config{})
		next[server] = 0
		sent := background(func() (err error) {
			for i := 0; i < messages && err == nil; i++ {
				err = client.SendImm(ctx, testbed.Pattern(i, uint64(i)), uint32(i))
			}
			return errors.Join(err, client.Shutdown(ctx), client.Close())
		})
		defer func() { expect.OK(t, sent()) }()
	}
	for len(next) > 0 {
		d, err := domain.Recv(ctx)
		expect.OK(t, err)
		switch i, known := next[d.Conn]; {
		case known && i < messages && d.Err == nil && d.Imm == uint32(i) && d.Len == i:
			testbed.Check(t, d.Data, uint64(i))
		case known && i == messages && d.Err == io.EOF:
		case known && i == messages+1 && errors.Is(d.Err, qp.ErrPeerClosed):
			delete(next, d.Conn)
			continue
		default:
			t.Fatalf("delivery %d of a connection (known: %t) is %+v", i, known, d)
		}
		next[d.Conn]++
		d.Release()
		d.Release()
	}
	ended := background(func() error {
		_, err := domain.Recv(ctx)
		return err
	})
	expect.OK(t, domain.Close())
	expect.Error(t, ended(), uverbs.ErrClosed)
}

func TestConnectionsOfADomainTakeTurns(t *testing.T) {
	a, b := testbed.Pair(t)
	ctx, domain := testbed.Context(t), newDomain(t, b, qp.DomainConfig{})
	listener := listen(t, b, qp.Config{Domain: domain})
	for range 2 {
		client, _ := dial(t, a, listener, qp.Config{})
		for range 4 {
			expect.OK(t, client.Send(ctx, nil))
		}
	}
	first, err := domain.Recv(ctx)
	expect.OK(t, err)
	expect.OK(t, first.Conn.Write(ctx, work.Remote{}, nil)) // which polls the rest
	count := 0
	for range 3 {
		d, err := domain.Recv(ctx)
		expect.OK(t, err)
		if d.Conn != first.Conn {
			count++
		}
	}
	if count == 0 {
		t.Error("one connection had four turns in a row")
	}
}
