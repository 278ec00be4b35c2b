//go:build system && cgo && linux

package main

import (
	"errors"
	"io"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/kernel"
)

// A machine is the kernel for one player, with one CQ and one queue pair. It is
// the kernel.System of package uverbs, and answers libibverbs through shim.c.
type machine struct {
	kernel.System // nil: nothing here needs routes or the connection manager
	driver        driver
	device        device
	// region is the memory that the player has registered.
	region []byte
	// mappings is indexed by the page number of their offsets.
	mappings  [][]byte
	doorbells *uint64 // counts system calls that rxe would have made
}

func newMachine(d driver) *machine {
	m := &machine{driver: d, doorbells: new(uint64)}
	m.device = &mlx5Device{machine: m}
	if d == rxe {
		m.device = &rxeDevice{machine: m}
	}
	return m
}

// answer does what set-up needs of the core's methods. The rest succeed and return nothing.
func (m *machine) answer(r request) error {
	switch r.method() {
	case method{abi.ObjectAsyncEvent, abi.MethodAsyncEventAlloc}:
		return r.setDescriptor(abi.AttrAsyncEventAllocFDHandle)
	case method{abi.ObjectDevice, abi.MethodGetContext}:
		reply(r, abi.AttrGetContextNumCompVectors, uint32(1))
	case method{abi.ObjectDevice, abi.MethodQueryPort}:
		reply(r, abi.AttrQueryPortResp, abi.QueryPortResp{
			State: abi.PortStateActive, LinkLayer: abi.LinkLayerEthernet, MaxMTU: abi.MTU4096, ActiveMTU: abi.MTU4096, PKeyTblLen: 1,
		})
	case method{abi.ObjectDevice, abi.MethodQueryGIDTable}:
		gid := netip.MustParseAddr("192.0.2.1").As16()
		reply(r, abi.AttrQueryGIDTableRespEntries, abi.GIDEntry{GID: gid, PortNum: 1, GIDType: abi.GIDTypeRoCEV2})
		reply(r, abi.AttrQueryGIDTableRespNumEntries, uint64(1))
	case method{abi.ObjectDevice, abi.MethodInvokeWrite}:
		m.answerCommand(r)
	case method{abi.ObjectCQ, abi.MethodCQCreate}:
		reply(r, abi.AttrCreateCQRespCQE, read[uint32](r, abi.AttrCreateCQCQE))
	case method{abi.ObjectQP, abi.MethodQPCreate}:
		reply(r, abi.AttrCreateQPRespQPNum, uint32(queuePair))
	// libibverbs waits until as many events are acknowledged as these say were reported.
	case method{abi.ObjectCQ, abi.MethodCQDestroy}:
		clear(r.out(abi.AttrDestroyCQResp))
	case method{abi.ObjectQP, abi.MethodQPDestroy}:
		clear(r.out(abi.AttrDestroyQPResp))
	}
	return m.device.answer(r)
}

func (m *machine) answerCommand(r request) {
	const plenty = 1 << 15
	switch read[uint32](r, abi.AttrWriteCmd) {
	case abi.CmdFlagExtended | abi.ExCmdQueryDevice:
		reply(r, abi.AttrCoreOut, abi.ExQueryDeviceResp{
			ResponseLength: uint32(len(r.out(abi.AttrCoreOut))),
			Base: abi.QueryDeviceResp{
				PhysPortCnt: 1, MaxMRSize: 1 << 30, MaxCQE: plenty, MaxQPWR: plenty, MaxSGE: 30, MaxQPRdAtom: 16, MaxQPInitRdAtom: 16,
				AtomicCap: abi.AtomicHCA,
			},
		})
	case abi.CmdRegMR:
		in := read[abi.RegMR](r, abi.AttrCoreIn)
		m.region = memoryAt(in.Start, uint32(in.Length))
		reply(r, abi.AttrCoreOut, abi.RegMRResp{LKey: localKey})
	}
}

// offer returns new memory, and the offset at which the player can map it.
func (m *machine) offer(size int) (memory []byte, offset uint64, err error) {
	memory, err = m.MapAnonymous(size)
	m.mappings = append(m.mappings, memory)
	return memory, uint64((len(m.mappings) - 1) * unix.Getpagesize()), err
}

func (m *machine) Map(offset uint64, size int, _ bool) ([]byte, error) {
	index := offset / uint64(unix.Getpagesize())
	if index >= uint64(len(m.mappings)) || size > len(m.mappings[index]) {
		return nil, unix.EINVAL
	}
	return m.mappings[index], nil
}

// MapAnonymous avoids unix.Mmap, which could not know of C's calls to munmap.
func (*machine) MapAnonymous(size int) ([]byte, error) {
	start, err := unix.MmapPtr(-1, 0, nil, uintptr(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, err
	}
	return unsafe.Slice((*byte)(start), size), nil
}

func (*machine) Unmap(memory []byte) error {
	return unix.MunmapPtr(unsafe.Pointer(&memory[0]), uintptr(len(memory)))
}

func (m *machine) Devices() ([]kernel.Device, error) {
	id := map[driver]uint32{mlx5: abi.DriverMLX5, rxe: abi.DriverRxe}[m.driver]
	return []kernel.Device{{Name: string(m.driver), DriverID: id, DriverABI: m.driver.abiVersion()}}, nil
}

func (m *machine) Open(kernel.Device) (kernel.File, error) { return m, nil }
func (m *machine) Call(call *kernel.Method) error          { return m.answer(goRequest{call}) }
func (*machine) Write(*kernel.Command) error               { return errors.ErrUnsupported }
func (*machine) AdviseHugePages([]byte)                    {}
func (*machine) Close() error                              { return nil }

func (*machine) Memory() kernel.Memory {
	return kernel.Memory{Physical: kernel.Unlimited, LockLimit: kernel.Unlimited}
}

func (*machine) WatchRemoval(kernel.Device, func()) (io.Closer, error) {
	return nil, errors.ErrUnsupported
}

func (*machine) Events(int) (io.ReadCloser, error) {
	silence, _ := io.Pipe()
	return silence, nil
}

func (m *machine) Prepare(*kernel.Command) kernel.Trigger { return doorbell{m.doorbells} }

// A doorbell is to package uverbs what write in shim.c is to librxe.
type doorbell struct{ count *uint64 }

func (d doorbell) Fire(bool) error {
	*d.count++
	return nil
}
