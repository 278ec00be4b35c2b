package s3rdma_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/s3rdma"
	"github.com/pureverbs/pureverbs/uverbs"
)

func listen(t *testing.T, handler http.Handler) *httptest.Server {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server
}

func roundTrip(ctx context.Context, server *httptest.Server, method string, buffer *s3rdma.Buffer) (*http.Response, error) {
	var body io.Reader
	if method == http.MethodPut {
		body = bytes.NewReader(buffer.Bytes())
	}
	request, err := http.NewRequestWithContext(s3rdma.WithSource(s3rdma.WithDestination(ctx, buffer), buffer), method, server.URL+"/bucket/key", body)
	if err != nil {
		return nil, err
	}
	return (&s3rdma.Transport{Base: server.Client().Transport}).RoundTrip(request)
}

func TestTransportMovesTheDataWhateverTheServerDoes(t *testing.T) {
	r := newRig(t, s3rdma.Config{})
	answering := func(status int, reply, count string) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
			if request.Header.Get(s3rdma.TokenHeader) == "" {
				r.store.ServeHTTP(w, request)
				return
			}
			w.Header().Set(s3rdma.ReplyHeader, reply)
			w.Header().Set(s3rdma.BytesHeader, count)
			w.WriteHeader(status)
		})
	}
	noDC := testbed.InProcess(t, 1)[0].Device
	for name, test := range map[string]struct {
		handler http.Handler
		client  *s3rdma.Client
		byRDMA  bool
	}{
		"RDMA":              {r.server.Handler(r.store), r.client, true},
		"client without DC": {r.server.Handler(r.store), newClient(t, s3rdma.Config{Device: noDC}), false},
		"wrong DC key":      {r.server.Handler(r.store), newClient(t, s3rdma.Config{Device: r.nodes[1].Device, DCKey: 1}), false},
		"server without DC": {newServer(t, s3rdma.Config{Device: noDC}).Handler(r.store), r.client, false},
		"token ignored":     {r.store, r.client, false},
		"token refused":     {answering(http.StatusBadRequest, "", ""), r.client, false},
		"gateway timeout":   {answering(http.StatusGatewayTimeout, "", ""), r.client, false},
		"impossible count":  {answering(http.StatusOK, "200", "1001"), r.client, false},
		"range is missing":  {answering(http.StatusPartialContent, "206", "5"), r.client, false},
	} {
		t.Log(name)
		clear(r.store.objects)
		server, buffer := listen(t, test.handler), register(t, test.client, testbed.Pattern(1000, 1))
		for _, method := range []string{http.MethodPut, http.MethodGet} {
			response, err := roundTrip(r.ctx, server, method, buffer)
			expect.OK(t, err)
			if method == http.MethodGet {
				_, err = io.ReadFull(response.Body, buffer.Bytes()[:response.ContentLength])
			}
			expect.OK(t, errors.Join(err, response.Body.Close()))
			if response.StatusCode != http.StatusOK || (response.Header.Get(s3rdma.ReplyHeader) == "200") != test.byRDMA {
				t.Errorf("%s: got %s and %v", method, response.Status, response.Header)
			}
			testbed.Check(t, buffer.Bytes(), 1)
			clear(buffer.Bytes())
		}
	}
}

func TestSecondGetLeavesABusyBufferAlone(t *testing.T) {
	r := newRig(t, s3rdma.Config{})
	server, buffer := listen(t, r.server.Handler(r.store)), r.buffer(make([]byte, 10))
	var responses []*http.Response
	objects := []string{"first", "second"}
	for _, object := range objects {
		r.store.set("/bucket/key", []byte(object))
		response, err := roundTrip(r.ctx, server, http.MethodGet, buffer) //nolint:bodyclose // below
		expect.OK(t, err)
		responses = append(responses, response) //nolint:bodyclose // likewise
	}
	for i, response := range responses {
		got, err := io.ReadAll(response.Body)
		expect.OK(t, errors.Join(err, response.Body.Close()))
		wantBytes(t, got, []byte(objects[i]))
	}
}

func TestAbandonedRequestRevokesItsToken(t *testing.T) {
	r := newRig(t, s3rdma.Config{})
	buffer := r.buffer(make([]byte, 10))
	old := buffer.Token()
	ctx, cancel := context.WithCancel(r.ctx)
	_, err := roundTrip(ctx, listen(t, http.HandlerFunc(func(_ http.ResponseWriter, request *http.Request) { //nolint:bodyclose // there is none
		cancel()
		<-request.Context().Done()
	})), http.MethodGet, buffer)
	expect.Error(t, err, context.Canceled)

	r.store.set("/bucket/key", []byte("late"))
	wantReply(t, r.do(http.MethodGet, old), http.StatusOK, "501", "")
	wantBytes(t, buffer.Bytes(), make([]byte, 10))
	wantReply(t, r.do(http.MethodGet, buffer.Token()), http.StatusOK, "200", "4")

	expect.OK(t, r.client.Close())
	_, err = r.client.Register(make([]byte, 1))
	expect.Error(t, err, uverbs.ErrClosed)
}

// An SDK asks for the bucket's location with the context of an upload.
func TestOnlyAGetOfAnObjectWritesToItsDestination(t *testing.T) {
	r, data := newRig(t, s3rdma.Config{}), testbed.Pattern(100, 1)
	web := httptest.NewServer(r.server.Handler(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		fmt.Fprint(w, "encoding ", request.Header.Get("Accept-Encoding"))
	})))
	defer web.Close()
	buffer, client := r.buffer(data), http.Client{Transport: &s3rdma.Transport{Base: web.Client().Transport}}
	get := func(ctx context.Context, path string) (reply, body string) {
		request, err := http.NewRequestWithContext(ctx, http.MethodGet, web.URL+path, nil)
		expect.OK(t, err)
		response, err := client.Do(request)
		expect.OK(t, err)
		defer response.Body.Close()
		all, err := io.ReadAll(response.Body)
		expect.OK(t, err)
		return response.Header.Get(s3rdma.ReplyHeader) + " " + response.Header.Get("Vary"), string(all)
	}
	get(s3rdma.WithSource(r.ctx, buffer), "/bucket/key")
	get(s3rdma.WithDestination(r.ctx, buffer), "/bucket/?location=")
	testbed.Check(t, data, 1)
	if reply, body := get(s3rdma.WithDestination(r.ctx, buffer), "/bucket/key?versionId=1"); reply != "200 "+s3rdma.TokenHeader || body != "encoding identity" {
		t.Errorf("the object came with %q, and is %q", reply, body)
	}
}

func TestClosedClientHasNoTokens(t *testing.T) {
	r := newRig(t, s3rdma.Config{})
	buffer := r.buffer(make([]byte, 100))
	expect.OK(t, r.client.Close())
	if token := buffer.Token(); token != (s3rdma.Token{}) {
		t.Errorf("got %v", token)
	}
}
