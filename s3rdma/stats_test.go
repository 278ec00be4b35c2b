package s3rdma_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"maps"
	"net/http"
	"net/netip"
	"reflect"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/rdmatest"
	"github.com/pureverbs/pureverbs/s3rdma"
	"github.com/pureverbs/pureverbs/uverbs"
)

type causes = map[string]uint64

// wantStats ignores the memory that a server has registered so far.
func wantStats(t *testing.T, got, want s3rdma.Stats) {
	t.Helper()
	got.PinnedBytes = 0
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v,\nwant %+v", got, want)
	}
}

func (r *rig) exchange(handler http.Handler, method string, buffer *s3rdma.Buffer) {
	r.t.Helper()
	response, err := roundTrip(r.ctx, listen(r.t, handler), method, buffer)
	expect.OK(r.t, err)
	_, err = io.Copy(io.Discard, response.Body)
	expect.OK(r.t, errors.Join(err, response.Body.Close()))
}

func TestStatsCountBothSides(t *testing.T) {
	const size = piece + 1000
	before := s3rdma.TotalStats()
	r := newRig(t, s3rdma.Config{})
	handler, buffer := r.server.Handler(r.store), r.buffer(testbed.Pattern(size, 1))
	r.exchange(handler, http.MethodGet, buffer) // 404 has no data, and so is no fallback
	r.exchange(handler, http.MethodPut, buffer)
	region, err := r.server.PD().Alloc(100, 0)
	expect.OK(t, err)
	r.store.set("/bucket/key", region.Bytes())
	r.exchange(handler, http.MethodGet, buffer)
	r.exchange(handler, http.MethodGet, buffer.Slice(0, 99))

	if server, client := r.server.Stats().PinnedBytes, r.client.Stats().PinnedBytes; server < piece || client != size ||
		s3rdma.TotalStats().PinnedBytes-before.PinnedBytes != server+client {
		t.Errorf("the server has pinned %d bytes, the client %d, and the process %+v", server, client, s3rdma.TotalStats())
	}
	expect.OK(t, errors.Join(r.server.Close(), r.client.Close()))
	r.exchange(handler, http.MethodGet, buffer)
	wantStats(t, r.server.Stats(), s3rdma.Stats{
		Gets: 1, Puts: 1, BytesSent: 100, BytesReceived: size, CopiedBytes: size, ZeroCopyBytes: 100, Fallbacks: causes{"too_large": 1},
	})
	wantStats(t, r.client.Stats(), s3rdma.Stats{
		Gets: 1, Puts: 1, BytesSent: size, BytesReceived: 100, ZeroCopyBytes: size + 100, Fallbacks: causes{"declined": 1, "closed": 1},
	})
	total := s3rdma.TotalStats()
	if total.Gets-before.Gets != 2 || total.BytesSent-before.BytesSent != size+100 || total.Fallbacks["closed"]-before.Fallbacks["closed"] != 1 ||
		total.PinnedBytes != before.PinnedBytes || total.Transfers != before.Transfers {
		t.Errorf("the process had %+v,\nand now has %+v", before, total)
	}
}

func TestStatsOfReadersAndWriters(t *testing.T) {
	r := newRig(t, s3rdma.Config{})
	token := r.buffer(make([]byte, 10)).Token()
	for _, data := range []string{"fits", "does not fit"} {
		writer, err := r.server.Writer(r.ctx, token)
		expect.OK(t, err)
		_, _ = io.WriteString(writer, data) // Close returns the same error
		if running := r.server.Stats().Transfers; (running == 1) != (writer.Close() == nil) {
			t.Errorf("%d transfers run after writing %q", running, data)
		}
		_ = writer.Close() // it must not count again
	}
	unread, err := r.server.Reader(r.ctx, token)
	expect.OK(t, err)
	read, err := r.server.Reader(r.ctx, token)
	expect.OK(t, err)
	_, err = io.ReadAll(read)
	expect.OK(t, errors.Join(err, read.Close(), unread.Close()))
	token.Target += 1 << 24
	_, err = r.server.Writer(r.ctx, token)
	expect.Error(t, err, uverbs.ErrInvalid, "24 bits")
	wantStats(t, r.server.Stats(), s3rdma.Stats{Gets: 1, Puts: 1, BytesSent: 4, BytesReceived: 10, CopiedBytes: 14, Errors: causes{"too_large": 1, "invalid": 1}})
}

func TestServerFallbacksByCause(t *testing.T) {
	config := impatient
	config.Allow = func(r *http.Request, _ s3rdma.Token) bool { return r.Header.Get("Stranger") == "" }
	r := newRig(t, config)
	r.store.set("/bucket/key", []byte("data"))
	token, revoked := r.buffer(make([]byte, 10)).Token().String(), r.buffer(make([]byte, 10))
	stale := revoked.Token()
	expect.OK(t, revoked.Close())

	stranger := r.request(http.MethodGet, token, nil)
	stranger.Header.Set("Stranger", "yes")
	r.serve(r.store, stranger)
	r.serve(r.store, r.request(http.MethodGet, "nonsense", nil))
	r.serve(r.store, r.request(http.MethodPut, token, strings.NewReader("body")))
	r.serve(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}), r.request(http.MethodPut, token, nil))
	r.do(http.MethodGet, stale)
	wantStats(t, r.server.Stats(), s3rdma.Stats{
		Fallbacks: causes{"not_allowed": 1, "invalid": 1, "ineligible": 1, "handler_fault": 1, "remote_access": 1}, Errors: causes{"remote_access": 1},
	})
}

func TestClientFallbacksByCause(t *testing.T) {
	r := newRig(t, s3rdma.Config{})
	r.store.set("/bucket/key", []byte("data"))
	buffer, handler := r.buffer(make([]byte, 10)), r.server.Handler(r.store)
	r.exchange(r.store, http.MethodGet, buffer)
	r.exchange(r.store, http.MethodPut, buffer)
	r.exchange(http.NotFoundHandler(), http.MethodPut, buffer)
	r.exchange(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.Header().Set(s3rdma.ReplyHeader, "200") }), http.MethodGet, buffer)

	web := listen(t, handler)
	open, err := roundTrip(r.ctx, web, http.MethodGet, buffer)
	expect.OK(t, err)
	r.exchange(handler, http.MethodGet, buffer)
	expect.OK(t, open.Body.Close())

	shorter, err := http.NewRequestWithContext(s3rdma.WithSource(r.ctx, buffer), http.MethodPut, web.URL+"/bucket/key", bytes.NewReader(buffer.Bytes()[:5]))
	expect.OK(t, err)
	response, err := (&s3rdma.Transport{Base: web.Client().Transport}).RoundTrip(shorter)
	expect.OK(t, err)
	expect.OK(t, response.Body.Close())

	canceled, cancel := context.WithCancel(r.ctx)
	cancel()
	_, err = roundTrip(canceled, web, http.MethodGet, buffer) //nolint:bodyclose // there is none
	expect.Error(t, err, context.Canceled)
	wantStats(t, r.client.Stats(), s3rdma.Stats{
		Gets: 1, BytesReceived: 10, ZeroCopyBytes: 10, Errors: causes{"canceled": 1},
		Fallbacks: causes{"token_ignored": 2, "error_status": 1, "bad_reply": 1, "buffer_busy": 1, "ineligible": 1},
	})

	plain := newClient(t, s3rdma.Config{Device: testbed.InProcess(t, 1)[0].Device})
	expect.Error(t, plain.Fallback(), uverbs.ErrUnsupported, "DC")
	r.exchange(handler, http.MethodGet, register(t, plain, make([]byte, 10)))
	wantStats(t, plain.Stats(), s3rdma.Stats{Fallbacks: causes{"unsupported": 1}})
}

func TestWaitingForATurnIsAStall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fabric := rdmatest.NewFabric(t)
		server := newServer(t, s3rdma.Config{Device: fabric.NewDCDevice(netip.MustParseAddr("10.0.0.1")), MaxTransfers: 1, Timeout: 3 * time.Second})
		token := register(t, newClient(t, s3rdma.Config{Device: fabric.NewDCDevice(netip.MustParseAddr("10.0.0.2"))}), []byte("data")).Token()
		first, err := server.Writer(t.Context(), token)
		expect.OK(t, err)
		defer first.Close()
		_, err = server.Writer(t.Context(), token)
		expect.Error(t, err, uverbs.ErrQueueFull, "raise MaxTransfers")
		if got := server.Stats(); got.QueueStall != 3*time.Second || got.Transfers != 1 || !maps.Equal(got.Errors, causes{"queue_full": 1}) {
			t.Errorf("got %+v", got)
		}
	})
}
