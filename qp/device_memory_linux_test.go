package qp_test

import (
	"errors"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/uverbs"
)

// gpuMemory returns two views of the same pages. The CPU can no longer use the first once hide has been called.
func gpuMemory(t *testing.T, size int) (hidden, visible []byte, hide func()) {
	fd, err := unix.MemfdCreate("gpu", 0)
	expect.OK(t, err)
	defer unix.Close(fd)
	expect.OK(t, unix.Ftruncate(fd, int64(size)))
	view := func() []byte {
		b, err := unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
		expect.OK(t, err)
		t.Cleanup(func() { expect.OK(t, unix.Munmap(b)) })
		return b
	}
	hidden, visible = view(), view()
	return hidden, visible, func() {
		if testbed.Real() { // a device in process is the CPU
			expect.OK(t, unix.Mprotect(hidden, unix.PROT_NONE))
		}
	}
}

func TestRegisteredMemoryIsNeverReadByTheCPU(t *testing.T) {
	const size = 16 << 10
	for name, register := range map[string]func(*uverbs.PD, []byte) (*uverbs.MR, error){
		"slice": func(pd *uverbs.PD, b []byte) (*uverbs.MR, error) { return pd.Register(b, uverbs.LocalWrite) },
		"address": func(pd *uverbs.PD, b []byte) (*uverbs.MR, error) {
			return pd.RegisterDeviceMemory(uintptr(unsafe.Pointer(&b[0])), size, uverbs.LocalWrite)
		},
	} {
		t.Run(name, func(t *testing.T) {
			gpu, visible, hide := gpuMemory(t, size)
			client, server := pair(t, qp.Config{DirectRecv: true}, qp.Config{})
			ctx, host := testbed.Context(t), alloc(t, server.PD(), size, everyRight)
			region, err := register(client.PD(), gpu)
			expect.OK(t, err)
			hide()
			for _, n := range []int{1, 64, 88, 89, size} {
				for _, move := range [][3]func() error{{
					func() error { return client.Write(ctx, host.Remote(), gpu[:n]) },
					func() error { return client.Read(ctx, host.Remote(), gpu[:n]) },
					func() error { return client.Send(ctx, gpu[:n]) },
				}, {
					func() error { return client.WriteFrom(ctx, host.Remote(), region.Slice(0, n)) },
					func() error { return client.ReadInto(ctx, host.Remote(), region.Slice(0, n)) },
					func() error { return client.SendFrom(ctx, region.Slice(0, n)) },
				}} {
					testbed.Fill(visible[:n], 1)
					expect.OK(t, move[0]())
					testbed.Check(t, host.Bytes()[:n], 1)
					testbed.Fill(host.Bytes()[:n], 2)
					expect.OK(t, errors.Join(move[1](), move[2]()))
					message := make([]byte, n)
					_, err := server.Recv(ctx, message)
					expect.OK(t, err)
					testbed.Check(t, message, 2)
				}
			}
			sent := background(func() error { return server.Send(ctx, testbed.Pattern(50, 3)) })
			got, err := client.RecvInto(ctx, region.Slice(0, size))
			if err := errors.Join(err, sent()); err != nil || got.Len != 50 {
				t.Fatalf("received %d bytes (%v), want 50", got.Len, err)
			}
			testbed.Check(t, visible[:50], 3)
		})
	}
}

func TestDeviceMemoryIsNotCopied(t *testing.T) {
	gpu, _, hide := gpuMemory(t, 8192)
	client, server := pair(t, qp.Config{}, qp.Config{})
	ctx, remote := testbed.Context(t), alloc(t, server.PD(), 8192, everyRight).Remote()
	region, err := client.PD().RegisterDeviceMemory(uintptr(unsafe.Pointer(&gpu[0])), 4096, 0)
	expect.OK(t, err)
	hide()
	_, recvErr := client.Recv(ctx, gpu[:100])
	for _, err := range []error{client.Write(ctx, remote, gpu), client.Send(ctx, gpu[4090:4100]), client.Read(ctx, remote, gpu[:8]), recvErr} {
		expect.Error(t, err, uverbs.ErrInvalid, "device memory")
	}
	_, err = client.RecvInto(ctx, region.Slice(0, 8))
	expect.Error(t, err, uverbs.ErrInvalid, "DirectRecv")
}
