package uverbs

import (
	"errors"
	"fmt"
	"math"
	"os"
	"runtime"
	"syscall"
	"unsafe"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/internal/region"
)

// A registration is the kernel's hold on some memory. It never changes.
type registration struct {
	iova, length uint64
	lkey, rkey   uint32
	handle       uint32
	access       Access
	memory       []byte
	pin          *runtime.Pinner
	kind         region.Kind // None for a dma-buf, which has no address in the process
	indexed      *region.Region
}

// index lets lookups find r by its address.
func (p *PD) index(r *registration) {
	if r.kind != region.None {
		start := kernel.Address(r.memory)
		r.indexed = &region.Region{
			Start: start, End: start + r.length, IOVA: r.iova, Key: r.lkey, Writable: r.access&LocalWrite != 0, Kind: r.kind,
			Pinned: r.kind != region.Device && r.access&OnDemand == 0,
		}
		p.regions.Add(r.indexed)
	}
}

func (p *PD) unindex(r *registration) {
	if r.kind != region.None {
		p.regions.Remove(r.indexed)
	}
}

const (
	cacheLine = 64
	hugePage  = 2 << 20
)

// Alloc allocates size zeroed bytes on the Go heap, and registers them as a memory region. The memory is aligned to
// a cache line, or to a page if it is at least that large. From 4 MiB on, it uses huge pages where the kernel has
// them.
func (p *PD) Alloc(size int, access Access) (*MR, error) {
	return p.newMR("allocate memory", func() (*registration, error) {
		system := p.Device().kernel.System
		// The runtime answers an impossible allocation by ending the process.
		if most := int(min(system.Memory().Physical, math.MaxInt-hugePage)); size <= 0 || size > most {
			return nil, fault.OutOfRange("size", size, most, "the size is %d bytes, but must be between 1 and the machine's memory of %d", size, most)
		}
		alignment := cacheLine
		switch page := os.Getpagesize(); {
		case size >= 2*hugePage:
			alignment = hugePage
		case size >= page:
			alignment = page
		}
		memory := allocAligned(size, alignment)
		if alignment == hugePage {
			system.AdviseHugePages(memory[:size&^(hugePage-1)])
		}
		return p.register(memory, kernel.Address(memory), access, region.Allocated)
	})
}

// onHeap makes its argument escape: an address on a stack would not stay aligned.
var onHeap = func([]byte) {}

func allocAligned(size, alignment int) []byte {
	block := make([]byte, size+alignment-1)
	onHeap(block)
	start := int(-kernel.Address(block) & uint64(alignment-1))
	return block[start : start+size : start+size]
}

// Register registers buf as a memory region. The memory may come from the Go heap or from mmap. It must hold no Go
// pointers, and a mapping must stay until the region is closed.
//
// Registering is a system call that pins pages, so register once and reuse the region. Past the limit on locked
// memory, the error matches [ErrMemlock].
func (p *PD) Register(buf []byte, access Access) (*MR, error) {
	return p.newMR("register memory", func() (*registration, error) { return p.register(buf, kernel.Address(buf), access, region.Registered) })
}

// RegisterAt is like [PD.Register], but requests and peers name the region's first byte by addr, and not by its
// address in the process. addr must have the same offset within a page as buf.
func (p *PD) RegisterAt(buf []byte, addr uint64, access Access) (*MR, error) {
	return p.newMR("register memory", func() (*registration, error) { return p.register(buf, addr, access, region.Registered) })
}

// RegisterDeviceMemory registers length bytes at an address outside the Go heap, such as GPU memory from cudaMalloc
// with the module nvidia-peermem. The CPU need not be able to read that memory. The library never touches it, and
// the region's Bytes is nil.
func (p *PD) RegisterDeviceMemory(addr uintptr, length uint64, access Access) (*MR, error) {
	return p.newMR("register device memory", func() (*registration, error) {
		if addr == 0 || length > math.MaxInt || addr+uintptr(length) < addr {
			return nil, fault.Invalid("%d bytes at address %#x do not name any memory", length, addr)
		}
		return p.register(unsafe.Slice((*byte)(unsafe.Add(nil, addr)), length), uint64(addr), access, region.Device)
	})
}

func (p *PD) register(memory []byte, iova uint64, access Access, kind region.Kind) (*registration, error) {
	d := p.Device()
	access, err := d.regionAccess(access)
	if err != nil {
		return nil, err
	}
	length, pageMask := uint64(len(memory)), uint64(os.Getpagesize()-1)
	switch {
	case length == 0:
		return nil, fault.Invalid("the buffer is empty; a request without data needs no region")
	case length > d.attr.MaxMRSize:
		return nil, fault.Exceeded("MaxMRSize", length, d.attr.MaxMRSize, "%d bytes exceed the device's MaxMRSize of %d; use several regions", length, d.attr.MaxMRSize)
	case iova+length < iova:
		return nil, fault.Invalid("%d bytes at address %#x pass the end of the address space", length, iova)
	case iova&pageMask != kernel.Address(memory)&pageMask:
		return nil, fault.Invalid("address %#x must have the buffer's offset within its page, %#x", iova, kernel.Address(memory)&pageMask)
	}
	pin := new(runtime.Pinner)
	pin.Pin(&memory[0])
	resp, err := d.provider.RegisterMemory(provider.MRSpec{PD: p.id, Memory: memory, IOVA: iova, Access: uint32(access)})
	if err != nil {
		pin.Unpin()
		if errors.Is(err, syscall.EFAULT) && kind == region.Device {
			return nil, fmt.Errorf("%w: the kernel cannot pin the %d bytes at %#x; check the address, and load the GPU's "+
				"peer-memory module, such as nvidia-peermem, or use RegisterDMABuf", err, length, iova)
		}
		if errors.Is(err, syscall.EFAULT) {
			return nil, fmt.Errorf("%w: part of the %d bytes is not mapped, or is read-only while access is %v; "+
				"map it writable, or ask for no right to write (Linux 6.1 then still needs MAP_PRIVATE)", err, length, access)
		}
		if errors.Is(err, ErrUnsupported) {
			return nil, err // the provider has explained it
		}
		return nil, d.explainPinning(err, fmt.Sprintf("a region of %d bytes", length))
	}
	return &registration{iova: iova, length: length, lkey: resp.LKey, rkey: resp.RKey, handle: resp.MRHandle, access: access, memory: memory, pin: pin, kind: kind}, nil
}

// registerAgain returns old's successor, which has old's handle if the kernel changed it in place.
func (p *PD) registerAgain(old *registration, memory []byte, access Access) (*registration, error) {
	if memory != nil {
		return p.register(memory, kernel.Address(memory), access, region.Registered)
	}
	if old.memory == nil {
		return nil, fault.Unsupported("a dma-buf region cannot be registered again; close it and make another")
	}
	d := p.Device()
	access, err := d.regionAccess(access)
	if err != nil {
		return nil, err
	}
	// Only rights that leave the pinning as it is are changed in place: after a
	// failure there, the kernel promises nothing about the old region.
	if (access^old.access)&^remoteAccess == 0 {
		if err := p.unbindRegion(old); err != nil {
			return nil, err
		}
		if resp, err := d.kernel.ChangeMRAccess(old.handle, uint32(access)); err == nil {
			next := *old
			next.lkey, next.rkey, next.access = resp.LKey, resp.RKey, access
			return &next, nil
		}
	}
	return p.register(old.memory, old.iova, access, old.kind)
}

// RegisterDMABuf registers length bytes at an offset of a dma-buf, which is how the kernel shares memory such as a
// GPU's through a file descriptor. The region's addresses are the offsets in the dma-buf. The caller may close fd
// afterwards. RegisterDMABuf needs Features.DMABuf.
func (p *PD) RegisterDMABuf(fd int, offset, length uint64, access Access) (*MR, error) {
	return p.newMR("register a dma-buf", func() (*registration, error) {
		d := p.Device()
		access, err := d.regionAccess(access)
		switch {
		case err != nil:
			return nil, err
		case !d.features.DMABuf:
			return nil, fault.Unsupported("the device cannot use a dma-buf (see Features.DMABuf)")
		case fd < 0 || fd > math.MaxInt32 || length == 0:
			return nil, fault.Invalid("descriptor %d and length %d do not name any memory", fd, length)
		}
		resp, err := d.kernel.RegDMABufMR(p.id.Handle, int32(fd), offset, length, offset, uint32(access))
		if errors.Is(err, syscall.EINVAL) || errors.Is(err, syscall.EBADF) {
			return nil, fmt.Errorf("%w: descriptor %d must be a dma-buf that holds %d bytes at offset %d", err, fd, length, offset)
		}
		if err != nil {
			return nil, err
		}
		return &registration{iova: offset, length: length, lkey: resp.LKey, rkey: resp.RKey, handle: resp.MRHandle, access: access, pin: new(runtime.Pinner)}, nil
	})
}
