package soak

import (
	"context"
	"encoding/binary"
	"fmt"
	"net"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/transfer"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A session of package transfer meets its server over the management network.
// It shares a segment, and notifies the server of how much of it to read. The server writes that back behind it.

const transferSegment = "round"

func transferConfig(node host) transfer.Config {
	return transfer.Config{Devices: []*uverbs.Device{node.Device}, Window: 64 << 10, Timeout: time.Minute}
}

func runBatch(ctx context.Context, b *transfer.Batch) error {
	if err := b.Submit(); err != nil {
		return err
	}
	return b.Wait(ctx)
}

func transferSession(ctx context.Context, s *session) (err error) {
	engine, err := transfer.New(transferConfig(s.clients))
	if err != nil {
		return err
	}
	defer closing(engine, &err)
	peer, err := engine.Dial(ctx, s.peer.managementAt(s.firstPort+transferService))
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		<-peer.Done()
		cancel(peer.Err())
	}()
	return s.rounds(func() (err error) {
		segment, err := engine.Register(transferSegment, make([]byte, 2*maxTransfer), uverbs.RemoteRead|uverbs.RemoteWrite)
		if err != nil {
			return err
		}
		defer closing(segment, &err)
		data, b := s.payload(segment.Bytes()[:maxTransfer]), peer.NewBatch()
		b.Notify(binary.BigEndian.AppendUint32(nil, uint32(len(data))))
		if err := runBatch(ctx, b); err != nil {
			return err
		}
		answer, err := engine.Notification(ctx)
		if err != nil {
			return context.Cause(ctx)
		}
		if len(answer.Data) > 0 {
			return fmt.Errorf("the server says: %s", answer.Data)
		}
		return s.verify("a transfer", segment.Bytes()[maxTransfer:][:len(data)], data)
	})
}

// serveTransfers returns the engine, whose Close ends the service.
func (s *server) serveTransfers(t *testing.T, port int) *transfer.Engine {
	engine, err := transfer.New(transferConfig(s.node))
	expect.OK(t, err)
	listener, err := net.Listen("tcp", s.node.managementAt(port))
	expect.OK(t, err)
	ctx := context.WithoutCancel(t.Context())
	s.running.Go(func() { _ = engine.Serve(listener) })
	s.running.Go(func() {
		for asked, err := engine.Notification(ctx); err == nil; asked, err = engine.Notification(ctx) {
			if err := echoTransfer(ctx, engine, asked); err != nil {
				b := asked.From.NewBatch()
				b.Notify(fmt.Appendf(nil, "%.1000v", err))
				_ = runBatch(ctx, b) // the client may be gone
			}
		}
	})
	return engine
}

func echoTransfer(ctx context.Context, engine *transfer.Engine, asked transfer.Notification) (err error) {
	size := int(binary.BigEndian.Uint32(asked.Data))
	remote, err := asked.From.Open(ctx, transferSegment)
	if err != nil {
		return err
	}
	buffer, err := engine.Register("", make([]byte, size), uverbs.LocalWrite)
	if err != nil {
		return err
	}
	defer closing(buffer, &err)
	read, write := asked.From.NewBatch(), asked.From.NewBatch()
	read.Read(buffer.Slice(0, size), remote.Slice(0, size))
	write.Write(remote.Slice(maxTransfer, maxTransfer+size), buffer.Slice(0, size))
	write.Notify(nil)
	if err := runBatch(ctx, read); err != nil {
		return err
	}
	return runBatch(ctx, write)
}
