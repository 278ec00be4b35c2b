package transfer

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/numa"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A Segment is local memory that is registered on every port of an engine.
type Segment struct {
	engine *Engine
	id     uint64
	name   string
	size   int
	access uverbs.Access
	memory []byte // nil if the CPU must not touch it
	// registerPart registers a part of the memory. releaseSource, if set, frees what registerPart needs, such as a
	// descriptor.
	registerPart  func(pd *uverbs.PD, offset, length int, access uverbs.Access) (*uverbs.MR, error)
	releaseSource func() error

	registrations []atomic.Pointer[registration] // by port; nil while its device is lost
	distances     atomic.Pointer[distances]
	closed        atomic.Bool
	close         func() error
	holders       map[*Peer]struct{} // the peers that have opened it; guarded by the engine's mu
}

// Register makes a segment of the caller's memory, from the Go heap or from mmap. The memory must hold no Go pointers,
// and a mapping must stay until the segment is closed. It counts against the limit on locked memory once for each port.
//
// Peers open the segment by its name, of at most 1,024 bytes, and get the remote rights in access. A segment without a
// name is only for this side's batches. To be the destination of a read, a segment needs uverbs.LocalWrite, which
// uverbs.RemoteWrite implies.
//
// A segment that is larger than a device's largest region is cut into up to 512 regions, of 512 MiB each on Soft-RoCE.
// If any port cannot register the memory, Register undoes its work on the others, and leaves the memory and the engine
// as they were.
func (e *Engine) Register(name string, buf []byte, access uverbs.Access) (*Segment, error) {
	return e.add(&Segment{name: name, size: len(buf), access: access, memory: buf,
		registerPart: func(pd *uverbs.PD, offset, length int, access uverbs.Access) (*uverbs.MR, error) {
			return pd.Register(buf[offset:][:length], access)
		}})
}

// AnyNode leaves the choice of a NUMA node to the kernel.
const AnyNode = -1

// Alloc makes a segment of size zeroed bytes of the Go heap, on the given NUMA node if that has room, or on AnyNode.
// The memory starts on a page boundary, and from 4 MiB on uses huge pages where the kernel has them. The name and
// access are as in Register.
func (e *Engine) Alloc(name string, size, node int, access uverbs.Access) (*Segment, error) {
	const hugePage = 2 << 20
	system, alignment := e.ports[0].system, os.Getpagesize()
	// The runtime answers an impossible allocation by ending the process.
	if most := int(min(system.Memory().Physical, math.MaxInt-2*hugePage)); size <= 0 || size > most {
		return nil, e.cannotRegister(name, fault.OutOfRange("size", size, most, "its size is %d bytes, but must be between 1 and the machine's memory of %d", size, most))
	}
	if size >= 2*hugePage {
		alignment = hugePage
	}
	block := make([]byte, size+2*alignment)
	pages := block[-kernel.Address(block)&uint64(alignment-1):][:(size+alignment-1)&^(alignment-1)]
	if alignment == hugePage {
		system.AdviseHugePages(pages)
	}
	if node != AnyNode {
		if err := numa.Place(pages, node); err != nil {
			return nil, e.cannotRegister(name, err)
		}
	}
	return e.Register(name, pages[:size:size], access)
}

// RegisterDeviceMemory makes a segment of memory that is known only by its address, such as GPU memory with the module
// nvidia-peermem. The engine never reads or writes it with the CPU. Use Segment.Near to say where the memory is. The
// name and access are as in Register.
func (e *Engine) RegisterDeviceMemory(name string, addr uintptr, size int, access uverbs.Access) (*Segment, error) {
	return e.add(&Segment{name: name, size: size, access: access,
		registerPart: func(pd *uverbs.PD, offset, length int, access uverbs.Access) (*uverbs.MR, error) {
			return pd.RegisterDeviceMemory(addr+uintptr(offset), uint64(length), access)
		}})
}

// RegisterDMABuf is like RegisterDeviceMemory, for size bytes at offset of a dma-buf, which is a descriptor for another
// device's memory. The caller may close fd afterwards.
func (e *Engine) RegisterDMABuf(name string, fd int, offset uint64, size int, access uverbs.Access) (*Segment, error) {
	own, release, err := duplicate(fd) // a device that comes back needs it again
	if err != nil {
		return nil, e.cannotRegister(name, err)
	}
	s, err := e.add(&Segment{name: name, size: size, access: access, releaseSource: release,
		registerPart: func(pd *uverbs.PD, from, length int, access uverbs.Access) (*uverbs.MR, error) {
			return pd.RegisterDMABuf(own, offset+uint64(from), uint64(length), access)
		}})
	if err != nil {
		return nil, errors.Join(err, release())
	}
	return s, nil
}

func (e *Engine) add(s *Segment) (*Segment, error) {
	s.engine, s.registrations, s.holders = e, make([]atomic.Pointer[registration], len(e.ports)), map[*Peer]struct{}{}
	s.close = sync.OnceValue(s.withdraw)
	if s.access&uverbs.RemoteWrite != 0 {
		s.access |= uverbs.LocalWrite
	}
	e.registering.RLock()
	defer e.registering.RUnlock()
	err := s.registerEverywhere()
	if err == nil {
		s.distances.Store(e.distancesTo(s.memory))
		err = e.list(s)
	}
	if err != nil {
		return nil, errors.Join(e.cannotRegister(s.name, err), s.deregister())
	}
	return s, nil
}

func (e *Engine) cannotRegister(name string, cause error) error {
	err := fmt.Errorf("transfer: register segment %.*q: %w", maxName, name, cause)
	e.countFailure(failedCall, err)
	return err
}

func (s *Segment) registerEverywhere() error {
	s.engine.mu.Lock()
	refusal := s.engine.checkName(s.name) // before the slow work of pinning, which could fail for a less telling reason
	s.engine.mu.Unlock()
	switch {
	case refusal != nil:
		return refusal
	case s.size <= 0:
		return fault.Invalid("it has %d bytes, and needs at least one", s.size)
	case len(s.name) > maxName:
		return fault.Exceeded("name", len(s.name), maxName, "its name has %d bytes, and the limit is %d", len(s.name), maxName)
	}
	lost := fault.Explain(uverbs.ErrDeviceLost, "the engine has lost all its devices; try again when one is back")
	for i, p := range s.engine.ports {
		a := p.adapter.Load()
		if a == nil {
			continue
		}
		r, err := a.register(s)
		if _, gone := a.device.Attr(); err != nil && gone == nil {
			return p.explainRegistration(err)
		}
		if err == nil {
			lost = nil
		}
		s.registrations[i].Store(r) // a port that is losing its device registers the segment when that is back
	}
	return lost
}

// checkName returns why the engine cannot take a segment of that name now. The caller holds mu.
func (e *Engine) checkName(name string) error {
	switch {
	case e.ctx.Err() != nil:
		return errEngineClosed
	case e.named[name] != nil:
		return fault.Invalid("the engine has a segment of that name; close that first, or choose another")
	}
	return nil
}

// list makes a registered segment known to the engine, and to the peers that ask for its name.
func (e *Engine) list(s *Segment) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := e.checkName(s.name); err != nil {
		return err
	}
	if s.name != "" {
		e.named[s.name] = s
	}
	e.lastSegment++
	s.id, e.segments[s] = e.lastSegment, struct{}{}
	return nil
}

// Bytes returns the segment's memory, which stays valid after Close. It is nil for device memory and for a dma-buf.
func (s *Segment) Bytes() []byte { return s.memory }

// Len returns the segment's size in bytes.
func (s *Segment) Len() int { return s.size }

// A Local is a range of a Segment.
type Local struct {
	segment  *Segment
	from, to int
}

// Slice returns bytes from to to-1 of the segment. Bad bounds are reported by the Submit of a batch that uses them.
func (s *Segment) Slice(from, to int) Local { return Local{s, from, to} }

// Close deregisters the segment, and frees its name. Batches of either side that still need it fail with ErrNoSegment,
// and all others go on. When Close returns, no device can access the memory.
//
// Close waits for this side's requests in flight. If a peer has not stopped using the segment after a second, the
// engine cuts that peer's rails, and the peer reconnects them by itself.
func (s *Segment) Close() error { return s.close() }

// revokeTime is how long a peer has to stop using a segment, before its rails are cut.
const revokeTime = time.Second

func (s *Segment) withdraw() error {
	e := s.engine
	e.mu.Lock()
	s.closed.Store(true)
	delete(e.named, s.name)
	holders := slices.Collect(maps.Keys(s.holders))
	for _, p := range holders {
		delete(p.granted, s.id)
	}
	clear(s.holders)
	e.mu.Unlock()

	var users sync.WaitGroup
	for _, p := range e.allPeers() {
		p.mu.Lock()
		p.quiesce(&users, func(r route) bool { return r.local == s })
		p.mu.Unlock()
	}
	// Deregistering would stop the peers too, but a device may soon give their key to other memory.
	ctx, cancel := context.WithTimeout(context.Background(), revokeTime)
	defer cancel()
	errs := make([]error, len(holders))
	for i, p := range holders {
		users.Go(func() {
			if p.callWithin(ctx, p.revoking, kindRevoke, &revokeMessage{s.id}, nil) != nil {
				errs[i] = p.cutInbound(false, s)
			}
		})
	}
	users.Wait()

	e.registering.RLock()
	defer e.registering.RUnlock()
	errs = append(errs, s.deregister())
	if s.releaseSource != nil {
		errs = append(errs, s.releaseSource())
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.segments, s)
	return errors.Join(errs...)
}

func (s *Segment) deregister() error {
	var errs []error
	for i := range s.registrations {
		errs = append(errs, s.registrations[i].Swap(nil).close())
	}
	return errors.Join(errs...)
}
