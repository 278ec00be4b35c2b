package connectx

import (
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// Start starts a model. It works on Linux only.
func Start(options Options) (*Model, error) {
	if err := options.check(); err != nil {
		return nil, err
	}
	m := &Model{failures: make([]error, options.CardCount())}
	for range socketProxy + options.CardCount() {
		fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			closeAll(append(m.ours, m.Files...))
			return nil, fmt.Errorf("start the ConnectX model: %w", err)
		}
		m.ours = append(m.ours, os.NewFile(uintptr(fds[0]), "connectx"))
		m.Files = append(m.Files, os.NewFile(uintptr(fds[1]), "qemu"))
	}
	qtest := m.ours[socketInterrupts]
	m.fabric = newFabric(options, func(address uint64, data uint32) {
		fmt.Fprintf(qtest, "writel %#x %#x\n", address, data)
	})
	m.serving.Go(func() { _, _ = io.Copy(io.Discard, qtest) }) // the device never waits for qtest's "OK"
	m.serving.Go(func() { m.fabric.serveControl(m.ours[socketControl]) })
	for i, card := range m.fabric.cards {
		m.serving.Go(func() {
			p := &proxy{device: card, socket: int(m.ours[socketProxy+i].Fd())}
			if err := p.serve(); !hungUp(err) {
				m.failures[i] = fmt.Errorf("the ConnectX model lost QEMU: %w", err)
			}
		})
	}
	return m, nil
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
	device  *device
	socket  int
	space   [4096]byte
	control [256]byte
	unread  []byte // a part of space
	fds     []int  // received and not yet used
}

func (p *proxy) serve() error {
	d := p.device
	defer func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.halt()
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
		d.mu.Lock()
		err := p.handle(native.Uint32(header[:]), payload[:])
		d.mu.Unlock()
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
	d := p.device
	configOffset, configSize := uint64(native.Uint32(payload)), uint64(min(native.Uint32(payload[8:]), 4))
	barOffset, barBytes := native.Uint64(payload)%barSize, uint64(min(native.Uint32(payload[16:]), 8))
	switch kind {
	case proxyMemory:
		defer p.closeFDs()
		return p.mapRAM(payload)
	case proxyInterruptFiles:
		p.closeFDs()
		return nil
	case proxyConfigWrite:
		d.configWrite(configOffset, payload[4:][:configSize])
		return p.reply(0)
	case proxyConfigRead:
		return p.reply(d.configRead(configOffset, configSize))
	case proxyBarWrite:
		d.barWrite(barOffset, payload[8:][:barBytes])
		if d.options.Lockstep {
			d.settle()
		}
		defer d.settle() // otherwise the guest runs on while the device works
		return p.reply(0)
	case proxyBarRead:
		return p.reply(d.barRead(barOffset, barBytes))
	case proxyReset:
		d.restart()
		return p.reply(0)
	}
	return fmt.Errorf("unknown message %d", kind)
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
		p.device.ram = append(p.device.ram, region{column(0), data})
	}
	return nil
}

func (p *proxy) unmap() {
	for _, r := range p.device.ram {
		_ = unix.Munmap(r.data) // fails only for memory that is not mapped
	}
	p.device.ram = nil
}

func (p *proxy) closeFDs() {
	for _, fd := range p.fds {
		unix.Close(fd)
	}
	p.fds = nil
}
