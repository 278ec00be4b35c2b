package mlx5

import (
	"errors"
	"fmt"
	"sync"
	"unsafe"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/kernel"
)

// A record is a doorbell record: two counters in host memory that the device reads.
type record [2]abi.BE32

// The words of a record. An SRQ uses recordRecv.
const (
	recordRecv, recordSend    = 0, 1
	recordConsumer, recordArm = 0, 1
)

func (r *record) address() uint64 { return kernel.Address(kernel.Bytes(r)) }

// A recordPool hands out records, one to a cache line, from pages that the
// kernel locks once for all of them. It finds those pages by address, so they
// stay mapped until the context closes.
type recordPool struct {
	file             kernel.File
	pageSize, stride int

	mu    sync.Mutex
	pages [][]byte
	free  []*record
}

func (p *recordPool) get() (*record, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.free) == 0 {
		page, err := p.file.MapAnonymous(p.pageSize)
		if err != nil {
			return nil, fmt.Errorf("map a page of doorbell records: %w", err)
		}
		p.pages = append(p.pages, page)
		for offset := p.pageSize - p.stride; offset >= 0; offset -= p.stride {
			p.free = append(p.free, (*record)(unsafe.Pointer(&page[offset])))
		}
	}
	r := p.free[len(p.free)-1]
	p.free, *r = p.free[:len(p.free)-1], record{}
	return r, nil
}

func (p *recordPool) put(r *record) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.free = append(p.free, r)
}

// An object is what every kind of queue holds: memory for its rings, a doorbell
// record and the kernel's handle.
type object struct {
	record  *record
	context *context
	memory  []byte
	handle  uint32
	// live is true while the device may use the memory and the record.
	live bool
}

// newObject allocates size bytes for rings, and a record.
func (c *context) newObject(size int) (object, error) {
	memory, err := c.mapRing(size)
	if err != nil {
		return object{}, err
	}
	r, err := c.records.get()
	if err != nil {
		return object{}, errors.Join(err, c.Kernel.File.Unmap(memory))
	}
	return object{context: c, memory: memory, record: r}, nil
}

// mapRing returns whole pages, which is also how the kernel counts locked memory.
func (c *context) mapRing(size int) ([]byte, error) {
	memory, err := c.Kernel.File.MapAnonymous((size + c.pageSize - 1) &^ (c.pageSize - 1))
	if err != nil {
		return nil, fmt.Errorf("map a ring of %d bytes: %w", size, err)
	}
	return memory, nil
}

// Handle returns the kernel's handle.
func (o *object) Handle() uint32 { return o.handle }

// destroy runs the kernel's command and notes whether the device has let go.
func (o *object) destroy(command func(handle uint32) error) error {
	err := command(o.handle)
	o.live = o.live && err != nil
	return err
}

// Free releases the rings. That is safe even if the kernel still has the queue,
// since it keeps the pages; but the record must then not go to another queue.
func (o *object) Free() error {
	memory := o.memory
	if memory != nil && !o.live {
		o.context.records.put(o.record)
	}
	o.memory = nil
	return unmap(o.context.Kernel.File, memory)
}

// unmap releases the mappings that are not nil.
func unmap(file kernel.File, mappings ...[]byte) (err error) {
	for _, memory := range mappings {
		if memory != nil {
			err = errors.Join(err, file.Unmap(memory))
		}
	}
	return err
}
