//go:build system && cgo && linux

package main

import (
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/kernel"
)

// A request is a call of a uverbs method, from either library. A missing attribute is empty.
type request interface {
	method() method
	in(id uint16) []byte
	out(id uint16) []byte
	// setDescriptor returns a new descriptor, which the caller of the method will close.
	setDescriptor(id uint16) error
}

type method struct{ object, id uint16 }

func read[T any](r request, id uint16) (value T) {
	copy(kernel.Bytes(&value), r.in(id))
	return value
}

func reply[T any](r request, id uint16, value T) { copy(r.out(id), kernel.Bytes(&value)) }

// memoryAt returns memory whose address came in a command. It is never on a Go stack.
func memoryAt(address uint64, size uint32) []byte {
	return unsafe.Slice((*byte)(unsafe.Add(nil, address)), size)
}

type goRequest struct{ *kernel.Method }

func (r goRequest) method() method           { return method{r.Object, r.ID} }
func (r goRequest) out(id uint16) []byte     { return r.in(id) }
func (goRequest) setDescriptor(uint16) error { return nil } // machine.Events needs none

func (r goRequest) in(id uint16) []byte {
	if attr := r.Attr(id); attr != nil {
		return attr.Data
	}
	return nil
}

type ioctlRequest struct {
	header *abi.IoctlHdr
	attrs  map[uint16]*abi.Attr
}

func newIoctlRequest(header unsafe.Pointer) ioctlRequest {
	r := ioctlRequest{header: (*abi.IoctlHdr)(header), attrs: map[uint16]*abi.Attr{}}
	attrs := unsafe.Slice((*abi.Attr)(unsafe.Add(header, unsafe.Sizeof(*r.header))), r.header.NumAttrs)
	for i := range attrs {
		r.attrs[attrs[i].AttrID] = &attrs[i]
	}
	return r
}

func (r ioctlRequest) method() method { return method{r.header.ObjectID, r.header.MethodID} }

func (r ioctlRequest) in(id uint16) []byte {
	if attr := r.attrs[id]; attr != nil && uintptr(attr.Len) <= unsafe.Sizeof(attr.Data) {
		return kernel.Bytes(&attr.Data)[:attr.Len]
	}
	return r.out(id)
}

func (r ioctlRequest) out(id uint16) []byte {
	if attr := r.attrs[id]; attr != nil {
		return memoryAt(attr.Data, uint32(attr.Len))
	}
	return nil
}

func (r ioctlRequest) setDescriptor(id uint16) error {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
	r.attrs[id].Data = uint64(fd)
	return err
}
