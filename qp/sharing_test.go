package qp_test

import (
	"context"
	"errors"
	"strconv"
	"sync"
	"syscall"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestPeerWithoutCreditsDoesNotTakeTheSharedBuffers(t *testing.T) {
	const shared = 4
	direct := qp.Config{DirectRecv: true}
	for name, connect := range map[string]func(t *testing.T, a, b *testbed.Node, inDomain qp.Config) (flooder, neglected *qp.Conn){
		"Listen": func(t *testing.T, a, b *testbed.Node, inDomain qp.Config) (flooder, neglected *qp.Conn) {
			return dial(t, a, listen(t, b, inDomain), direct)
		},
		"Dial": func(t *testing.T, a, b *testbed.Node, inDomain qp.Config) (flooder, neglected *qp.Conn) {
			neglected, flooder = dial(t, b, listen(t, a, direct), inDomain)
			return flooder, neglected
		},
		"Handshake": func(t *testing.T, a, b *testbed.Node, inDomain qp.Config) (flooder, neglected *qp.Conn) {
			shaken, _ := shake(t, a, b, direct, inDomain)
			expect.OK(t, errors.Join(shaken[0].err, shaken[1].err))
			return shaken[0].conn, shaken[1].conn
		},
	} {
		t.Run(name, func(t *testing.T) {
			a, b := testbed.Pair(t)
			ctx, inDomain := testbed.Context(t), qp.Config{Domain: newDomain(t, b, qp.DomainConfig{RecvBuffers: shared})}
			client, server := dial(t, a, listen(t, b, inDomain), qp.Config{})
			flooder, neglected := connect(t, a, b, inDomain)
			for i := range shared {
				expect.OK(t, flooder.Send(ctx, []byte(strconv.Itoa(i))))
			}
			expect.OK(t, client.Send(ctx, []byte("through")))
			wantText(t, server, "through")
			for i := range shared {
				wantText(t, neglected, strconv.Itoa(i))
			}
		})
	}
}

// A parking context reports when a call first waits on it.
type parking struct {
	context.Context
	once   sync.Once
	parked *sync.WaitGroup
}

func (p *parking) Done() <-chan struct{} {
	p.once.Do(p.parked.Done)
	return p.Context.Done()
}

func TestSendsThatWaitForRecvDoNotTakeTheCopyBuffers(t *testing.T) {
	const senders = 40 // more than a domain has copy buffers
	a, b := testbed.Pair(t)
	ctx := testbed.Context(t)
	inDomain := qp.Config{Domain: newDomain(t, a, qp.DomainConfig{})}
	stuck, _ := dial(t, a, listen(t, b, qp.Config{DirectRecv: true}), inDomain)
	client, _ := dial(t, a, listen(t, b, qp.Config{}), inDomain)
	var parked sync.WaitGroup
	parked.Add(senders)
	var sends []func() error
	for range senders {
		sends = append(sends, background(func() error { return stuck.Send(&parking{Context: ctx, parked: &parked}, make([]byte, 1000)) }))
	}
	parked.Wait()
	expect.OK(t, client.Send(ctx, make([]byte, 1000)))
	expect.OK(t, stuck.Close())
	for _, sent := range sends {
		expect.Error(t, sent(), uverbs.ErrClosed, "send: connection to")
	}
}

func TestClosingADomainEndsItsListener(t *testing.T) {
	a, b := testbed.Pair(t)
	ctx := testbed.Context(t)
	domain := newDomain(t, b, qp.DomainConfig{})
	listener := listen(t, b, qp.Config{Domain: domain})
	accepted := background(func() error { _, err := listener.Accept(ctx); return err })
	expect.OK(t, domain.Close())
	expect.Error(t, accepted(), uverbs.ErrClosed, "accept on", "domain")
	expect.OK(t, listener.Close())
	_, err := qp.Dial(ctx, listener.Addr().String(), on(a, qp.Config{}))
	expect.Error(t, err, syscall.ECONNREFUSED)
}
