//go:build kernel

package bench

import (
	"bytes"
	"context"
	"errors"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/s3rdma"
)

// An objectSide is what a server does for a GET from registered memory, once it has the token.
type objectSide struct {
	ctx    context.Context
	server *s3rdma.Server
	client *s3rdma.Client
	object []byte
	buffer *s3rdma.Buffer
	token  s3rdma.Token
	count  int
}

func newObjectSide(t testing.TB, node *testbed.Node, p *plan) side {
	s, config, size := &objectSide{ctx: t.Context(), count: p.slots}, s3rdma.Config{Device: node.Device}, p.first().size
	var err error
	s.server, err = s3rdma.NewServer(config)
	expect.OK(t, err)
	expect.OK(t, s.server.Fallback())
	region, err := s.server.PD().Alloc(size, 0)
	expect.OK(t, err)
	s.object = region.Bytes()
	for at := 0; at < size; at += 64 * kib { // filling all of it is slow to emulate
		testbed.Fill(s.object[at:][:8], uint64(at))
	}
	s.client, err = s3rdma.NewClient(config)
	expect.OK(t, err)
	s.buffer, err = s.client.Register(make([]byte, size))
	expect.OK(t, err)
	s.token = s.buffer.Token()
	return s
}

func (s *objectSide) lap() error {
	for range s.count {
		w, err := s.server.Writer(s.ctx, s.token)
		if err != nil {
			return err
		}
		_, _ = w.Write(s.object) // Close returns the same error
		if err := w.Close(); err != nil {
			return err
		}
	}
	return nil
}

func (s *objectSide) requests() int { return s.count }

func (s *objectSide) finish(t testing.TB, _ int) {
	if !bytes.Equal(s.buffer.Bytes(), s.object) {
		t.Error("the object did not arrive")
	}
	expect.OK(t, errors.Join(s.client.Close(), s.server.Close()))
}
