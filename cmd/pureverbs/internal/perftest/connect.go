package perftest

import (
	"context"
	"fmt"
	"net"
	"sync"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/rendezvous"
)

// Serve runs the test with the first client of listener, which it closes.
func (h *Host) Serve(ctx context.Context, listener net.Listener, out Output) (Report, error) {
	conn, err := rendezvous.Accept(ctx, listener)
	if err != nil {
		return Report{}, err
	}
	defer conn.Close()
	return h.Run(ctx, conn, Server, out)
}

// Dial runs the test with the server of client.
func (h *Host) Dial(ctx context.Context, client rendezvous.Client, out Output) (Report, error) {
	conn, err := h.dial(ctx, client)
	if err != nil {
		return Report{}, err
	}
	defer conn.Close()
	return h.Run(ctx, conn, Client, out)
}

// Loopback runs both ends on the one device, and returns the client's report.
func (h *Host) Loopback(ctx context.Context, out Output) (Report, error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:0")
	if err != nil {
		return Report{}, fmt.Errorf("join the two ends: %w", err)
	}
	defer listener.Close()
	client, err := h.dial(ctx, rendezvous.Client{Address: listener.Addr().String()})
	if err != nil {
		return Report{}, err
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

func (h *Host) dial(ctx context.Context, client rendezvous.Client) (net.Conn, error) {
	conn, err := client.Dial(ctx)
	if err != nil {
		return nil, fmt.Errorf("reach the server: %w; start %v there, with the same -p", err, h.options.Test)
	}
	return conn, nil
}
