//go:build kernel

package sockets

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/socket"
)

func TestCurlAndRDMAShareAPort(t *testing.T) {
	if testing.Short() {
		t.Skip("curl takes seconds to start")
	}
	t.Parallel()
	type transportKey struct{}
	a, b := testbed.Pair(t)
	listener := listen(t, b, "auto")
	server := &http.Server{
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			return context.WithValue(ctx, transportKey{}, conn.(*socket.Conn).Transport())
		},
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.Context().Value(transportKey{})) }),
	}
	go server.Serve(listener) //nolint:errcheck // Close ends it
	defer server.Close()

	url := "http://" + listener.Addr().String()
	if got := run(t, "curl -sS --noproxy * --max-time 60 "+url); got != "tcp" {
		t.Errorf("curl got %q", got)
	}
	dialer := socket.Dialer{Device: a.Device, FallbackDelay: time.Minute}
	client := http.Client{Transport: &http.Transport{DialContext: func(ctx context.Context, _, addr string) (net.Conn, error) {
		return dialer.DialContext(ctx, "auto", addr)
	}}}
	defer client.CloseIdleConnections()
	response, err := client.Get(url)
	expect.OK(t, err)
	defer response.Body.Close()
	if got, err := io.ReadAll(response.Body); string(got) != "rdma" {
		t.Errorf("our client got %q and %v", got, err)
	}
}
