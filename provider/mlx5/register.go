package mlx5

import (
	"errors"
	"fmt"
	"sync"
	"syscall"
	"unsafe"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/kernel"
)

// A UAR is 4 KiB of the device's memory, with these registers.
const (
	uarSize         = 4096
	uarArmOffset    = 0x20
	uarSendOffset   = 0x800
	registersPerUAR = 2
)

// maxBlueFlameRegisters bounds a context's share of the UARs, which all programs
// on a device draw from, to the 8 and 1 that libmlx5 takes. Further queue pairs ring
// the plain doorbell: under a lock, a shared BlueFlame register would make unrelated
// senders wait for each other.
const maxBlueFlameRegisters = 16

// A register is where a queue pair's doorbells go.
type register struct {
	base unsafe.Pointer
	// A BlueFlame register has two halves that take turns; offset is that of the
	// next. Both are 0 for the plain register, which takes one store at a time
	// and so can be shared without a lock.
	halfSize uintptr
	offset   uintptr
	uar      uint32
}

// A registerPool holds a context's UARs.
type registerPool struct {
	kernel *kernel.Context
	limits *abi.MLX5AllocUContextResp
	plain  register
	arm    unsafe.Pointer

	mu        sync.Mutex
	pages     [][]byte
	free      []register
	allocated int
	refused   bool // asking again would fill the kernel's log with the firmware's refusals
}

// open maps the uncached page that serves every CQ and the plain doorbell. A context
// cannot do without it, and both kinds of page come from one supply, so there is no other to try.
func (p *registerPool) open(k *kernel.Context, limits *abi.MLX5AllocUContextResp) error {
	p.kernel, p.limits = k, limits
	page, uar, err := p.mapPage(abi.MLX5UARAllocTypeNC)
	if err != nil {
		return err
	}
	p.plain, p.arm = register{base: unsafe.Pointer(&page[uarSendOffset]), uar: uar}, unsafe.Pointer(&page[uarArmOffset])
	return nil
}

const remedyUARs = "close other programs that use it, or raise the firmware setting PF_LOG_BAR_SIZE, " +
	"or VF_LOG_BAR_SIZE for a virtual function, with mlxconfig on the host, and reboot"

// mapPage returns a new page of UARs and the number of its first.
func (p *registerPool) mapPage(kind uint64) (page []byte, uar uint32, err error) {
	var (
		offset uint64
		length uint32
	)
	handle, err := p.kernel.Call(abi.MLX5ObjectUAR, abi.MLX5MethodUARObjAlloc, kernel.DriverData{},
		kernel.New(abi.MLX5AttrUARObjAllocHandle), kernel.Const(abi.MLX5AttrUARObjAllocType, kind),
		kernel.Out(abi.MLX5AttrUARObjAllocMmapOffset, &offset), kernel.Out(abi.MLX5AttrUARObjAllocMmapLength, &length),
		kernel.Out(abi.MLX5AttrUARObjAllocPageID, &uar))
	if errors.Is(err, syscall.ENOMEM) { // the firmware's "limits exceeded"
		return nil, 0, &kernel.SetupError{Cause: fmt.Errorf("the device has no doorbell page (UAR) left: %w", err), Remedy: remedyUARs}
	}
	if err != nil {
		return nil, 0, fmt.Errorf("allocate a doorbell page: %w", err)
	}
	if page, err = p.kernel.File.Map(offset, int(length), true); err != nil {
		_, destroyErr := p.kernel.Call(abi.MLX5ObjectUAR, abi.MLX5MethodUARObjDestroy, kernel.DriverData{},
			kernel.Ref(abi.MLX5AttrUARObjDestroyHandle, handle))
		return nil, 0, errors.Join(fmt.Errorf("map a doorbell page: %w", err), destroyErr)
	}
	p.pages = append(p.pages, page)
	return page, uar, nil
}

// get returns a BlueFlame register for one queue pair alone, or the plain one if there is none.
func (p *registerPool) get() register {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.free) == 0 && !p.grow() {
		return p.plain
	}
	r := p.free[len(p.free)-1]
	p.free = p.free[:len(p.free)-1]
	return r
}

func (p *registerPool) grow() bool {
	size := int(p.limits.BFRegSize)
	if size == 0 || uarSendOffset+registersPerUAR*size > uarSize || p.allocated >= maxBlueFlameRegisters || p.refused {
		return false
	}
	page, first, err := p.mapPage(abi.MLX5UARAllocTypeBF)
	if err != nil {
		p.refused = true
		return false // the plain doorbell does the same job
	}
	uars := min(max(int(p.limits.NumUARsPerPage), 1), len(page)/uarSize)
	for i := uars*registersPerUAR - 1; i >= 0; i-- {
		uar := i / registersPerUAR
		base := &page[uar*uarSize+uarSendOffset+i%registersPerUAR*size]
		p.free = append(p.free, register{base: unsafe.Pointer(base), halfSize: uintptr(size / 2), uar: first + uint32(uar)})
		p.allocated++
	}
	return true
}

// put takes back a result of get, with the half that is next in turn.
func (p *registerPool) put(r register) {
	if r.halfSize == 0 {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.free = append(p.free, r)
}
