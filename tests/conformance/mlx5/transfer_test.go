//go:build kernel && mlx5

package mlx5

import (
	"errors"
	"net"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/transfer"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestDMABufAsASegment(t *testing.T) {
	const size, offset = 64 << 10, 4096
	ctx, device := testbed.Context(t), testbed.One(t).Device
	engine, err := transfer.New(transfer.Config{Devices: []*uverbs.Device{device}})
	expect.OK(t, err)
	defer engine.Close()
	memfd, err := unix.MemfdCreate("dma-buf", unix.MFD_ALLOW_SEALING|unix.MFD_CLOEXEC)
	expect.OK(t, err)
	file := os.NewFile(uintptr(memfd), "dma-buf")
	defer file.Close()
	if !*hasDMABuf {
		_, err := engine.RegisterDMABuf("gpu", memfd, 0, size, uverbs.RemoteWrite)
		expect.Error(t, err, uverbs.ErrUnsupported)
		return
	}
	expect.OK(t, file.Truncate(offset+size))
	fd := exportDMABuf(t, memfd, offset+size)
	segment, err := engine.RegisterDMABuf("gpu", fd, offset, size, uverbs.RemoteWrite)
	expect.OK(t, errors.Join(err, unix.Close(fd)))
	expect.OK(t, segment.Near(device.Info().PCI))

	listener, err := net.Listen("tcp", "127.0.0.1:0")
	expect.OK(t, err)
	go engine.Serve(listener) //nolint:errcheck // it ends with the engine
	peer, err := engine.Dial(ctx, listener.Addr().String())
	expect.OK(t, err)
	remote, err := peer.Open(ctx, "gpu")
	expect.OK(t, err)
	source, err := engine.Register("", testbed.Pattern(size-100, 1), 0)
	expect.OK(t, err)
	b := peer.NewBatch()
	b.Write(remote.Slice(100, size), source.Slice(0, size-100))
	expect.OK(t, errors.Join(b.Submit(), b.Wait(ctx)))
	inFile := make([]byte, size-100)
	_, err = file.ReadAt(inFile, offset+100)
	expect.OK(t, err)
	testbed.Check(t, inFile, 1)
}
