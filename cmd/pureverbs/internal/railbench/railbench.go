// Package railbench measures the throughput of package transfer between two engines.
//
// The two ends talk in notifications. The client sends a version and the size of its memory, and the server
// answers once it has as much. After the run the client sends an empty one, and the server answers with its checksum.
package railbench

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"math"
	"math/rand/v2"
	"net"
	"time"

	"github.com/pureverbs/pureverbs/transfer"
	"github.com/pureverbs/pureverbs/uverbs"
)

const (
	version     = 1
	segmentName = "bench"
	maxMemory   = min(16<<30, math.MaxInt)
)

// A Load is what the client moves. Each batch has its own part of the memory.
type Load struct {
	BlockSize, Blocks, Batches int
	Duration                   time.Duration
	Read                       bool
}

// Check returns an error if the load takes no memory, or too much.
func (l Load) Check() error {
	if min(l.BlockSize, l.Blocks, l.Batches) < 1 || l.BlockSize > maxMemory/l.Blocks/l.Batches {
		return fmt.Errorf("%d batches of %d blocks of %d bytes must take from 1 to %d bytes", l.Batches, l.Blocks, l.BlockSize, maxMemory)
	}
	return nil
}

// A Report is the outcome of a run.
type Report struct {
	Operation string  `json:"operation"`
	BlockSize int     `json:"block_bytes"`
	Blocks    int     `json:"blocks"`
	Batches   int     `json:"batches_in_flight"`
	Seconds   float64 `json:"seconds"`
	Bytes     uint64  `json:"bytes"`
	Gbps      float64 `json:"gbps"`
	Rails     []Rail  `json:"rails"`
}

// A Rail is one rail's part in a run.
type Rail struct {
	Local  string  `json:"local"`
	Remote string  `json:"remote"`
	Bytes  uint64  `json:"bytes"`
	Gbps   float64 `json:"gbps"`
	Error  string  `json:"error,omitempty"` // why it is down at the end
}

// An end is one side of a run.
type end struct {
	engine *transfer.Engine
	peer   *transfer.Peer
	memory *transfer.Segment
}

// allocate fills the memory with bytes of its own, so that equal checksums prove a transfer.
func (e *end) allocate(name string, size int) (err error) {
	if e.memory, err = e.engine.Alloc(name, size, transfer.AnyNode, uverbs.RemoteRead|uverbs.RemoteWrite); err != nil {
		return err
	}
	var seed [32]byte
	binary.BigEndian.PutUint64(seed[:], rand.Uint64())
	_, err = rand.NewChaCha8(seed).Read(e.memory.Bytes())
	return err
}

func (e *end) checksum() []byte {
	return binary.BigEndian.AppendUint32(nil, crc32.ChecksumIEEE(e.memory.Bytes()))
}

func (e *end) say(ctx context.Context, data []byte) error {
	b := e.peer.NewBatch()
	b.Notify(data)
	if err := b.Submit(); err != nil {
		return err
	}
	return b.Wait(ctx)
}

func (e *end) hear(ctx context.Context) ([]byte, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		select {
		case <-e.peer.Done():
			cancel(e.peer.Err())
		case <-ctx.Done():
		}
	}()
	n, err := e.engine.Notification(ctx)
	if err != nil && ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	return n.Data, err
}

func (e *end) ask(ctx context.Context, data []byte) ([]byte, error) {
	if err := e.say(ctx, data); err != nil {
		return nil, err
	}
	return e.hear(ctx)
}

// Serve serves the one client at the other end of conn. The engine must have no other peer.
func Serve(ctx context.Context, engine *transfer.Engine, conn net.Conn) (err error) {
	e := &end{engine: engine}
	if e.peer, err = engine.Attach(ctx, conn); err != nil {
		return err
	}
	defer e.peer.Close()
	request, err := e.hear(ctx)
	if err != nil {
		return err
	}
	if len(request) != 9 || request[0] != version || binary.BigEndian.Uint64(request[1:]) > maxMemory {
		return errors.New("the client is not `pureverbs bench transfer` of this version")
	}
	if err := e.allocate(segmentName, int(binary.BigEndian.Uint64(request[1:]))); err != nil {
		return errors.Join(err, e.say(ctx, fmt.Appendf(nil, "%.1000v", err)))
	}
	if _, err := e.ask(ctx, nil); err != nil {
		return err
	}
	return e.say(ctx, e.checksum())
}

// Measure runs a load against the server at the other end of conn. The engine must have no other peer.
func Measure(ctx context.Context, engine *transfer.Engine, conn net.Conn, load Load) (report Report, err error) {
	e := &end{engine: engine}
	if e.peer, err = engine.Attach(ctx, conn); err != nil {
		return report, err
	}
	defer e.peer.Close()
	batches, err := e.prepare(ctx, load)
	if err != nil {
		return report, err
	}
	// A first round lets the other rails join, and the engine learn their rates.
	if _, err := run(ctx, batches, 0); err != nil {
		return report, err
	}
	before, start := e.peer.Rails(), time.Now()
	count, err := run(ctx, batches, load.Duration)
	if err != nil {
		return report, err
	}
	report = load.report(count, time.Since(start), before, e.peer.Rails())
	theirs, err := e.ask(ctx, nil)
	if err == nil && !bytes.Equal(theirs, e.checksum()) {
		err = errors.New("the two sides' memory differs after the run")
	}
	return report, err
}

// Loopback is Measure against a second engine, which it makes from config.
func Loopback(ctx context.Context, engine *transfer.Engine, config transfer.Config, load Load) (Report, error) {
	server, err := transfer.New(config)
	if err != nil {
		return Report{}, err
	}
	defer server.Close()
	near, far := net.Pipe()
	served := make(chan error)
	go func() { served <- Serve(ctx, server, far) }()
	report, err := Measure(ctx, engine, near, load)
	return report, cmp.Or(err, <-served)
}

func (e *end) prepare(ctx context.Context, load Load) ([]*transfer.Batch, error) {
	size := load.Batches * load.Blocks * load.BlockSize
	if err := e.allocate("", size); err != nil {
		return nil, err
	}
	refusal, err := e.ask(ctx, binary.BigEndian.AppendUint64([]byte{version}, uint64(size)))
	if err != nil {
		return nil, err
	}
	if len(refusal) > 0 {
		return nil, fmt.Errorf("the server says %q", refusal)
	}
	remote, err := e.peer.Open(ctx, segmentName)
	if err != nil {
		return nil, err
	}
	batches, pages := make([]*transfer.Batch, load.Batches), make([]int, load.Blocks)
	for i := range batches {
		for j := range pages {
			pages[j] = (i+1)*load.Blocks - 1 - j // backwards, so that none is merged
		}
		batches[i] = e.peer.NewBatch()
		if load.Read {
			batches[i].ReadPages(e.memory.Slice(0, size), pages, remote.Slice(0, size), pages, load.BlockSize)
		} else {
			batches[i].WritePages(remote.Slice(0, size), pages, e.memory.Slice(0, size), pages, load.BlockSize)
		}
	}
	return batches, nil
}

// run submits each batch, and again whenever it ends before the time is up. It returns how many have run.
func run(ctx context.Context, batches []*transfer.Batch, duration time.Duration) (count int, err error) {
	deadline := time.Now().Add(duration)
	for ended := 0; err == nil; {
		switch {
		case count-ended < len(batches) && (count < len(batches) || time.Now().Before(deadline)):
			err = batches[count%len(batches)].Submit()
			count++
		case ended < count:
			err = batches[ended%len(batches)].Wait(ctx)
			ended++
		default:
			return count, nil
		}
	}
	return 0, err
}

func (l Load) report(batches int, elapsed time.Duration, before, after []transfer.Rail) Report {
	rate := func(bytes uint64) float64 { return 8 * float64(bytes) / float64(max(elapsed, 1)) }
	r := Report{Operation: "write", BlockSize: l.BlockSize, Blocks: l.Blocks, Batches: l.Batches, Seconds: elapsed.Seconds()}
	if l.Read {
		r.Operation = "read"
	}
	r.Bytes = uint64(batches) * uint64(l.Blocks*l.BlockSize)
	r.Gbps = rate(r.Bytes)
	for _, state := range after {
		rail := Rail{Local: state.Local, Remote: state.Remote, Bytes: state.Bytes}
		for _, old := range before {
			if old.Local == state.Local && old.Remote == state.Remote {
				rail.Bytes -= old.Bytes
			}
		}
		if state.Err != nil {
			rail.Error = state.Err.Error()
		}
		rail.Gbps = rate(rail.Bytes)
		r.Rails = append(r.Rails, rail)
	}
	return r
}
