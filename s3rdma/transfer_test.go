package s3rdma_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/netip"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/rdmatest"
	"github.com/pureverbs/pureverbs/s3rdma"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestReaderIsAReader(t *testing.T) {
	r, data := newRig(t, s3rdma.Config{}), testbed.Pattern(1000, 1)
	reader, err := r.server.Reader(r.ctx, r.buffer(data).Token())
	expect.OK(t, err)
	expect.OK(t, errors.Join(iotest.TestReader(reader, data), reader.Close()))
}

// The registered part is longer than the send queue.
func TestPlainAndRegisteredMemoryMix(t *testing.T) {
	const edge, size = 100, 34 * piece
	r := newRig(t, s3rdma.Config{})
	remote := r.buffer(make([]byte, size))
	region, err := r.server.PD().Alloc(size-2*edge, uverbs.LocalWrite)
	expect.OK(t, err)
	parts, data := [][]byte{make([]byte, edge), region.Bytes(), make([]byte, edge)}, testbed.Pattern(size, 1)

	writer, err := r.server.Writer(r.ctx, remote.Token())
	expect.OK(t, err)
	rest := data
	for _, part := range parts {
		rest = rest[copy(part, rest):]
		_, err := writer.Write(part)
		expect.OK(t, err)
		clear(part)
	}
	expect.OK(t, writer.Close())
	wantBytes(t, remote.Bytes(), data)

	reader, err := r.server.Reader(r.ctx, remote.Token())
	expect.OK(t, err)
	defer reader.Close()
	for _, part := range parts {
		_, err := io.ReadFull(reader, part)
		expect.OK(t, err)
	}
	wantBytes(t, bytes.Join(parts, nil), data)
}

// One Read of a copy yields at most a piece.
func TestRegisteredMemoryIsNotCopied(t *testing.T) {
	r := newRig(t, s3rdma.Config{})
	region, err := r.server.PD().Alloc(3*piece, uverbs.LocalWrite)
	expect.OK(t, err)
	remote := r.buffer(testbed.Pattern(2*piece, 1))
	reader, err := r.server.Reader(r.ctx, remote.Token())
	expect.OK(t, err)
	defer reader.Close()
	if n, err := reader.Read(region.Bytes()); n != 2*piece || err != nil {
		t.Fatalf("one Read gave %d bytes and %v", n, err)
	}
	testbed.Check(t, region.Bytes()[:2*piece], 1)

	// A copy this small would wait in the writer for more.
	writer, err := r.server.Writer(r.ctx, remote.Token())
	expect.OK(t, err)
	defer writer.Close()
	testbed.Fill(region.Bytes(), 2)
	_, err = io.CopyN(writer, bytes.NewReader(region.Bytes()), 100)
	expect.OK(t, err)
	wantBytes(t, remote.Bytes()[:101], append(testbed.Pattern(100, 2), testbed.Pattern(101, 1)[100]))
}

func TestTransferEndings(t *testing.T) {
	r := newRig(t, s3rdma.Config{})
	token := r.buffer(make([]byte, 10)).Token()
	for want, end := range map[error]func(context.CancelFunc, io.Writer){
		context.Canceled:  func(cancel context.CancelFunc, _ io.Writer) { cancel() },
		uverbs.ErrInvalid: func(_ context.CancelFunc, w io.Writer) { _, _ = w.Write(make([]byte, 10)) },
	} {
		ctx, cancel := context.WithCancel(r.ctx)
		writer, err := r.server.Writer(ctx, token)
		expect.OK(t, err)
		_, err = writer.Write([]byte{1})
		expect.OK(t, err)
		end(cancel, writer)
		_, err = writer.Write([]byte{2})
		expect.Error(t, err, want)
		expect.Error(t, writer.Close(), want)
		cancel()
	}
	reader, err := r.server.Reader(r.ctx, token)
	expect.OK(t, err)
	defer reader.Close()
	expect.OK(t, r.server.Close())
	_, err = reader.Read(make([]byte, 1))
	expect.Error(t, err, uverbs.ErrClosed)
}

func TestDeadHostDelaysNobodyElse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fabric := rdmatest.NewFabric(t)
		here, dead := netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("10.0.0.2")
		server := newServer(t, s3rdma.Config{Device: fabric.NewDCDevice(here), MaxTransfers: 4})
		tokenAt := func(addr netip.Addr) s3rdma.Token {
			return register(t, newClient(t, s3rdma.Config{Device: fabric.NewDCDevice(addr)}), []byte("data")).Token()
		}
		lost, good := tokenAt(dead), tokenAt(dead.Next())
		fabric.Partition(here, dead)
		const requests = 8
		failures := make(chan error, requests)
		for range requests {
			go func() {
				_, err := server.Reader(t.Context(), lost)
				failures <- err
			}()
		}
		time.Sleep(time.Second)

		start := time.Now()
		reader, err := server.Reader(t.Context(), good)
		expect.OK(t, err)
		expect.OK(t, errors.Join(iotest.TestReader(reader, []byte("data")), reader.Close()))
		if waited := time.Since(start); waited > 100*time.Millisecond {
			t.Errorf("a healthy client waited %v", waited)
		}
		for range requests {
			expect.Text(t, <-failures, "10.0.0.2")
		}
	})
}

func TestBadConfig(t *testing.T) {
	for _, config := range []s3rdma.Config{{MaxTransfers: -1}, {MTU: 100}} {
		_, err := s3rdma.NewServer(config)
		expect.Error(t, err, uverbs.ErrInvalid)
		_, err = s3rdma.NewClient(config)
		expect.Error(t, err, uverbs.ErrInvalid)
	}
}
