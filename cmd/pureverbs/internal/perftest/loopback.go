package perftest

import (
	"context"
	"fmt"
	"net"
	"sync"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/rendezvous"
)

// Loopback runs both ends on the one device, and returns the client's report.
func (h *Host) Loopback(ctx context.Context, out Output) (Report, error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:0")
	if err != nil {
		return Report{}, fmt.Errorf("join the two ends: %w", err)
	}
	defer listener.Close()
	client, err := rendezvous.Client{Address: listener.Addr().String()}.Dial(ctx)
	if err != nil {
		return Report{}, fmt.Errorf("join the two ends: %w", err)
	}
	defer client.Close()
	server, err := rendezvous.Accept(ctx, listener)
	if err != nil {
		return Report{}, err
	}
	defer server.Close()

	// The end that fails first knows why; the other would only see it leave.
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	var serving sync.WaitGroup
	serving.Go(func() {
		if _, err := h.Run(ctx, server, Server, Output{}); err != nil {
			fail(err)
		}
	})
	report, err := h.Run(ctx, client, Client, out)
	if err != nil {
		fail(err)
	}
	serving.Wait()
	return report, context.Cause(ctx)
}
