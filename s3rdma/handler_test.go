package s3rdma_test

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/iotest"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/s3rdma"
	"github.com/pureverbs/pureverbs/uverbs"
)

// impatient gives up on a dead client soon.
var impatient = s3rdma.Config{Timeout: 400 * time.Millisecond}

func TestPutAndGet(t *testing.T) {
	r := newRig(t, s3rdma.Config{})
	for _, size := range []int{1, 4095, piece, piece + 1, 5*piece - 1} {
		data, count := testbed.Pattern(size, uint64(size)), strconv.Itoa(size)
		put := r.do(http.MethodPut, r.buffer(data).Token())
		wantReply(t, put, http.StatusOK, "200", count)
		wantBytes(t, r.store.objects["/bucket/key"], data)

		into := r.buffer(make([]byte, size+3))
		get := r.do(http.MethodGet, into.Token())
		wantReply(t, get, http.StatusOK, "200", count)
		wantBytes(t, into.Bytes(), append(data[:size:size], 0, 0, 0))
		if put.Header().Get("Etag") == "" || get.Header().Get("Etag") == "" {
			t.Errorf("the handler's headers are missing from %v or %v", put.Header(), get.Header())
		}
	}
}

func TestGetAnswers(t *testing.T) {
	r, data := newRig(t, s3rdma.Config{}), testbed.Pattern(1000, 1)
	into := r.buffer(make([]byte, 999))
	get := func(name, value string) *httptest.ResponseRecorder {
		request := r.request(http.MethodGet, into.Token().String(), nil)
		request.Header.Set(name, value)
		return r.serve(r.store, request)
	}
	wantReply(t, r.do(http.MethodGet, into.Token()), http.StatusNotFound, "", "")
	r.store.set("/bucket/key", nil)
	wantReply(t, r.do(http.MethodGet, into.Token()), http.StatusOK, "200", "0")

	r.store.set("/bucket/key", data)
	tooLarge := r.do(http.MethodGet, into.Token())
	wantReply(t, tooLarge, http.StatusOK, "501", "")
	wantBytes(t, tooLarge.Body.Bytes(), data)
	wantReply(t, get("If-None-Match", `"tag"`), http.StatusNotModified, "", "")
	wantReply(t, get("Range", "bytes=0-1,5-6"), http.StatusPartialContent, "501", "")
	wantBytes(t, into.Bytes(), make([]byte, 999))
	if r.store.requests != 5 {
		t.Errorf("the handler ran %d times for 5 requests", r.store.requests)
	}

	ranged := get("Range", "bytes=100-199")
	wantReply(t, ranged, http.StatusPartialContent, "206", "100")
	wantBytes(t, into.Bytes()[:101], append(data[100:200:200], 0))
	if got := ranged.Header().Get("Content-Range"); got != "bytes 100-199/1000" {
		t.Errorf("the range is %q", got)
	}
}

func TestGetOfUnknownLength(t *testing.T) {
	r, data := newRig(t, s3rdma.Config{}), testbed.Pattern(piece+10, 1)
	for name, send := range map[string]func(http.ResponseWriter) error{
		"Write": func(w http.ResponseWriter) error {
			_, first := w.Write(data[:7])
			flushed := http.NewResponseController(w).Flush()
			_, second := w.Write(data[7:])
			return errors.Join(first, flushed, second)
		},
		"ReadFrom": func(w http.ResponseWriter) error {
			_, err := io.Copy(w, iotest.HalfReader(bytes.NewReader(data)))
			return err
		},
	} {
		t.Log(name)
		proxy := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Add("Via", "proxy")
			if send(w) != nil {
				panic(http.ErrAbortHandler)
			}
		})
		into := r.buffer(make([]byte, len(data)))
		wantReply(t, r.serve(proxy, r.request(http.MethodGet, into.Token().String(), nil)), http.StatusOK, "200", strconv.Itoa(len(data)))
		wantBytes(t, into.Bytes(), data)

		again := r.serve(proxy, r.request(http.MethodGet, into.Slice(0, len(data)-1).Token().String(), nil))
		wantReply(t, again, http.StatusOK, "501", "")
		wantBytes(t, again.Body.Bytes(), data)
		if len(again.Header()["Via"]) != 1 {
			t.Errorf("the first try left headers behind: %v", again.Header())
		}
	}
}

func TestShortHandlersGetNoSuccess(t *testing.T) {
	r := newRig(t, s3rdma.Config{})
	token := r.buffer(make([]byte, 10)).Token().String()
	short := http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		_, _ = request.Body.Read(make([]byte, 5))
		w.Header().Set("Content-Length", "10")
		_, _ = io.WriteString(w, "12345")
	})
	wantReply(t, r.serve(short, r.request(http.MethodGet, token, nil)), http.StatusOK, "501", "")
	wantError(t, r.serve(short, r.request(http.MethodPut, token, nil)), http.StatusInternalServerError, "", "RDMATransferFailed")
	wantReply(t, r.serve(http.NotFoundHandler(), r.request(http.MethodPut, token, nil)), http.StatusNotFound, "", "")
}

func TestHandlerSeesAnOrdinaryPut(t *testing.T) {
	r := newRig(t, s3rdma.Config{})
	token := r.buffer([]byte("by RDMA")).Token().String()
	request := r.request(http.MethodPut, token, iotest.HalfReader(strings.NewReader(""))) // chunked, and empty
	request.Header.Set("X-Amz-Content-Sha256", "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855")
	wantReply(t, r.serve(http.HandlerFunc(func(w http.ResponseWriter, seen *http.Request) {
		if h := seen.Header; h.Get("Content-Length") != "7" || h.Get(s3rdma.TokenHeader) != "" || h.Get("X-Amz-Content-Sha256") != "UNSIGNED-PAYLOAD" {
			t.Errorf("the handler sees %v", h)
		}
		r.store.ServeHTTP(w, seen)
	}), request), http.StatusOK, "200", "7")

	wantReply(t, r.serve(r.store, r.request(http.MethodPut, token, strings.NewReader("a body"))), http.StatusOK, "501", "")
	wantBytes(t, r.store.objects["/bucket/key"], []byte("a body"))
}

func TestOtherRequestsAreUntouched(t *testing.T) {
	r := newRig(t, s3rdma.Config{})
	for _, request := range []*http.Request{httptest.NewRequestWithContext(r.ctx, http.MethodPut, "/", nil), r.request(http.MethodHead, "any", nil)} {
		got := r.serve(http.HandlerFunc(func(w http.ResponseWriter, seen *http.Request) {
			if _, original := w.(*httptest.ResponseRecorder); original && seen == request {
				w.WriteHeader(http.StatusTeapot)
			}
		}), request)
		wantReply(t, got, http.StatusTeapot, "", "")
	}
}

func TestMalformedToken(t *testing.T) {
	r := newRig(t, s3rdma.Config{})
	for _, method := range []string{http.MethodGet, http.MethodPut} {
		for _, token := range []string{"", "<Code>" + roceToken[6:]} {
			got := r.serve(r.store, r.request(method, token, nil))
			wantError(t, got, http.StatusBadRequest, "", "InvalidRDMAToken")
			if strings.Count(got.Body.String(), "<Code>") != 1 || r.store.requests != 0 {
				t.Errorf("the token reached the handler, or the XML of %q", got.Body)
			}
		}
	}
}

func TestDeclined(t *testing.T) {
	var reasons []error
	config := s3rdma.Config{OnError: func(_ *http.Request, err error) { reasons = append(reasons, err) }}
	r := newRig(t, config)
	token, data := r.buffer(make([]byte, 100)).Token(), testbed.Pattern(100, 1)
	check := func(token, reason string) {
		t.Helper()
		r.store.set("/bucket/key", data)
		r.store.requests, reasons = 0, nil
		wantError(t, r.serve(r.store, r.request(http.MethodPut, token, nil)), http.StatusOK, "501", "RDMANotSupported")
		get := r.serve(r.store, r.request(http.MethodGet, token, nil))
		wantReply(t, get, http.StatusOK, "501", "")
		wantBytes(t, get.Body.Bytes(), data)
		if r.store.requests != 1 || len(reasons) != 2 {
			t.Fatalf("the handler ran %d times, and the reasons are %v", r.store.requests, reasons)
		}
		expect.Text(t, reasons[0], reason)
	}
	check(hipObjectToken, "hipObject")
	empty := token
	empty.Remote.Len = 0
	check(empty.String(), "empty")
	expect.OK(t, r.server.Close())
	check(token.String(), "closed")

	config.Device, config.Allow = r.nodes[0].Device, func(_ *http.Request, offered s3rdma.Token) bool { return offered != token }
	r.server = newServer(t, config)
	check(token.String(), "Allow")

	config.Device = testbed.InProcess(t, 1)[0].Device
	r.server = newServer(t, config)
	expect.Error(t, r.server.Fallback(), uverbs.ErrUnsupported, "DC")
	check(token.String(), "DC")
}

// With one initiator, each success shows that the failure before it has been recovered from.
func TestUnreachableBuffers(t *testing.T) {
	config := impatient
	config.MaxTransfers = 1
	r, data := newRig(t, config), testbed.Pattern(piece+1, 1)
	good := r.buffer(bytes.Clone(data))
	revoked, dead := r.buffer(make([]byte, len(data))), newClient(t, s3rdma.Config{Device: r.nodes[2].Device})
	tokens := map[string]s3rdma.Token{
		"revoked key":  revoked.Token(),
		"dead client":  register(t, dead, make([]byte, len(data))).Token(),
		"wrong DC key": register(t, newClient(t, s3rdma.Config{Device: r.nodes[1].Device, DCKey: 1}), make([]byte, len(data))).Token(),
	}
	short := r.buffer(make([]byte, len(data)-1)).Token()
	short.Remote.Len++
	tokens["short buffer"] = short
	expect.OK(t, errors.Join(revoked.Close(), dead.Close()))

	for name, token := range tokens {
		t.Log(name)
		r.store.requests = 0
		wantError(t, r.do(http.MethodPut, token), http.StatusInternalServerError, "", "RDMATransferFailed")
		if r.store.requests != 0 {
			t.Error("the PUT reached the handler")
		}
		wantReply(t, r.do(http.MethodPut, good.Token()), http.StatusOK, "200", strconv.Itoa(len(data)))
		get := r.do(http.MethodGet, token)
		wantReply(t, get, http.StatusOK, "501", "")
		wantBytes(t, get.Body.Bytes(), data)
	}
}

func TestPutThatFailsHalfWayStoresNothing(t *testing.T) {
	r := newRig(t, s3rdma.Config{})
	from := r.buffer(make([]byte, 6*piece))
	got := r.serve(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		_, err := io.ReadFull(request.Body, make([]byte, 1))
		expect.OK(t, errors.Join(err, from.Close()))
		r.store.ServeHTTP(w, request)
	}), r.request(http.MethodPut, from.Token().String(), nil))
	wantError(t, got, http.StatusInternalServerError, "", "RDMATransferFailed")
	if len(r.store.objects) != 0 {
		t.Error("an object was stored")
	}
}

func TestPanicGivesTheInitiatorBack(t *testing.T) {
	r := newRig(t, s3rdma.Config{MaxTransfers: 1})
	token := r.buffer([]byte("data")).Token()
	for _, method := range []string{http.MethodGet, http.MethodPut} {
		func() {
			defer func() {
				if cause := recover(); cause != "bug" {
					t.Errorf("the panic became %v", cause)
				}
			}()
			r.serve(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
				_, _ = io.WriteString(w, "d")
				panic("bug")
			}), r.request(method, token.String(), nil))
		}()
		wantReply(t, r.do(http.MethodPut, token), http.StatusOK, "200", "4")
	}
}

func TestManyClientsShareFewResources(t *testing.T) {
	const clients, size = 12, 2*piece + 1
	r := newRig(t, s3rdma.Config{MaxTransfers: 6, BufferBytes: 2 * piece, Timeout: time.Minute})
	var group sync.WaitGroup
	for i := range clients {
		buffer := register(t, newClient(t, s3rdma.Config{Device: r.nodes[1+i%2].Device}), testbed.Pattern(size, uint64(i)))
		group.Go(func() {
			for _, method := range []string{http.MethodPut, http.MethodGet} {
				request := r.request(method, buffer.Token().String(), nil)
				request.URL.Path += strconv.Itoa(i)
				wantReply(t, r.serve(r.store, request), http.StatusOK, "200", strconv.Itoa(size))
				testbed.Check(t, buffer.Bytes(), uint64(i))
				clear(buffer.Bytes())
			}
		})
	}
	group.Wait()
}

func TestEmptySignedChunksStoreNothing(t *testing.T) {
	r := newRig(t, s3rdma.Config{})
	request := r.request(http.MethodPut, r.buffer(make([]byte, 100)).Token().String(), strings.NewReader("0\r\n\r\n"))
	request.Header.Set("X-Amz-Decoded-Content-Length", "0")
	wantError(t, r.serve(r.store, request), http.StatusOK, "501", "RDMANotSupported")
	if r.store.requests != 0 {
		t.Error("the handler has run")
	}
}
