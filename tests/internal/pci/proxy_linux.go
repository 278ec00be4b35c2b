package pci

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

var native = binary.NativeEndian

// Start starts the model that build returns, whose cards raise their interrupts through signal. It works on Linux only.
func Start(build func(signal Signal) Model) (*Bus, error) {
	b := new(Bus)
	b.model = build(func(address uint64, data uint32) {
		fmt.Fprintf(b.ours[socketInterrupts], "writel %#x %#x\n", address, data)
	})
	m := &b.model
	b.failures = make([]error, len(m.Cards))
	for range socketProxy + len(m.Cards) {
		fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			closeAll(append(b.ours, b.Files...))
			return nil, fmt.Errorf("start the %s model: %w", m.Name, err)
		}
		b.ours = append(b.ours, os.NewFile(uintptr(fds[0]), "model"))
		b.Files = append(b.Files, os.NewFile(uintptr(fds[1]), "qemu"))
	}
	b.serving.Go(func() { _, _ = io.Copy(io.Discard, b.ours[socketInterrupts]) }) // a device never waits for qtest's "OK"
	b.serving.Go(func() { m.Control(b.ours[socketControl]) })
	for i, card := range m.Cards {
		b.serving.Go(func() {
			p := &proxy{model: m, device: card, function: card.Function(), socket: int(b.ours[socketProxy+i].Fd())}
			if err := p.serve(); !hungUp(err) {
				b.failures[i] = fmt.Errorf("the %s model lost QEMU: %w", m.Name, err)
			}
		})
	}
	return b, nil
}

func hungUp(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, unix.ECONNRESET) || errors.Is(err, unix.EPIPE)
}

// The messages of QEMU's multi-process protocol. Each has a header of a 32-bit
// kind, padding and a 64-bit size, in the host's byte order.
const (
	proxyMemory = iota
	proxyReturn
	proxyConfigWrite
	proxyConfigRead
	proxyBarWrite
	proxyBarRead
	proxyInterruptFiles
	proxyReset

	proxyHeaderSize = 16
	proxyRegions    = 8
	proxyMaxPayload = 3 * 8 * proxyRegions
)

type proxy struct {
	model    *Model
	device   Device
	function *Function
	socket   int
	space    [4096]byte
	control  [256]byte
	unread   []byte // a part of space
	fds      []int  // received and not yet used
}

func (p *proxy) serve() error {
	defer func() {
		p.model.Lock.Lock()
		defer p.model.Lock.Unlock()
		p.device.Halt()
		p.unmap()
		p.closeFDs()
		_ = unix.Shutdown(p.socket, unix.SHUT_RDWR) // so that QEMU does not wait for a reply
	}()
	for {
		var header [proxyHeaderSize]byte
		var payload [proxyMaxPayload]byte
		if err := p.read(header[:]); err != nil {
			return err
		}
		size := native.Uint64(header[8:])
		if size > proxyMaxPayload {
			return fmt.Errorf("a message has %d bytes", size)
		}
		if err := p.read(payload[:size]); err != nil {
			return err
		}
		p.model.Lock.Lock()
		err := p.handle(native.Uint32(header[:]), payload[:])
		p.model.Lock.Unlock()
		if err != nil {
			return err
		}
	}
}

// read fills b, and collects the descriptors that arrive on the way.
func (p *proxy) read(b []byte) error {
	for {
		n := copy(b, p.unread)
		if b, p.unread = b[n:], p.unread[n:]; len(b) == 0 {
			return nil
		}
		n, controlSize, _, _, err := unix.Recvmsg(p.socket, p.space[:], p.control[:], unix.MSG_CMSG_CLOEXEC)
		switch {
		case err == unix.EINTR:
			continue
		case err != nil:
			return err
		case n == 0:
			return io.EOF
		}
		p.unread = p.space[:n]
		messages, err := unix.ParseSocketControlMessage(p.control[:controlSize])
		if err != nil {
			return err
		}
		for _, m := range messages {
			fds, err := unix.ParseUnixRights(&m)
			if err != nil {
				return err
			}
			p.fds = append(p.fds, fds...)
		}
	}
}

func (p *proxy) handle(kind uint32, payload []byte) error {
	configOffset, configSize := uint64(native.Uint32(payload)), uint64(min(native.Uint32(payload[8:]), 4))
	address, barBytes := native.Uint64(payload), uint64(min(native.Uint32(payload[16:]), 8))
	switch kind {
	case proxyMemory:
		defer p.closeFDs()
		return p.mapRAM(payload)
	case proxyInterruptFiles:
		p.closeFDs()
		return nil
	case proxyConfigWrite:
		p.function.writeConfig(configOffset, payload[4:][:configSize])
		return p.reply(0)
	case proxyConfigRead:
		return p.reply(Load(p.function.config[:], configOffset, configSize))
	case proxyBarWrite:
		p.writeBAR(address, payload[8:][:barBytes])
		if p.model.Lockstep {
			p.device.Settle()
		}
		defer p.device.Settle() // otherwise the guest runs on while the device works
		return p.reply(0)
	case proxyBarRead:
		return p.reply(p.readBAR(address, barBytes))
	case proxyReset:
		p.device.Reset()
		return p.reply(0)
	}
	return fmt.Errorf("unknown message %d", kind)
}

func (p *proxy) writeBAR(address uint64, data []byte) {
	bar, offset, found := p.function.decode(address)
	switch table := p.function.tableAt(bar, offset); {
	case !found:
		p.model.Log.Misusef("write to %#x, which is in no BAR", address)
	case table != nil:
		copy(table, data)
		p.function.deliver()
	default:
		p.device.Write(bar, offset, data)
	}
}

func (p *proxy) readBAR(address, size uint64) uint64 {
	bar, offset, found := p.function.decode(address)
	switch table := p.function.tableAt(bar, offset); {
	case !found:
		p.model.Log.Misusef("read from %#x, which is in no BAR", address)
		return 0
	case table != nil:
		return Load(table, 0, size)
	}
	return p.device.Read(bar, offset, size)
}

func (p *proxy) reply(value uint64) error {
	var m [proxyHeaderSize + 8]byte
	native.PutUint32(m[:], proxyReturn)
	native.PutUint64(m[8:], 8)
	native.PutUint64(m[proxyHeaderSize:], value)
	for {
		if _, err := unix.Write(p.socket, m[:]); err != unix.EINTR {
			return err
		}
	}
}

// mapRAM takes a table of addresses, sizes and file offsets, with a descriptor for each region.
func (p *proxy) mapRAM(table []byte) error {
	p.unmap()
	for i, fd := range p.fds[:min(len(p.fds), proxyRegions)] {
		column := func(n int) uint64 { return native.Uint64(table[8*(n*proxyRegions+i):]) }
		data, err := unix.Mmap(fd, int64(column(2)), int(column(1)), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
		if err != nil {
			return fmt.Errorf("map the guest's RAM at %#x: %w", column(0), err)
		}
		p.function.AddRAM(column(0), data)
	}
	return nil
}

func (p *proxy) unmap() {
	for _, r := range p.function.ram {
		_ = unix.Munmap(r.data) // fails only for memory that is not mapped
	}
	p.function.ram = nil
}

func (p *proxy) closeFDs() {
	for _, fd := range p.fds {
		unix.Close(fd)
	}
	p.fds = nil
}
