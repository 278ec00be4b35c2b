package efa

import (
	"errors"
	"fmt"
	"unsafe"

	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/provider"
)

// An object is what both kinds of queue hold: the kernel's handle, and the pages that it offered.
type object struct {
	context  *context
	handle   uint32
	mappings [][]byte
	// mapErr is the first failure of place, which then does nothing more.
	mapErr error
}

// Handle returns the kernel's handle.
func (o *object) Handle() uint32 { return o.handle }

// place maps the pages with the given key, and returns the address of the size bytes at offset in them.
func (o *object) place(what string, key uint64, offset, size uint32, writable bool) unsafe.Pointer {
	if o.mapErr != nil {
		return nil
	}
	if offset%min(size, wordSize) != 0 || uint64(offset) >= wholePages(1) {
		o.mapErr = provider.Corrupt("the "+what+" has an impossible offset", uint64(offset))
		return nil
	}
	memory, err := o.context.Kernel.File.Map(key, int(wholePages(offset+size)), writable)
	if err != nil {
		o.mapErr = fmt.Errorf("map the %s: %w", what, err)
		return nil
	}
	o.mappings = append(o.mappings, memory)
	return unsafe.Pointer(&memory[offset])
}

// mapDoorbell returns a register that takes the count of a ring.
func (o *object) mapDoorbell(key uint64, offset uint32) *uint32 {
	return (*uint32)(o.place("doorbell", key, offset, uint32(unsafe.Sizeof(offset)), true))
}

// Free unmaps the rings and the doorbells.
func (o *object) Free() (err error) {
	for _, memory := range o.mappings {
		err = errors.Join(err, o.context.Kernel.File.Unmap(memory))
	}
	o.mappings = nil
	return err
}

func driverData[In, Out any](in *In, out *Out) kernel.DriverData {
	return kernel.DriverData{In: kernel.Bytes(in), Out: kernel.Bytes(out)}
}
