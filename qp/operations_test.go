package qp_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"runtime/trace"
	"slices"
	"sync"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// memoryKinds returns, by name, ways to get a buffer for conn's operations.
func memoryKinds(t *testing.T, conn *qp.Conn, most int) map[string]func(size int) []byte {
	region := alloc(t, conn.PD(), most+1, uverbs.LocalWrite)
	return map[string]func(int) []byte{
		"plain":      func(size int) []byte { return make([]byte, size) },
		"registered": func(size int) []byte { return region.Bytes()[1 : 1+size] },
	}
}

func TestMessages(t *testing.T) {
	const most = 100_000
	for _, direct := range []bool{false, true} {
		client, server := pair(t, qp.Config{}, qp.Config{MaxMessage: most, DirectRecv: direct})
		targets := memoryKinds(t, server, most)
		for kind, source := range memoryKinds(t, client, most) {
			t.Run(fmt.Sprintf("%s,direct=%v", kind, direct), func(t *testing.T) {
				ctx := testbed.Context(t)
				for i, size := range []int{0, 1, 64, 65, 256, 257, 32 << 10, 32<<10 + 1, most} {
					out, in, withImm := source(size), targets[kind](most), i%2 == 1
					testbed.Fill(out, uint64(size))
					sent := background(func() error {
						if withImm {
							return client.SendImm(ctx, out, 0xa1b2c3d4)
						}
						return client.Send(ctx, out)
					})
					message, err := server.Recv(ctx, in)
					expect.OK(t, err)
					expect.OK(t, sent())
					if message.Len != size || message.HasImm != withImm || withImm && message.Imm != 0xa1b2c3d4 || message.IsWrite {
						t.Fatalf("%d bytes arrived as %+v", size, message)
					}
					testbed.Check(t, in[:size], uint64(size))
				}
			})
		}
	}
}

func TestWritesAndReadsOfAnyLength(t *testing.T) {
	const most = 600_001
	client, server := pair(t, qp.Config{}, qp.Config{})
	region := alloc(t, server.PD(), most+8, everyRight)
	remote := region.Remote().Slice(3, 3+most)
	for kind, buffer := range memoryKinds(t, client, most) {
		t.Run(kind, func(t *testing.T) {
			ctx := testbed.Context(t)
			for _, size := range []int{0, 1, 88, 89, 257, 32 << 10, 32<<10 + 1, most} {
				clear(region.Bytes())
				p := buffer(size)
				testbed.Fill(p, uint64(size))
				expect.OK(t, client.WriteImm(ctx, remote, p, uint32(size)))
				if message, err := server.Recv(ctx, nil); err != nil || message != (qp.Message{Imm: uint32(size), HasImm: true, IsWrite: true}) {
					t.Fatalf("the notice of %d bytes is %+v, %v", size, message, err)
				}
				if want := slices.Concat(make([]byte, 3), p, make([]byte, most+5-size)); !bytes.Equal(region.Bytes(), want) {
					t.Fatalf("a write of %d bytes left the wrong content", size)
				}
				testbed.Fill(p, 7)
				expect.OK(t, client.Write(ctx, remote, p))
				clear(p)
				expect.OK(t, client.Read(ctx, remote, p))
				testbed.Check(t, p, 7)
			}
		})
	}
}

// The engine's control messages are empty writes with certain immediates. A program may use those too.
func TestEveryImmediateArrives(t *testing.T) {
	for _, direct := range []bool{false, true} {
		client, server := pair(t, qp.Config{SendDepth: 2}, qp.Config{DirectRecv: direct})
		ctx := testbed.Context(t)
		for kind := range uint32(6) {
			imm := 0xf1a00001 | kind<<16
			sent := background(func() error { return client.WriteImm(ctx, work.Remote{}, nil, imm) })
			if message, err := server.Recv(ctx, nil); err != nil || message.Imm != imm {
				t.Fatalf("immediate %#x arrived as %+v, %v", imm, message, err)
			}
			expect.OK(t, sent())
		}
	}
}

func TestDoRunsInOrderBeyondTheQueueDepth(t *testing.T) {
	client, server := pair(t, qp.Config{SendDepth: 8}, qp.Config{})
	ctx := testbed.Context(t)
	const count = 50
	word, olds := alloc(t, server.PD(), 8, everyRight), alloc(t, client.PD(), 8*count, uverbs.LocalWrite)
	requests := make([]work.Send, count)
	for i := range requests {
		requests[i] = work.Send{Op: work.OpFetchAdd, Add: 1, Remote: word.Remote(), Local: []work.SGE{olds.Slice(8*i, 8*i+8)}}
	}
	malformed := append(slices.Clone(requests[:2]), work.Send{Op: work.OpRead, Local: requests[0].Local})
	expect.Error(t, client.Do(ctx, malformed...), uverbs.ErrInvalid, "request 2", "no Remote")

	expect.OK(t, client.Do(ctx, requests...))
	for i := range count {
		if old := binary.NativeEndian.Uint64(olds.Bytes()[8*i:]); old != uint64(i) {
			t.Fatalf("request %d found %d", i, old)
		}
	}
}

func TestRefusalsLeaveTheConnectionWhole(t *testing.T) {
	client, server := pair(t, qp.Config{}, qp.Config{MaxMessage: 1000})
	ctx := testbed.Context(t)
	remote := alloc(t, server.PD(), 200, everyRight).Remote()
	for _, buffer := range memoryKinds(t, client, 1001) {
		expect.Error(t, client.Send(ctx, buffer(1001)), uverbs.ErrInvalid, "1001", "1000")
		expect.Error(t, client.Write(ctx, remote, buffer(201)), uverbs.ErrInvalid, "201", "200")
		expect.Error(t, client.Read(ctx, remote.Slice(0, 999), buffer(1)), uverbs.ErrInvalid, "Remote.Slice")
	}
	_, err := client.FetchAdd(ctx, remote.Slice(4, 12), 1)
	expect.Error(t, err, uverbs.ErrInvalid, "multiple of 8")

	expect.OK(t, client.Send(ctx, []byte("still here")))
	wantText(t, server, "still here")
}

func TestShortBufferKeepsTheMessage(t *testing.T) {
	for _, direct := range []bool{false, true} {
		client, server := pair(t, qp.Config{}, qp.Config{DirectRecv: direct})
		ctx := testbed.Context(t)
		sent := background(func() error { return client.Send(ctx, []byte("twelve bytes")) })
		message, err := server.Recv(ctx, make([]byte, 5))
		if expect.Error(t, err, io.ErrShortBuffer, "12", "5"); message.Len != 12 {
			t.Fatalf("Len = %d, want 12", message.Len)
		}
		wantText(t, server, "twelve bytes")
		expect.OK(t, sent())
	}
}

func TestPeerReachesOnlyWhatWasRegisteredForIt(t *testing.T) {
	client, server := pair(t, qp.Config{}, qp.Config{})
	private := alloc(t, server.PD(), 8, uverbs.LocalWrite|uverbs.RemoteRead)
	err := client.Write(testbed.Context(t), private.Remote(), []byte("intruder"))
	expect.Error(t, err, work.StatusRemoteAccess, "RemoteWrite")
	expect.Error(t, awaitEnd(t, client), work.StatusRemoteAccess)
	if !bytes.Equal(private.Bytes(), make([]byte, 8)) {
		t.Fatalf("the region holds %q", private.Bytes())
	}
}

func TestManyGoroutinesMixAllOperations(t *testing.T) {
	const workers, area = 64, 6000
	rounds := 40
	if testbed.Real() {
		rounds = 4
	}
	client, server := pair(t, qp.Config{}, qp.Config{})
	ctx := testbed.Context(t)
	shared, own := alloc(t, server.PD(), 8+workers*area, everyRight), alloc(t, client.PD(), workers*area, uverbs.LocalWrite)
	counter := shared.Remote().Slice(0, 8)

	var group sync.WaitGroup
	tickets, notices := make([][]uint64, workers), make([][]uint32, 2)
	for receiver := range notices {
		group.Go(func() {
			buf := make([]byte, area)
			for range workers * rounds {
				message, err := server.Recv(ctx, buf)
				if err != nil {
					t.Error(err)
					return
				}
				testbed.Check(t, buf[:message.Len], uint64(message.Imm))
				notices[receiver] = append(notices[receiver], message.Imm)
			}
		})
	}
	for worker := range workers {
		group.Go(func() {
			mine := shared.Remote().Slice(8+worker*area, 8+(worker+1)*area)
			word, data := mine.Slice(0, 8), mine.Slice(8, area)
			for round := range rounds {
				seed := uint32(worker*rounds + round)
				p := make([]byte, 1+int(seed)*977%(area-8))
				if seed%2 == 0 {
					p = own.Bytes()[worker*area:][:len(p)]
				}
				testbed.Fill(p, uint64(seed))
				errs := []error{client.SendImm(ctx, p, seed), client.WriteImm(ctx, data, p, seed), client.Write(ctx, data, p[:len(p)/2])}
				clear(p)
				errs = append(errs, client.Read(ctx, data, p))
				ticket, addErr := client.FetchAdd(ctx, counter, 1)
				old, swapErr := client.CompareSwap(ctx, word, uint64(round), uint64(round+1))
				if err := slices.DeleteFunc(append(errs, addErr, swapErr), func(err error) bool { return err == nil }); len(err) > 0 || old != uint64(round) {
					t.Errorf("worker %d, round %d: swapped out %d; errors %v", worker, round, old, err)
					return
				}
				testbed.Check(t, p, uint64(seed))
				tickets[worker] = append(tickets[worker], ticket)
			}
		})
	}
	group.Wait()

	allTickets, allNotices := slices.Sorted(slices.Values(slices.Concat(tickets...))), slices.Sorted(slices.Values(slices.Concat(notices...)))
	if len(allTickets) != workers*rounds || len(allNotices) != 2*workers*rounds {
		t.Fatalf("%d tickets and %d messages for %d rounds", len(allTickets), len(allNotices), workers*rounds)
	}
	for i, ticket := range allTickets {
		if ticket != uint64(i) || allNotices[2*i] != uint32(i) || allNotices[2*i+1] != uint32(i) {
			t.Fatalf("at %d: ticket %d, messages %v", i, ticket, allNotices[2*i:2*i+2])
		}
	}
}

func TestOperationsAreTraced(t *testing.T) {
	client, _ := pair(t, qp.Config{}, qp.Config{})
	var recording bytes.Buffer
	expect.OK(t, trace.Start(&recording))
	err := client.Send(testbed.Context(t), nil)
	trace.Stop()
	if expect.OK(t, err); !bytes.Contains(recording.Bytes(), []byte("qp.Send")) {
		t.Fatal("the trace has no region for Send")
	}
}
