//go:build system && cgo && linux

package main

/*
#cgo CFLAGS: -O2
#cgo LDFLAGS: -libverbs
#include <stdlib.h>
#include "peer.h"
*/
import "C"

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"syscall"
	"testing/fstest"
	"unsafe"

	"github.com/pureverbs/pureverbs/work"
)

// A cPlayer is a queue pair of libibverbs, driven by a loop in C.
type cPlayer struct {
	peer    *C.struct_peer
	machine *machine
}

// A cgoPlayer is the same, driven by a loop in Go: one call to post and one to
// poll. No binding can be thinner, since it converts no request and no completion.
type cgoPlayer struct{ cPlayer }

// cCalls selects among the ways that libibverbs has to do the same work.
type cCalls struct{ builder, iterator, lockFree bool }

func (c cCalls) String() string {
	post, poll := "ibv_post", "ibv_poll_cq"
	if c.builder {
		post = "ibv_wr"
	}
	if c.iterator {
		poll = "ibv_start_poll"
	}
	return post + "+" + poll
}

func openC(m *machine, w workload, calls cCalls) (cPlayer, error) {
	devices, err := cDevices()
	if err != nil {
		return cPlayer{}, fmt.Errorf("list the devices of libibverbs: %w", err)
	}
	if devices[w.driver] == nil {
		return cPlayer{}, fmt.Errorf("libibverbs has no provider for %s; install ibverbs-providers", w.driver)
	}
	p := cPlayer{peer: (*C.struct_peer)(C.calloc(1, C.sizeof_struct_peer)), machine: m}
	maxSGE, maxInline := w.limits()
	p.peer.plan = C.struct_plan{
		op: map[work.Op]C.enum_op{
			work.OpWrite: C.OP_WRITE, work.OpRead: C.OP_READ, work.OpFetchAdd: C.OP_FETCH_ADD, work.OpSend: C.OP_SEND, work.OpRecv: C.OP_RECV,
		}[w.op],
		length: C.uint32_t(w.length), sges: C.int(w.sges), batch: C.int(w.batch), completions: C.int(w.completions()),
		depth: lapRequests, max_sge: C.uint32_t(maxSGE), max_inline: C.uint32_t(maxInline),
		remote_key: remoteKey, remote_address: remoteAddress, addend: addend,
		builder: C.bool(calls.builder), iterator: C.bool(calls.iterator), lock_free: C.bool(calls.lockFree),
	}
	behindShim = m
	if call, err := C.peer_open(p.peer, devices[w.driver]); call != nil {
		return cPlayer{}, errors.Join(fmt.Errorf("%s: %w", C.GoString(call), err), p.close())
	}
	m.doorbells = (*uint64)(&C.shim_doorbells)
	return p, nil
}

// handle is not a pointer, so that cgo does not check it at every call.
func (p cPlayer) handle() C.uintptr_t { return C.uintptr_t(uintptr(unsafe.Pointer(p.peer))) }

func (p cPlayer) post() bool             { return C.peer_post(p.handle()) == 0 }
func (p cPlayer) poll() uint64           { return uint64(C.peer_poll(p.handle())) }
func (p cPlayer) lap(batches int) uint64 { return uint64(C.peer_lap(p.peer, C.int(batches))) }

func (p cgoPlayer) lap(batches int) (sum uint64) {
	for ; batches > 0 && C.peer_post(p.handle()) == 0; batches-- {
		sum += uint64(C.peer_poll(p.handle()))
	}
	return sum
}

func (p cPlayer) close() error {
	behindShim = p.machine
	C.peer_close(p.peer)
	C.free(unsafe.Pointer(p.peer))
	return nil
}

// cDevices has libibverbs find one device of each driver, in a sysfs of our making.
var cDevices = sync.OnceValues(func() (map[driver]*C.struct_ibv_device, error) {
	const connectX5, devNull = "pci:v000015B3d00001017sv0", "1:3"
	sysfs := fstest.MapFS{}
	add := func(path, text string) { sysfs["class/"+path] = &fstest.MapFile{Data: []byte(text + "\n")} }
	add("infiniband_verbs/abi_version", "6")
	add("infiniband/mlx5/device/modalias", connectX5)
	for i, name := range drivers {
		node := fmt.Sprintf("infiniband_verbs/uverbs%d/", i)
		add(node+"ibdev", string(name))
		add(node+"dev", devNull)
		add(node+"abi_version", fmt.Sprint(name.abiVersion()))
		add("infiniband/"+string(name)+"/node_type", "1: CA")
	}
	dir, err := os.MkdirTemp("", "sysfs")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	if err := errors.Join(os.CopyFS(dir, sysfs), os.Setenv("SYSFS_PATH", dir)); err != nil {
		return nil, err
	}
	var count C.int
	list, err := C.ibv_get_device_list(&count)
	if list == nil {
		return nil, err
	}
	devices := map[driver]*C.struct_ibv_device{}
	for _, device := range unsafe.Slice(list, count) {
		devices[driver(C.GoString(C.ibv_get_device_name(device)))] = device
	}
	return devices, nil
})

// behindShim gets the calls that shim.c catches. Only opening and closing make any.
var behindShim *machine

//export answerIoctl
func answerIoctl(header unsafe.Pointer) C.int {
	if err := behindShim.answer(newIoctlRequest(header)); err != nil {
		errno := syscall.EIO
		errors.As(err, &errno)
		return C.int(errno)
	}
	return 0
}

//export answerMmap
func answerMmap(offset C.uint64_t, size C.size_t) C.intptr_t {
	memory, err := behindShim.Map(uint64(offset), int(size), true)
	if err != nil {
		return -1 // MAP_FAILED
	}
	return C.intptr_t(uintptr(unsafe.Pointer(&memory[0])))
}
