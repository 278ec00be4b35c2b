package connectx

import "github.com/pureverbs/pureverbs/tests/internal/pci"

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

	segSize = 0x4000 // the MSI-X table follows

	msixVectors = 16
)

// plugIn gives the device its identity on the bus.
func (d *device) plugIn(signal pci.Signal) {
	const mellanox, connectX5VF, ethernetClass, infiniBandClass = 0x15b3, 0x1018, 0x0200, 0x0207
	id := pci.Identity{Vendor: mellanox, Device: connectX5VF, Subsystem: 1, Class: ethernetClass, BARs: [6]uint32{barSize}, Vectors: msixVectors, TableOffset: segSize}
	if d.infiniBand() {
		id.Class = infiniBandClass
	}
	d.pci = pci.NewFunction(id, func(address uint64, data uint32) {
		d.counts.Interrupts++
		signal(address, data)
	})
	be.PutUint32(d.registers[segFirmware:], 35<<16|16)   // 16.35
	be.PutUint32(d.registers[segInterface:], 5<<16|1000) // command interface 5, firmware 16.35.1000
}

func (d *device) barRead(offset, size uint64) uint64 {
	const interfaceDisabled = 1
	r, now := d.registers[:], d.clock()
	be.PutUint64(r[segTimer:], now)
	be.PutUint32(r[segHealth:], uint32(now>>20)&0xffffff) // the driver wants to see it move
	r[segQueueLow+3] = logCommandSlots<<4 | logCommandSize
	if d.halted {
		r[segQueueLow+2] |= interfaceDisabled // what the driver's health poll takes as fatal
	}
	return pci.Load(r, offset, size)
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
		copy(d.registers[offset:], data)
	case offset == segQueueLow && len(data) == 4:
		// A driver starts afresh, perhaps after a reboot that tore nothing down. A
		// command EQ left over would give events to the commands that it polls for.
		copy(d.registers[offset:], data)
		d.restart()
	default:
		d.Misusef("write of %x to register %#x, which takes none", data, offset)
	}
}
