// Package pci is what the device models share: a PCI function with MSI-X and DMA, its attachment
// to QEMU, a serial port by which tests in the guest talk to a model, and reports of misuse.
package pci

import "encoding/binary"

var le = binary.LittleEndian

// An Identity is what a function's configuration space says.
type Identity struct {
	Vendor, Device, Subsystem, Class uint32
	// BARs has the size of each 32-bit BAR that exists.
	BARs [6]uint32
	// Vectors is the size of the MSI-X table, which lies at TableOffset in BAR 0. The pending bits follow a page later.
	Vectors     int
	TableOffset uint32
}

// Offsets in configuration space.
const (
	firstBAR       = 0x10
	msixCapability = 0x40
)

const (
	msixEntrySize = 16
	msixControl   = 12 // of an entry; its lowest bit masks the vector
	pendingOffset = 4096
)

// A Function is what the bus sees of a device, and what the device sees of the guest. Its device's lock guards it.
type Function struct {
	identity         Identity
	config, writable [256]byte
	table            []byte
	pending          []bool
	signal           Signal
	ram              []region
}

// A Signal sends an MSI-X message.
type Signal func(address uint64, data uint32)

// A region is a stretch of the guest's RAM.
type region struct {
	base uint64
	data []byte
}

// NewFunction returns a function with no RAM, and with all its vectors masked.
func NewFunction(id Identity, signal Signal) *Function {
	f := &Function{identity: id, table: make([]byte, id.Vectors*msixEntrySize), pending: make([]bool, id.Vectors), signal: signal}
	set := func(offset int, value, writable uint32) {
		le.PutUint32(f.config[offset:], value)
		le.PutUint32(f.writable[offset:], writable)
	}
	set(0x00, id.Device<<16|id.Vendor, 0)
	set(0x04, 0x0010<<16, 0x0406) // has capabilities; memory, bus master and INTx can be switched
	set(0x08, id.Class<<16, 0)
	set(0x2c, id.Subsystem<<16|id.Vendor, 0)
	set(0x34, msixCapability, 0)
	set(msixCapability, uint32(id.Vectors-1)<<16|0x11, 0xc000<<16)
	set(msixCapability+4, id.TableOffset, 0)
	set(msixCapability+8, id.TableOffset+pendingOffset, 0)
	for bar, size := range id.BARs {
		set(firstBAR+4*bar, 0, -size)
	}
	for vector := range id.Vectors {
		f.table[vector*msixEntrySize+msixControl] = 1
	}
	return f
}

// Load reads up to 8 bytes as the bus does. Whatever lies outside b reads as zero.
func Load(b []byte, offset, size uint64) uint64 {
	var v [8]byte
	if offset < uint64(len(b)) {
		copy(v[:min(size, 8)], b[offset:])
	}
	return le.Uint64(v[:])
}

// AddRAM lets the device reach memory at a bus address.
func (f *Function) AddRAM(base uint64, data []byte) { f.ram = append(f.ram, region{base, data}) }

// DMA returns guest memory, or nil if the range is not all RAM.
func (f *Function) DMA(address, size uint64) []byte {
	for _, r := range f.ram {
		if at := address - r.base; at < uint64(len(r.data)) && size <= uint64(len(r.data))-at {
			return r.data[at : at+size]
		}
	}
	return nil
}

// Interrupt raises a vector, now or once it is unmasked.
func (f *Function) Interrupt(vector int) {
	f.pending[vector] = true
	f.deliver()
}

func (f *Function) deliver() {
	const enabled, masked = 0x80, 0x40
	if f.config[msixCapability+3]&(enabled|masked) != enabled {
		return
	}
	for vector, pending := range f.pending {
		if entry := f.table[vector*msixEntrySize:]; pending && entry[msixControl]&1 == 0 {
			f.pending[vector] = false
			f.signal(le.Uint64(entry), le.Uint32(entry[8:]))
		}
	}
}

func (f *Function) writeConfig(offset uint64, data []byte) {
	for i, b := range data {
		if at := offset + uint64(i); at < uint64(len(f.config)) {
			f.config[at] = f.config[at]&^f.writable[at] | b&f.writable[at]
		}
	}
	f.deliver()
}

// decode turns a bus address into a BAR and an offset.
func (f *Function) decode(address uint64) (bar int, offset uint64, found bool) {
	for bar, size := range f.identity.BARs {
		if offset := address - uint64(le.Uint32(f.config[firstBAR+4*bar:])); offset < uint64(size) {
			return bar, offset, true
		}
	}
	return 0, 0, false
}

// tableAt returns the MSI-X table from an offset in a BAR on, or nil if that lies elsewhere.
func (f *Function) tableAt(bar int, offset uint64) []byte {
	if at := offset - uint64(f.identity.TableOffset); bar == 0 && at < uint64(len(f.table)) {
		return f.table[at:]
	}
	return nil
}
