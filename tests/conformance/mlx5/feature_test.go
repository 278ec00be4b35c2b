//go:build kernel && mlx5

package mlx5

import (
	"encoding/binary"
	"errors"
	"flag"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/provider/mlx5/mlx5dv"
	"github.com/pureverbs/pureverbs/tests/internal/connectx/control"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

func TestTimestampsConvertToWallTime(t *testing.T) {
	device := testbed.One(t).Device
	l := newLoop(t, device, uverbs.CQConfig{Timestamps: true}, uverbs.QPConfig{})
	var last time.Time
	for range 3 {
		before := time.Now()
		l.post(l.write(0))
		at, err := device.Time(l.succeed(l.sendCQ, 1)[0].Timestamp)
		expect.OK(t, err)
		// The driver set the device's clock once, when it loaded, and the two have drifted since.
		const drift = 2 * time.Second
		if !at.After(last) || at.Before(before.Add(-drift)) || time.Until(at) > drift {
			t.Fatalf("a write at %v has the timestamp %v, and the one before %v", before, at, last)
		}
		last = at
	}
}

// Each wait needs an event of its own, so an arm that the device takes for a stale one hangs the test.
func TestEventsAcrossLapsAndResizes(t *testing.T) {
	was, err := control.SetDelay(true)
	expect.OK(t, err)
	defer func() {
		_, err := control.SetDelay(was)
		expect.OK(t, err)
	}()
	for _, entrySize := range []int{64, 128} {
		l := newLoop(t, testbed.One(t).Device, uverbs.CQConfig{Size: 3, EntrySize: entrySize, Spin: -1}, uverbs.QPConfig{})
		for id := uint64(0); id < 120; id += 3 {
			l.post(l.write(id), l.write(id+1), l.write(id+2))
			if id%5 == 0 {
				expect.OK(t, l.sendCQ.Resize(4+int(id)%4*8))
			}
			for i, c := range l.succeed(l.sendCQ, 3) {
				if c.ID != id+uint64(i) {
					t.Fatalf("entries of %d bytes: got %+v, want ID %d", entrySize, c, id+uint64(i))
				}
			}
		}
	}
}

func TestBlueFlameUpToTheBoundAndPlainDoorbellsBeyond(t *testing.T) {
	l := defaultLoop(t)
	usesBlueFlame := func(plain bool) bool {
		var err error
		l.qp, err = l.pd.NewQP(uverbs.QPConfig{SendCQ: l.sendCQ, SendDepth: 2, RecvDepth: 1, PlainDoorbell: plain})
		expect.OK(t, err)
		expect.OK(t, l.qp.Connect(l.qp.Endpoint(), uverbs.ConnectConfig{}))
		for range 3 {
			l.post(l.write(0))
			l.succeed(l.sendCQ, 1)
		}
		counts, err := control.Counters(l.qp.Number())
		expect.OK(t, err)
		if counts.Doorbells != 3 || counts.BlueFlames%3 != 0 {
			t.Fatalf("three writes made %+v", counts)
		}
		return counts.BlueFlames > 0
	}
	if usesBlueFlame(true) {
		t.Error("PlainDoorbell has no effect")
	}
	// The kernel tries BlueFlame on any device that has it. Were that trial to fail,
	// libmlx5 would do without as well, and no test would notice the loss.
	ours := usesBlueFlame(false)
	all, err := control.Counters(control.AllQPs)
	expect.OK(t, err)
	deviceHasIt := all.BlueFlames > 0
	if ours != deviceHasIt {
		t.Fatalf("the device has seen %d BlueFlame copies, and none from us", all.BlueFlames)
	}
	for users := 3; users <= 18; users++ {
		if got := usesBlueFlame(false); got != (deviceHasIt && users <= 16) {
			t.Fatalf("queue pair %d uses BlueFlame: %v", users, got)
		}
	}
}

var hasDMABuf = flag.Bool("dma-buf", false, "the guest was started with --dma-buf, on a kernel with udmabuf")

func TestDMABuf(t *testing.T) {
	const size, offset = 16384, 4096
	l := defaultLoop(t)
	memfd, err := unix.MemfdCreate("dma-buf", unix.MFD_ALLOW_SEALING|unix.MFD_CLOEXEC)
	expect.OK(t, err)
	file := os.NewFile(uintptr(memfd), "dma-buf")
	defer file.Close()
	_, err = l.pd.RegisterDMABuf(memfd, 0, size, everyRight)
	if !*hasDMABuf {
		if l.pd.Device().Features().DMABuf || !errors.Is(err, uverbs.ErrUnsupported) {
			t.Errorf("on a device that cannot use a dma-buf: %v", err)
		}
		return
	}
	if err == nil || !strings.Contains(err.Error(), "must be a dma-buf") {
		t.Errorf("registering an ordinary file: %v", err)
	}

	expect.OK(t, file.Truncate(size))
	buffer := exportDMABuf(t, memfd, size)
	region, err := l.pd.RegisterDMABuf(buffer, offset, size-offset, everyRight)
	expect.OK(t, errors.Join(err, unix.Close(buffer)))
	testbed.Fill(l.region.Bytes()[:4096], 1)
	l.post(
		work.Send{Op: work.OpWrite, Local: []work.SGE{l.region.Slice(0, 4096)}, Remote: region.Remote().Slice(100, 4196)},
		work.Send{Op: work.OpWrite, Local: []work.SGE{region.Slice(100, 4196)}, Remote: l.region.Remote().Slice(4096, 8192)},
	)
	l.succeed(l.sendCQ, 2)
	testbed.Check(t, l.region.Bytes()[4096:], 1)
	inFile := make([]byte, 4096)
	_, err = file.ReadAt(inFile, offset+100)
	expect.OK(t, err)
	testbed.Check(t, inFile, 1)
}

func exportDMABuf(t *testing.T, memfd int, size uint64) int {
	_, err := unix.FcntlInt(uintptr(memfd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK)
	expect.OK(t, err)
	exporter, err := os.Open("/dev/udmabuf")
	expect.OK(t, err)
	defer exporter.Close()
	const udmabufCreate, closeOnExec = 0x40187542, 1
	request := struct {
		memfd, flags uint32
		offset, size uint64
	}{uint32(memfd), closeOnExec, 0, size}
	fd, _, errno := unix.Syscall(unix.SYS_IOCTL, exporter.Fd(), udmabufCreate, uintptr(unsafe.Pointer(&request)))
	if errno != 0 {
		t.Fatal(errno)
	}
	return int(fd)
}

func TestTemplateExample(t *testing.T) {
	if got := run(t, "mlx5dv-template"); !strings.HasPrefix(got, "200 writes from") {
		t.Errorf("it printed %q", got)
	}
}

func TestTakeOver(t *testing.T) {
	l := newLoop(t, testbed.One(t).Device, uverbs.CQConfig{Size: 4, EntrySize: 128}, uverbs.QPConfig{SendDepth: 4})
	l.post(l.write(0))
	if _, err := mlx5dv.Take(l.qp); !errors.Is(err, uverbs.ErrState) {
		t.Fatalf("with a send pending: %v", err)
	}
	l.succeed(l.sendCQ, 1)
	queue, err := mlx5dv.Take(l.qp)
	expect.OK(t, err)
	if _, err := queue.Write(queue.First, work.Send{Op: work.OpRead}); err != nil || queue.First != 1 || len(queue.CQRing) != 8*queue.EntrySize {
		t.Fatalf("%v: %+v", err, queue)
	}
	if _, err := queue.Write(queue.First, work.Send{Inline: make([]byte, 65)}); !errors.Is(err, uverbs.ErrInvalid) {
		t.Errorf("a template beyond MaxInline: %v", err)
	}

	block, polled := queue.First, uint32(1)
	ring := func(r work.Send) (c work.Completion) {
		blocks, err := queue.Write(block, r)
		expect.OK(t, err)
		queue.Ring(block)
		testbed.Await(t, "a completion", func() bool { return queue.Poll(&c) })
		if polled++; c.ID != uint64(block) || counter(queue.SendRecord) != block+blocks || counter(queue.CQRecord) != polled {
			t.Fatalf("block %d: %+v, with records %d and %d", block, c, counter(queue.SendRecord), counter(queue.CQRecord))
		}
		block += blocks
		return c
	}
	for seed := range uint64(10) { // of two blocks each, so that some cross the end of the ring
		_, err := l.qp.PostRecv(work.Recv{Local: []work.SGE{l.region.Slice(0, 60)}})
		expect.OK(t, err)
		if c := ring(work.Send{Op: work.OpSendImm, Inline: testbed.Pattern(60, seed)}); c.Err() != nil || c.Op != work.OpSendImm {
			t.Fatalf("got %+v", c)
		}
		l.succeed(l.recvCQ, 1)
		testbed.Check(t, l.region.Bytes()[:60], seed)
	}
	stranger := l.write(0)
	stranger.Remote.Key++
	if c := ring(stranger); c.Status != work.StatusRemoteAccess {
		t.Errorf("a write with a wrong key: %+v", c)
	}

	_, postErr := l.qp.PostSend(l.write(0))
	_, takeErr := mlx5dv.Take(l.qp)
	_, shareErr := l.pd.NewQP(uverbs.QPConfig{SendCQ: l.sendCQ})
	_, waitErr := l.sendCQ.Wait(testbed.Context(t), make([]work.Completion, 1))
	for _, err := range []error{postErr, takeErr, shareErr, waitErr} {
		if !errors.Is(err, uverbs.ErrState) || !strings.Contains(err.Error(), "mlx5dv") {
			t.Errorf("after the take-over: %v", err)
		}
	}
	shared, err := l.pd.NewQP(uverbs.QPConfig{SendCQ: l.recvCQ})
	expect.OK(t, err)
	if _, err := mlx5dv.Take(shared); !errors.Is(err, uverbs.ErrInvalid) {
		t.Errorf("with a shared CQ: %v", err)
	}
}

// TestRingAndPollByHand follows the steps in the package comment of mlx5dv in every third round. The model reports a
// BlueFlame copy that goes to the same half as the doorbell before.
func TestRingAndPollByHand(t *testing.T) {
	l := newLoop(t, testbed.One(t).Device, uverbs.CQConfig{Size: 3, EntrySize: 128}, uverbs.QPConfig{SendDepth: 2})
	l.post(l.write(0))
	l.succeed(l.sendCQ, 1)
	queue, err := mlx5dv.Take(l.qp)
	expect.OK(t, err)
	store := func(record *uint32, value uint32) {
		atomic.StoreUint32(record, binary.NativeEndian.Uint32(be.AppendUint32(nil, value)))
	}
	entries := uint32(len(queue.CQRing) / queue.EntrySize)
	for block := queue.First; block < 20; block++ {
		_, err := queue.Write(block, l.write(0))
		expect.OK(t, err)
		var c work.Completion
		if block%3 != 1 {
			queue.Ring(block)
			testbed.Await(t, "a completion", func() bool { return queue.Poll(&c) })
		} else {
			store(queue.SendRecord, block+1)
			*(*uint64)(unsafe.Add(queue.Register, *queue.NextHalf)) = binary.NativeEndian.Uint64(queue.Block(block)[:])
			*queue.NextHalf ^= uintptr(queue.BlueFlameSize)

			n := counter(queue.CQRecord)
			entry := queue.CQRing[int(n%entries+1)*queue.EntrySize-64:]
			testbed.Await(t, "an entry", func() bool { return uint32(entry[63]) == n/entries&1 })
			c.ID = uint64(be.Uint16(entry[60:]))
			store(queue.CQRecord, n+1)
		}
		if c.ID != uint64(block) || c.Err() != nil {
			t.Fatalf("block %d: %+v", block, c)
		}
	}
}

func counter(record *uint32) uint32 { return be.Uint32((*[4]byte)(unsafe.Pointer(record))[:]) }
