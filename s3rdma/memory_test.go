package s3rdma_test

import (
	"errors"
	"fmt"
	"io"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/s3rdma"
	"github.com/pureverbs/pureverbs/uverbs"
)

// serverMemory has each client get and put an object at once, through plain memory. It returns the bytes of heap that the
// server keeps afterwards. The pool never shrinks, so that includes the most buffers that were ever in use.
func serverMemory(t testing.TB, clients, size int) int64 {
	nodes := testbed.Offering(t, uverbs.DCI, 2)
	tokens := newTokens(t, nodes[1].Device, clients, size)
	heap := func() int64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.GC() // which empties the pools of the runtime
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	before := heap()
	server, err := s3rdma.NewServer(s3rdma.Config{Device: nodes[0].Device, MaxTransfers: 16, Timeout: 10 * time.Minute})
	expect.OK(t, err)
	defer server.Close()
	var group sync.WaitGroup
	for _, token := range tokens {
		group.Go(func() {
			if err := errors.Join(getAll(t, server, token), putAll(t, server, token)); err != nil {
				t.Error(err)
			}
		})
	}
	group.Wait()
	return heap() - before
}

// newTokens returns those of so many clients, each with its own target. They share
// all else, since a thousand of everything take minutes to make on the model.
func newTokens(t testing.TB, device *uverbs.Device, clients, size int) []s3rdma.Token {
	pd, err := device.NewPD()
	expect.OK(t, err)
	region, err := pd.Alloc(size, uverbs.RemoteRead|uverbs.RemoteWrite)
	expect.OK(t, err)
	config := uverbs.QPConfig{Transport: uverbs.DCT, Target: uverbs.TargetConfig{Key: 0xffeeddcc}}
	config.RecvCQ, err = device.NewCQ(uverbs.CQConfig{})
	expect.OK(t, err)
	config.SRQ, err = pd.NewSRQ(uverbs.SRQConfig{})
	expect.OK(t, err)
	tokens := make([]s3rdma.Token, clients)
	for i := range tokens {
		target, err := pd.NewQP(config)
		expect.OK(t, err)
		at := target.Endpoint()
		tokens[i] = s3rdma.Token{Remote: region.Remote(), Target: at.QPN, GID: at.GID, LID: at.LID}
	}
	return tokens
}

// untouched stands for a file, without the cost of filling what is read.
type untouched struct{}

func (untouched) Read(p []byte) (int, error) { return len(p), nil }

func getAll(t testing.TB, server *s3rdma.Server, token s3rdma.Token) error {
	w, err := server.Writer(t.Context(), token)
	if err != nil {
		return err
	}
	_, err = io.CopyN(w, untouched{}, int64(token.Remote.Len))
	return errors.Join(err, w.Close())
}

func putAll(t testing.TB, server *s3rdma.Server, token s3rdma.Token) error {
	r, err := server.Reader(t.Context(), token)
	if err != nil {
		return err
	}
	_, err = io.CopyN(io.Discard, r, int64(token.Remote.Len))
	return errors.Join(err, r.Close())
}

func TestMemoryIsBounded(t *testing.T) {
	if testbed.Real() {
		t.Skip("BenchmarkServerMemory measures this on a real device")
	}
	for _, test := range []struct {
		clients, size int
		most          int64
	}{{1, 16 << 20, 2 << 20}, {100, 1 << 20, 12 << 20}} {
		if kept := serverMemory(t, test.clients, test.size); kept > test.most {
			t.Errorf("%d clients with %d bytes each cost the server %d bytes", test.clients, test.size, kept)
		}
	}
}

func BenchmarkServerMemory(b *testing.B) {
	for _, load := range []struct{ clients, kibibytes int }{{1, 64 << 10}, {1, 640 << 10}, {100, 256}, {1000, 256}} {
		b.Run(fmt.Sprintf("%d×%dKiB", load.clients, load.kibibytes), func(b *testing.B) {
			var kept int64
			for b.Loop() {
				kept = serverMemory(b, load.clients, load.kibibytes<<10)
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(float64(kept)/(1<<20), "MiB")
		})
	}
}
