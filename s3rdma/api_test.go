package s3rdma_test

import (
	"io"
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/s3rdma"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestTheZeroConfigWorksOnAnyHost(t *testing.T) {
	r := &rig{t: t, ctx: testbed.Context(t), store: &store{objects: map[string][]byte{}}}
	r.server, r.client = newServer(t, s3rdma.Config{}), newClient(t, s3rdma.Config{})
	r.exchange(r.server.Handler(r.store), http.MethodPut, r.buffer(testbed.Pattern(1000, 1)))
	wantBytes(t, r.store.objects["/bucket/key"], testbed.Pattern(1000, 1))

	devices, err := uverbs.Devices()
	expect.OK(t, err)
	if slices.ContainsFunc(devices, func(d uverbs.DeviceInfo) bool { return d.Driver == "mlx5" && d.Active && d.Err == nil }) {
		expect.OK(t, r.server.Fallback())
		if r.server.Stats().Puts != 1 {
			t.Errorf("the host has a ConnectX, and the server counts %+v", r.server.Stats())
		}
		return
	}
	expect.Error(t, r.server.Fallback(), uverbs.ErrNoDevice)
	expect.Error(t, r.client.Fallback(), uverbs.ErrNoDevice)
	_, err = r.server.Reader(r.ctx, s3rdma.Token{})
	expect.Error(t, err, uverbs.ErrNoDevice)
	if r.server.PD() != nil || r.client.Stats().Fallbacks["no_device"] != 1 {
		t.Errorf("without a device, the server has the PD %v and the client counts %+v", r.server.PD(), r.client.Stats())
	}
}

func TestSlicesShareTheirBuffer(t *testing.T) {
	r := newRig(t, s3rdma.Config{})
	whole := r.buffer([]byte("0123456789"))
	part := whole.Slice(2, 8).Slice(1, 4)
	reader, err := r.server.Reader(r.ctx, part.Token())
	expect.OK(t, err)
	defer reader.Close()
	got, err := io.ReadAll(reader)
	expect.OK(t, err)
	wantBytes(t, got, []byte("345"))
	wantBytes(t, part.Bytes(), got)
	if token := whole.Slice(4, 4).Token(); token != (s3rdma.Token{}) {
		t.Errorf("an empty slice has the token %v", token)
	}
	expect.OK(t, part.Close())
	if token := whole.Token(); token != (s3rdma.Token{}) {
		t.Errorf("the buffer of a closed slice has the token %v", token)
	}
	defer func() {
		if recover() == nil {
			t.Error("a slice reaches past its parent")
		}
	}()
	part.Slice(0, 4)
}

// A flush must not send the status of a response whose data may still fall back.
func TestHandlerCanUseAResponseController(t *testing.T) {
	r := newRig(t, s3rdma.Config{})
	web := listen(t, r.server.Handler(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		controller := http.NewResponseController(w)
		if err := controller.SetWriteDeadline(time.Now().Add(time.Hour)); err != nil {
			t.Error(err)
		}
		_, _ = io.WriteString(w, "first ") // the test checks what arrives
		if err := controller.Flush(); err != nil {
			t.Error(err)
		}
		_, _ = io.WriteString(w, "second")
	})))
	for size, reply := range map[int]string{12: "200", 11: "501"} {
		response, err := roundTrip(r.ctx, web, http.MethodGet, r.buffer(make([]byte, size)))
		expect.OK(t, err)
		got, err := io.ReadAll(response.Body)
		expect.OK(t, response.Body.Close())
		if string(got) != "first second" || err != nil || response.Header.Get(s3rdma.ReplyHeader) != reply {
			t.Errorf("into %d bytes: got %q, %v and %v", size, got, err, response.Header)
		}
	}
}
