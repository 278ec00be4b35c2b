package sim

import (
	"math/rand/v2"
	"net/netip"
	"os"
	"syscall"
	"unsafe"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/kernel"
)

// EFA says what an in-process Elastic Fabric Adapter lacks.
type EFA struct {
	NoReads, NoWrites, NoInterrupts bool
	// Seed varies the order in which the device works.
	Seed uint64
}

// The limits of a published device.
const (
	efaMaxQPs       = 256
	efaMaxCQs       = 512
	efaMaxPDs       = 256
	efaMaxAHs       = 1024
	efaMaxRegions   = 1<<16 - 1 // so that a key has 24 bits
	efaMaxSends     = 4096
	efaMinSends     = 32
	efaMaxReceives  = 32768
	efaMaxCQEs      = 32768
	efaMaxBatch     = 16
	efaMaxInline    = 32
	efaMaxSendSGEs  = 2
	efaMaxRecvSGEs  = 3
	efaMaxSendBytes = 8928
	efaMaxRDMABytes = 1 << 30
)

// An adapter is the part of a Device that is an EFA. It plays both the driver and the hardware.
type adapter struct {
	EFA
	device    *Device
	qps       pool[efaQP]
	doorbells map[*uint32]func(value uint32)
	schedule
}

// NewEFA is NewDevice for an EFA. Its one GID is link-local, and addr is only the machine's.
func (f *Fabric) NewEFA(addr netip.Addr, config EFA) (*Device, error) {
	config.NoWrites = config.NoWrites || config.NoReads
	return f.addDevice(addr, func(d *Device) {
		// Numbers start at 0 and come back at once, as on the hardware.
		d.regions, d.routes = newPool[region](1, efaMaxRegions), newPool[route](0, efaMaxAHs-1)
		d.efa = &adapter{EFA: config, device: d, qps: newPool[efaQP](0, efaMaxQPs-1), doorbells: map[*uint32]func(uint32){}}
		d.efa.schedule = schedule{fabric: f, random: rand.New(rand.NewPCG(config.Seed, uint64(d.index)))}
		d.routes.lowestFirst, d.efa.qps.lowestFirst = true, true
	})
}

func (a *adapter) describe() kernel.Device {
	d := a.device
	return kernel.Device{
		Index: d.index, Name: d.name, Driver: "efa", DriverID: abi.DriverEFA, DriverABI: abi.EFAABIVersion, GUID: d.guid, NUMANode: -1,
		Ports: []kernel.Port{{Number: portNumber, Active: true}}, Node: "(in process)", Stored: a.stored,
	}
}

// subCQs is the number of rings in a CQ. The generation without writes has several.
func (a *adapter) subCQs() uint16 {
	if a.NoWrites {
		return 2
	}
	return 1
}

var efaCommands = map[uint32]command{
	abi.CmdFlagExtended | abi.ExCmdQueryDevice: query((*file).queryEFA),
	abi.CmdFlagExtended | abi.ExCmdCreateCQ:    query((*file).createEFACQ),

	abi.CmdGetContext:        query((*file).getEFAContext),
	abi.CmdQueryPort:         query((*file).queryEFAPort),
	abi.CmdAllocPD:           query((*file).allocPD),
	abi.CmdRegMR:             query((*file).regEFAMR),
	abi.CmdCreateAH:          query((*file).createEFAAH),
	abi.CmdCreateCompChannel: query((*file).createChannel),
	abi.CmdCreateQP:          query((*file).createEFAQP),
	abi.CmdModifyQP:          action((*file).modifyEFAQP),
	abi.CmdQueryQP:           query((*file).queryEFAQP),
	abi.CmdDestroyCQ:         action(func(f *file, in abi.DestroyCQ) error { return destroy[*efaCQ](f, in.CQHandle) }),
	abi.CmdDestroyQP:         action(func(f *file, in abi.DestroyQP) error { return destroy[*efaQP](f, in.QPHandle) }),
}

func (f *file) getEFAContext(in abi.GetContext, c *kernel.Command) (abi.GetContextResp, error) {
	encode(c.Driver.Out, abi.EFAAllocUContextResp{
		CmdsSuppUDataMask: abi.EFASupportsQueryDevice | abi.EFASupportsCreateAH, SubCQsPerCQ: f.device.efa.subCQs(),
		InlineBufSize: efaMaxInline, MaxLLQSize: efaMaxSends * sizeOf[efaWQE](), MaxTxBatch: efaMaxBatch, MinSQWR: efaMinSends,
	})
	return f.getContext(in, c)
}

func (f *file) queryEFA(_ abi.ExQueryDevice, c *kernel.Command) (abi.ExQueryDeviceResp, error) {
	a := f.device.efa
	driver := abi.EFAQueryDeviceResp{
		MaxSQWR: efaMaxSends, MaxRQWR: efaMaxReceives, MaxSQSGE: efaMaxSendSGEs, MaxRQSGE: efaMaxRecvSGEs,
		DeviceCaps: abi.EFACapRNRRetry | abi.EFACapCQWithSGID,
	}
	if !a.NoReads {
		driver.DeviceCaps, driver.MaxRDMASize = driver.DeviceCaps|abi.EFACapRDMARead, efaMaxRDMABytes
	}
	if !a.NoWrites {
		driver.DeviceCaps |= abi.EFACapRDMAWrite
	}
	if !a.NoInterrupts {
		driver.DeviceCaps |= abi.EFACapCQNotifications
	}
	encode(c.Driver.Out, driver)
	return abi.ExQueryDeviceResp{ResponseLength: sizeOf[abi.ExQueryDeviceResp](), Base: abi.QueryDeviceResp{
		VendorID: 0x1d0f, MaxMRSize: machineBytes, PageSizeCap: 0xfffff000, MaxMR: efaMaxRegions, MaxQP: efaMaxQPs, MaxQPWR: efaMaxSends,
		MaxSGE: efaMaxSendSGEs, MaxSGERd: 1, MaxCQ: efaMaxCQs, MaxCQE: efaMaxCQEs, MaxPD: efaMaxPDs, MaxAH: efaMaxAHs, MaxPKeys: 1, PhysPortCnt: 1,
	}}, nil
}

func (f *file) queryEFAPort(in abi.QueryPort, c *kernel.Command) (abi.QueryPortResp, error) {
	const fourLanes, edr = 2, 32
	port, err := f.queryPort(in, c)
	port.LinkLayer, port.MaxMsgSz, port.GIDTblLen, port.Flags, port.ActiveWidth, port.ActiveSpeed = 0, efaMaxSendBytes, 1, 0, fourLanes, edr
	return port, err
}

func (f *file) regEFAMR(in abi.RegMR, c *kernel.Command) (abi.RegMRResp, error) {
	supported := uint32(abi.AccessLocalWrite | abi.AccessOptionalRange)
	if !f.device.efa.NoReads {
		supported |= abi.AccessRemoteRead
	}
	if !f.device.efa.NoWrites {
		supported |= abi.AccessRemoteWrite
	}
	if in.AccessFlags&^supported != 0 {
		return abi.RegMRResp{}, syscall.EOPNOTSUPP
	}
	return f.regMR(in, c)
}

// createEFAAH asks nobody whether the address exists.
func (f *file) createEFAAH(in abi.CreateAH, c *kernel.Command) (resp abi.CreateAHResp, err error) {
	r := &route{domain: lookup[*domain](f, in.PDHandle), source: f.device.gids[0], dest: netip.AddrFrom16(in.Attr.GRH.DGID)}
	if r.domain == nil || !r.dest.IsLinkLocalUnicast() || r.dest.Is4In6() {
		return resp, syscall.EINVAL
	}
	var ok bool
	r.number, ok = f.device.routes.add(r)
	if !ok {
		return resp, syscall.ENOMEM
	}
	r.domain.children++
	encode(c.Driver.Out, abi.EFACreateAHResp{AddressHandle: uint16(r.number)})
	return abi.CreateAHResp{AHHandle: f.add(r)}, nil
}

// efaPages are the rings and registers of one queue.
type efaPages struct {
	file      *file
	keys      []uint64
	registers []*uint32
}

// offer returns whole pages for size bytes, and the key by which the program maps them.
func (p *efaPages) offer(size uint32) (unsafe.Pointer, uint64) {
	page := uint32(os.Getpagesize())
	words := make([]uint64, (size+page-1)/page*page/wordSize)
	start := unsafe.Pointer(&words[0])
	key := p.file.offer(&ring{memory: unsafe.Slice((*byte)(start), len(words)*wordSize)}).Offset
	p.keys = append(p.keys, key)
	return start, key
}

// offerDoorbell returns the key of a page that starts with a register.
func (p *efaPages) offerDoorbell(rung func(value uint32)) uint64 {
	register, key := p.offer(1)
	p.registers = append(p.registers, (*uint32)(register))
	p.file.device.efa.doorbells[(*uint32)(register)] = rung
	return key
}

func (p *efaPages) withdraw() {
	for _, key := range p.keys {
		delete(p.file.offers, key)
	}
	for _, register := range p.registers {
		delete(p.file.device.efa.doorbells, register)
	}
}

// stored is kernel.Device.Stored.
func (a *adapter) stored(register *uint32) {
	a.fabric.mu.Lock()
	defer a.fabric.mu.Unlock()
	if rung := a.doorbells[register]; rung != nil && !a.device.unplugged {
		rung(*register)
	}
}
