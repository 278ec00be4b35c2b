package main

import (
	"bytes"
	"crypto/rand"
	"errors"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/pureverbs/pureverbs/rdmatest"
	"github.com/pureverbs/pureverbs/s3rdma"
)

func newFiles(t *testing.T) files {
	root, err := os.OpenRoot(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { root.Close() })
	return files{root}
}

func TestPutAndGet(t *testing.T) {
	fabric := rdmatest.NewFabric(t)
	rdma, err := s3rdma.NewServer(s3rdma.Config{Device: fabric.NewDCDevice(netip.MustParseAddr("10.0.0.1"))})
	if err != nil {
		t.Fatal(err)
	}
	defer rdma.Close()
	server := httptest.NewServer(rdma.Handler(newFiles(t)))
	defer server.Close()
	defer log.SetOutput(os.Stderr)
	withDC := s3rdma.Config{Device: fabric.NewDCDevice(netip.MustParseAddr("10.0.0.2"))}
	for _, test := range []struct {
		config s3rdma.Config
		size   int
		report string
	}{
		{withDC, rangeSize + 1, "4194305 bytes, 4194305 of them by RDMA"},
		{withDC, 0, "0 bytes, 0 of them by RDMA"},
		{s3rdma.Config{Device: fabric.NewDevice(netip.MustParseAddr("10.0.0.3"))}, 100, "100 bytes, 0 of them by RDMA"},
	} {
		var output strings.Builder
		log.SetOutput(&output)
		url, from, to, data := server.URL+"/bucket/a/key", filepath.Join(t.TempDir(), "from"), filepath.Join(t.TempDir(), "to"), make([]byte, test.size)
		rand.Read(data)
		err := errors.Join(os.WriteFile(from, data, 0o600), put(t.Context(), test.config, url, from), get(t.Context(), test.config, url, to))
		got, _ := os.ReadFile(to)
		if err != nil || !bytes.Equal(got, data) || strings.Count(output.String(), test.report) != 2 {
			t.Errorf("%d bytes came back as %d, with %v and %q", len(data), len(got), err, &output)
		}
	}
}

func TestRefusalsLeaveNoFile(t *testing.T) {
	f := newFiles(t)
	for _, test := range []struct {
		method, target string
		body           io.Reader
		status         int
	}{
		{http.MethodPut, "/bucket/../../outside", nil, http.StatusBadRequest},
		{http.MethodPut, "/bucket", nil, http.StatusBadRequest},
		{http.MethodPut, "/bucket/key?partNumber=1&uploadId=1", nil, http.StatusNotImplemented},
		{http.MethodPut, "/bucket/key", iotest.TimeoutReader(strings.NewReader("half")), http.StatusInternalServerError},
		{http.MethodGet, "/bucket/key", nil, http.StatusNotFound},
	} {
		got := httptest.NewRecorder()
		f.ServeHTTP(got, httptest.NewRequestWithContext(t.Context(), test.method, test.target, test.body))
		if left, err := os.ReadDir(f.root.Name()); got.Code != test.status || len(left) > 0 || err != nil {
			t.Errorf("%s %s: status %d, leaving %v (%v)", test.method, test.target, got.Code, left, err)
		}
	}
}
