package qp_test

import (
	"strconv"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestSlowReadersDoNotStarveADomain(t *testing.T) {
	const conns, window = 6, 8
	a, b := testbed.Pair(t)
	ctx := testbed.Context(t)
	domain := newDomain(t, b, qp.DomainConfig{RecvBuffers: 4, MaxMessage: 128})
	listener := listen(t, b, qp.Config{Domain: domain, RecvDepth: 2 * window})
	// Somebody in the domain has to wait, or its messages are seen only at the keep-alive tick.
	_, watcher := dial(t, a, listener, qp.Config{})
	watching := background(func() error { _, err := watcher.Recv(ctx, nil); return err })

	var servers []*qp.Conn
	for i := range conns {
		client, server := dial(t, a, listener, qp.Config{})
		for j := range window {
			expect.OK(t, client.Send(ctx, []byte(strconv.Itoa(100*i+j))))
		}
		if servers = append(servers, server); i%2 == 0 {
			expect.OK(t, client.Close())
		}
	}
	for i, server := range servers {
		for j := range window {
			wantText(t, server, strconv.Itoa(100*i+j))
		}
	}

	expect.OK(t, domain.Close())
	expect.Error(t, watching(), uverbs.ErrClosed)
	_, err := qp.Loopback(qp.Config{Domain: domain})
	expect.Error(t, err, uverbs.ErrClosed, "domain")
}

func TestRegionsOfADomainServeAllItsConnections(t *testing.T) {
	a, b := testbed.Pair(t)
	domain := newDomain(t, b, qp.DomainConfig{})
	counter := alloc(t, domain.PD(), 8, everyRight)
	listener := listen(t, b, qp.Config{Domain: domain})
	for want := range uint64(3) {
		client, server := dial(t, a, listener, qp.Config{})
		if old, err := client.FetchAdd(testbed.Context(t), counter.Remote(), 1); err != nil || old != want {
			t.Fatalf("FetchAdd = %d, %v; want %d", old, err, want)
		}
		expect.OK(t, server.Close())
	}
}
