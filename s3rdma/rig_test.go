package s3rdma_test

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/s3rdma"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// piece is the size of the server's buffers, of which a transfer holds four.
const piece = 256 << 10

// A store is the least of an S3 server.
type store struct {
	mu       sync.Mutex
	objects  map[string][]byte
	requests int
}

func (s *store) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s.mu.Lock()
	s.requests++
	object, found := s.objects[r.URL.Path]
	s.mu.Unlock()
	w.Header().Set("Etag", `"tag"`)
	switch {
	case r.Method == http.MethodPut:
		data, err := io.ReadAll(r.Body)
		if err != nil || int64(len(data)) != r.ContentLength {
			http.Error(w, "incomplete body", http.StatusBadRequest)
			return
		}
		s.set(r.URL.Path, data)
	case found:
		http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(object))
	default:
		http.NotFound(w, r)
	}
}

func (s *store) set(path string, data []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.objects[path] = data
}

// A rig is a server and a client, each on its own node.
type rig struct {
	t      *testing.T
	ctx    context.Context
	nodes  []*testbed.Node // the server's, the client's, and one to spare
	store  *store
	server *s3rdma.Server
	client *s3rdma.Client
}

func newRig(t *testing.T, config s3rdma.Config) *rig {
	r := &rig{t: t, ctx: testbed.Context(t), nodes: testbed.Offering(t, uverbs.DCI, 3), store: &store{objects: map[string][]byte{}}}
	config.Device = r.nodes[0].Device
	r.server, r.client = newServer(t, config), newClient(t, s3rdma.Config{Device: r.nodes[1].Device})
	return r
}

func newServer(t *testing.T, config s3rdma.Config) *s3rdma.Server {
	server, err := s3rdma.NewServer(config)
	expect.OK(t, err)
	t.Cleanup(func() { expect.OK(t, server.Close()) })
	return server
}

func newClient(t *testing.T, config s3rdma.Config) *s3rdma.Client {
	client, err := s3rdma.NewClient(config)
	expect.OK(t, err)
	t.Cleanup(func() { expect.OK(t, client.Close()) })
	return client
}

func register(t *testing.T, client *s3rdma.Client, memory []byte) *s3rdma.Buffer {
	buffer, err := client.Register(memory)
	expect.OK(t, err)
	return buffer
}

func (r *rig) buffer(memory []byte) *s3rdma.Buffer { return register(r.t, r.client, memory) }

func (r *rig) request(method, token string, body io.Reader) *http.Request {
	request := httptest.NewRequestWithContext(r.ctx, method, "/bucket/key", body)
	request.Header.Set(s3rdma.TokenHeader, token)
	return request
}

func (r *rig) serve(next http.Handler, request *http.Request) *httptest.ResponseRecorder {
	recorder := httptest.NewRecorder()
	r.server.Handler(next).ServeHTTP(recorder, request)
	return recorder
}

// do sends a request with a token to the store.
func (r *rig) do(method string, token s3rdma.Token) *httptest.ResponseRecorder {
	return r.serve(r.store, r.request(method, token.String(), nil))
}

func wantReply(t *testing.T, got *httptest.ResponseRecorder, status int, reply, count string) {
	t.Helper()
	header := got.Result().Header
	if got.Code != status || header.Get(s3rdma.ReplyHeader) != reply || header.Get(s3rdma.BytesHeader) != count {
		t.Errorf("got status %d and %v, want status %d, reply %q and count %q", got.Code, header, status, reply, count)
	}
	if count != "" && (got.Body.Len() != 0 || header.Get("Content-Length") != "0") {
		t.Errorf("a transfer by RDMA has %v and a body of %d bytes", header, got.Body.Len())
	}
}

func wantError(t *testing.T, got *httptest.ResponseRecorder, status int, reply, code string) {
	t.Helper()
	wantReply(t, got, status, reply, "")
	if !bytes.Contains(got.Body.Bytes(), []byte("<Code>"+code+"</Code>")) || got.Header().Get("Etag") != "" {
		t.Errorf("got %v and %.200q, want the error %s", got.Header(), got.Body, code)
	}
}

func wantBytes(t *testing.T, got, want []byte) {
	t.Helper()
	if !bytes.Equal(got, want) {
		t.Errorf("got %d bytes that are not the %d wanted: %.16x", len(got), len(want), got)
	}
}
