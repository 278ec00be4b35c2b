package connectx

// BAR 0 holds the initialization segment, the MSI-X table and then UAR pages.
const (
	barSize  = 16 << 20
	pageSize = 4096
	firstUAR = 16

	segFirmware  = 0x00
	segInterface = 0x04
	segQueueHigh = 0x10
	segQueueLow  = 0x14
	segDoorbell  = 0x18
	segTimer     = 0x1000
	segHealth    = 0x1010

	msixTable      = 0x4000
	msixPending    = 0x5000
	msixEntrySize  = 16
	msixVectors    = 16
	msixCapability = 0x40 // in configuration space
)

// A pciFunction is what the bus sees of the device.
type pciFunction struct {
	config, writable [256]byte
	registers        [msixPending + 8]byte
	pending          [msixVectors]bool
	signal           func(address uint64, data uint32)
}

func newPCIFunction(signal func(address uint64, data uint32), infiniBand bool) pciFunction {
	const mellanox, connectX5VF = 0x15b3, 0x1018
	p, class := pciFunction{signal: signal}, uint32(0x0200) // an Ethernet controller
	if infiniBand {
		class = 0x0207
	}
	for _, r := range []struct{ offset, value, writable uint32 }{
		{0x00, connectX5VF<<16 | mellanox, 0},
		{0x04, 0x0010 << 16, 0x0406}, // has capabilities; memory, bus master and INTx can be switched
		{0x08, class << 16, 0},
		{0x10, 0, 1<<32 - barSize},
		{0x2c, 1<<16 | mellanox, 0},
		{0x34, msixCapability, 0},
		{msixCapability, (msixVectors-1)<<16 | 0x11, 0xc000 << 16},
		{msixCapability + 4, msixTable, 0},
		{msixCapability + 8, msixPending, 0},
	} {
		le.PutUint32(p.config[r.offset:], r.value)
		le.PutUint32(p.writable[r.offset:], r.writable)
	}
	be.PutUint32(p.registers[segFirmware:], 35<<16|16)   // 16.35
	be.PutUint32(p.registers[segInterface:], 5<<16|1000) // command interface 5, firmware 16.35.1000
	for v := range msixVectors {
		p.registers[msixTable+msixEntrySize*v+12] = 1 // masked
	}
	return p
}

// load reads up to 8 bytes as the bus does. Whatever lies outside b reads as zero.
func load(b []byte, offset, size uint64) uint64 {
	var v [8]byte
	if offset < uint64(len(b)) {
		copy(v[:min(size, 8)], b[offset:])
	}
	return le.Uint64(v[:])
}

func (d *device) configRead(offset, size uint64) uint64 { return load(d.pci.config[:], offset, size) }

func (d *device) configWrite(offset uint64, data []byte) {
	p := &d.pci
	for i, b := range data {
		if at := offset + uint64(i); at < uint64(len(p.config)) {
			p.config[at] = p.config[at]&^p.writable[at] | b&p.writable[at]
		}
	}
	d.deliverInterrupts()
}

func (d *device) deliverInterrupts() {
	const enabled, masked = 0x80, 0x40
	p := &d.pci
	if p.config[msixCapability+3]&(enabled|masked) != enabled {
		return
	}
	for v, pending := range p.pending {
		if entry := p.registers[msixTable+msixEntrySize*v:]; pending && entry[12]&1 == 0 {
			p.pending[v] = false
			d.counts.Interrupts++
			p.signal(le.Uint64(entry), le.Uint32(entry[8:]))
		}
	}
}

func (d *device) barRead(offset, size uint64) uint64 {
	const interfaceDisabled = 1
	r, now := d.pci.registers[:], d.clock()
	be.PutUint64(r[segTimer:], now)
	be.PutUint32(r[segHealth:], uint32(now>>20)&0xffffff) // the driver wants to see it move
	r[segQueueLow+3] = logCommandSlots<<4 | logCommandSize
	if d.halted {
		r[segQueueLow+2] |= interfaceDisabled // what the driver's health poll takes as fatal
	}
	return load(r, offset, size)
}

// barWrite does the part of a write that needs the guest to stand still: it checks
// doorbells against memory as it is now. The requests they announce wait for settle.
func (d *device) barWrite(offset uint64, data []byte) {
	switch {
	case offset >= firstUAR*pageSize:
		if !d.halted {
			d.uarWrite(offset/pageSize, offset%pageSize, data)
		}
	case offset == segDoorbell && len(data) == 4:
		if !d.halted {
			d.runCommands(be.Uint32(data))
		}
	case offset == segQueueHigh && len(data) == 4:
		copy(d.pci.registers[offset:], data)
	case offset == segQueueLow && len(data) == 4:
		// A driver starts afresh, perhaps after a reboot that tore nothing down. A
		// command EQ left over would give events to the commands that it polls for.
		copy(d.pci.registers[offset:], data)
		d.restart()
	case offset >= msixTable && offset < msixTable+msixEntrySize*msixVectors:
		copy(d.pci.registers[offset:], data)
		d.deliverInterrupts()
	default:
		d.misusef("write of %x to register %#x, which takes none", data, offset)
	}
}
