package mlx5

import (
	"errors"
	"runtime"
	"sync"
	"syscall"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

type context struct {
	provider.Defaults
	// qps is indexed by the user index, which the device echoes in every completion.
	qps    provider.Table[QP]
	limits abi.MLX5AllocUContextResp

	pageSize  int
	registers registerPool
	records   recordPool
	clockPage []byte // nil if the device has no clock
	dmaBuf    bool
}

// Driver is the provider's entry in the list of package uverbs.
var Driver = provider.Driver{ID: abi.DriverMLX5, Name: "mlx5", Open: open}

func open(k *kernel.Context) (provider.Context, error) {
	if !hasDoorbells {
		return nil, fault.Unsupported("mlx5 devices need Linux on amd64 or arm64, not %s on %s", runtime.GOOS, runtime.GOARCH)
	}
	if version := k.Device.DriverABI; version != abi.MLX5ABIVersion {
		return nil, fault.Unsupported("the mlx5 driver speaks version %d of its interface, and this release only %d; upgrade pureverbs",
			version, abi.MLX5ABIVersion)
	}
	c := &context{Defaults: provider.Defaults{Kernel: k}}
	if err := c.start(); err != nil {
		return nil, err
	}
	if err := c.registers.open(k, &c.limits); err != nil {
		return nil, err
	}
	// A UAR is mapped as one page of the kernel's, which rings must be aligned to.
	c.pageSize = len(c.registers.pages[0])
	c.records = recordPool{file: k.File, pageSize: c.pageSize, stride: max(int(c.limits.CacheLineSize), blockSize)}
	c.mapClock()
	c.dmaBuf = hasDMABuf(k)
	return c, nil
}

var errOldKernel = fault.Unsupported("this kernel cannot allocate doorbell pages on demand; mlx5 devices need Linux 5.7 or later")

func (c *context) start() error {
	if !c.Kernel.HasIoctl() { // such a kernel may not even take the request
		return errOldKernel
	}
	// The kernel checks the counts of registers even where, as here, it leaves their allocation to us.
	const totalRegisters, lowLatencyRegisters = 16, 4
	request := abi.MLX5AllocUContextReqV2{
		TotalNumBFRegs: totalRegisters, NumLowLatencyBFRegs: lowLatencyRegisters,
		MaxCQEVersion: 1, LibCaps: abi.MLX5LibCap4KUAR | abi.MLX5LibCapDynUAR,
	}
	switch err := c.Kernel.Start(kernel.DriverData{In: kernel.Bytes(&request), Out: kernel.Bytes(&c.limits)}); {
	case err != nil:
		return err
	case c.limits.TotBFRegs != 0: // it has ignored MLX5LibCapDynUAR
		return errOldKernel
	case c.limits.CQEVersion != 1:
		return fault.Unsupported("the device writes completions of version %d, not 1; it needs newer firmware, or is older than ConnectX-4", c.limits.CQEVersion)
	}
	return nil
}

// hasDMABuf reports whether the driver can register a dma-buf. It follows the
// exporter's moves with the machinery of on-demand paging, so it needs that too.
func hasDMABuf(k *kernel.Context) bool {
	if device, err := k.QueryDevice(kernel.DriverData{}); err != nil || device.ODPCaps.GeneralCaps&abi.ODPSupport == 0 {
		return false
	}
	// A kernel that has the method refuses a call without arguments as invalid.
	return errors.Is(k.File.Call(&kernel.Method{Object: abi.ObjectMR, ID: abi.MethodRegDMABufMR}), syscall.EINVAL)
}

// ethernet reports whether the ports are RoCE. The kernel gives an inline mode for those alone.
func (c *context) ethernet() bool { return c.limits.EthMinInline != abi.MLX5UserInlineModeNA }

// maxWQESize returns the size of the largest request that the device reads.
func (c *context) maxWQESize() uint32 {
	return min(uint32(c.limits.MaxSQDescSz), maxSegments*segmentSize)
}

// maxRecvSegments returns the segments of the largest receive that the device reads, which is a power of two.
func (c *context) maxRecvSegments() uint32 {
	return provider.RingSize(uint32(c.limits.MaxRQDescSz)/segmentSize+1) / 2
}

func (c *context) Caps() provider.Caps {
	// The limit holds for RC, UC and UD, of which a datagram has the longest header. DC's is a segment longer.
	maxInline := int(c.maxWQESize()) - datagramSegments*segmentSize - inlineHeaderSize
	services := provider.InfiniBand(provider.AllOps &^ provider.Ops(work.OpFlush, work.OpAtomicWrite)) // the device has no WQE for these
	initiator, target := provider.DC()
	initiator.Probe = sync.OnceValue(c.probeDC)
	target.Probe = initiator.Probe
	services[provider.DCI], services[provider.DCT] = initiator, target
	return provider.Caps{
		Services: services, MaxInline: max(maxInline, 0), Timestamps: c.clockPage != nil, DMABuf: c.dmaBuf, LockedRings: true, HoldsSharedReceives: true,
	}
}

func (c *context) AllocPD() (provider.PD, error) {
	var resp abi.MLX5AllocPDResp
	handle, err := c.Kernel.AllocPD(kernel.DriverData{Out: kernel.Bytes(&resp)})
	return provider.PD{Handle: handle, Number: resp.PDN}, err
}

// Close unmaps the pages that queues shared. Their kernel objects end with the device.
func (c *context) Close() error {
	file := c.Kernel.File
	return errors.Join(unmap(file, c.clockPage), unmap(file, c.registers.pages...), unmap(file, c.records.pages...))
}
