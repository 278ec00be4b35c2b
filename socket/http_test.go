package socket_test

import (
	"bytes"
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/socket"
)

// A settled connection is closed by the end of the test, although net/http may close it in a goroutine of its own.
type settled struct {
	*socket.Conn
	closing func() error
}

func (s settled) Close() error { return s.closing() }

func settle(t *testing.T, conn net.Conn, err error) (net.Conn, error) {
	if err != nil {
		return nil, err
	}
	s := &settled{conn.(*socket.Conn), sync.OnceValue(conn.Close)}
	t.Cleanup(func() { s.Close() })
	return s, nil
}

type settlingListener struct {
	net.Listener
	t *testing.T
}

func (l settlingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	return settle(l.t, conn, err)
}

func TestHTTP(t *testing.T) {
	for name, protocol := range map[string]string{"keep-alive": "HTTP/1.1", "h2-over-tls": "HTTP/2.0"} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, "rdma", 0)
			echo := func(w http.ResponseWriter, request *http.Request) {
				body, err := io.ReadAll(request.Body)
				if err == nil {
					_, err = io.Copy(w, bytes.NewReader(body))
				}
				if err != nil {
					t.Error(err)
				}
			}
			server := &httptest.Server{Listener: settlingListener{r.listener, t}, Config: &http.Server{Handler: http.HandlerFunc(echo)}, EnableHTTP2: protocol == "HTTP/2.0"}
			if server.EnableHTTP2 {
				server.StartTLS()
			} else {
				server.Start()
			}
			defer server.Close()

			var dials atomic.Int32
			transport := server.Client().Transport.(*http.Transport)
			transport.MaxConnsPerHost = 1
			transport.DialContext = func(ctx context.Context, _, addr string) (net.Conn, error) {
				conn, err := r.dialer.DialContext(ctx, "rdma", addr)
				if err == nil && conn.(*socket.Conn).Transport() == "rdma" {
					dials.Add(1)
				}
				return settle(t, conn, err)
			}
			if server.EnableHTTP2 {
				transport.TLSClientConfig.ServerName = "example.com" // the name in httptest's certificate
			}
			for _, size := range []int{0, 10, 300_000, 5000, 1} {
				response, err := server.Client().Post(server.URL, "application/octet-stream", bytes.NewReader(testbed.Pattern(size, 6)))
				expect.OK(t, err)
				checkRest(t, response.Body, size, 6)
				expect.OK(t, response.Body.Close())
				if response.Proto != protocol {
					t.Errorf("spoke %s, want %s", response.Proto, protocol)
				}
			}
			if dials.Load() != 1 {
				t.Errorf("made %d RDMA connections, want one for all requests", dials.Load())
			}
		})
	}
}
