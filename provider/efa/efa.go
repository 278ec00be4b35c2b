// Package efa is the provider, or user-space driver, for AWS's Elastic Fabric Adapter (EFA).
// It offers unreliable datagrams (UD) and scalable reliable datagrams (SRD). The kernel allocates the rings, which are
// the queues' memory. This package writes requests straight into the device's memory, and tells the device of them
// by a store to a register (a doorbell), so the data path makes no system call.
//
// Package uverbs picks it by the device's driver. Its entry points take internal
// types, so no other module can call them, and they may change in any release.
// It opens real devices only on amd64 and arm64, and takes the CPU to be little-endian.
package efa

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync/atomic"
	"syscall"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

type context struct {
	provider.Defaults
	rings   abi.EFAAllocUContextResp
	limits  abi.EFAQueryDeviceResp
	maxSend uint32 // bytes, which is one packet
	dmaBuf  bool

	qps qpTable
	// nextTags has both of each place's last queue pair, so that its successor's differ from those of its late completions.
	nextTags []atomic.Uint32
	senders  senderTable
}

// Driver is the provider's entry in the list of package uverbs.
var Driver = provider.Driver{ID: abi.DriverEFA, Name: "efa", Open: open}

func open(k *kernel.Context) (provider.Context, error) {
	if !hasBarriers && k.Device.Stored == nil {
		return nil, fault.Unsupported("EFA devices need Linux on amd64 or arm64, not %s on %s", runtime.GOOS, runtime.GOARCH)
	}
	if version := k.Device.DriverABI; version != abi.EFAABIVersion {
		return nil, fault.Unsupported("the efa driver speaks version %d of its interface, and this release only %d; upgrade pureverbs", version, abi.EFAABIVersion)
	}
	c := &context{Defaults: provider.Defaults{Kernel: k}}
	// The kernel refuses a program that does not promise to heed these two limits.
	request := abi.EFAAllocUContext{CompMask: abi.EFAAllocUContextTxBatch | abi.EFAAllocUContextMinSQWR}
	if err := k.Start(kernel.DriverData{In: kernel.Bytes(&request), Out: kernel.Bytes(&c.rings)}); err != nil {
		return nil, err
	}
	const needed = abi.EFASupportsQueryDevice | abi.EFASupportsCreateAH
	if c.rings.CmdsSuppUDataMask&needed != needed {
		return nil, fault.Unsupported("this kernel's efa driver does not tell the device's limits and address handles; upgrade it")
	}
	device, err := k.QueryDevice(kernel.DriverData{Out: kernel.Bytes(&c.limits)})
	if err != nil {
		return nil, fmt.Errorf("query its limits: %w", err)
	}
	port, err := k.QueryPort(1)
	if err != nil {
		return nil, fmt.Errorf("query its port: %w", err)
	}
	c.maxSend = port.LegacyResp.MaxMsgSz
	c.qps = newQPTable(min(device.Base.MaxQP, maxNumber+1))
	c.nextTags = make([]atomic.Uint32, c.qps.mask+1)
	c.senders.known.Store(new([]gid))
	// A kernel that has the method refuses a call without arguments as invalid.
	c.dmaBuf = !c.simulated() && errors.Is(k.File.Call(&kernel.Method{Object: abi.ObjectMR, ID: abi.MethodRegDMABufMR}), syscall.EINVAL)
	return c, nil
}

func (c *context) has(capability uint32) bool { return c.limits.DeviceCaps&capability != 0 }

func (c *context) Caps() provider.Caps {
	maxInline := min(uint32(c.rings.InlineBufSize), inlineSize)
	send := provider.OpLimits{MaxSGE: min(uint32(c.limits.MaxSQSGE), sendSGEs), MaxInline: maxInline, MaxLen: c.maxSend}
	oneSided := provider.OpLimits{MinSGE: 1, MaxSGE: 1, MaxLen: c.limits.MaxRDMASize}
	ud := provider.Service{
		QPType: abi.QPTUD, Ops: provider.Ops(work.OpSend, work.OpSendImm), Attrs: abi.QPAttrQKey, RecvHeader: provider.DatagramHeader,
		MaxQPN: maxNumber, Addressed: true, Unordered: true, Tolerant: true,
		Limits: map[work.Op]provider.OpLimits{
			work.OpSend: send, work.OpSendImm: send, work.OpRead: oneSided, work.OpWrite: oneSided, work.OpWriteImm: oneSided,
		},
	}
	srd := ud
	srd.QPType, srd.Reliable, srd.RecvHeader = abi.QPTDriver, true, 0
	if c.has(abi.EFACapRNRRetry) {
		srd.Attrs |= abi.QPAttrRNRRetry
	}
	if c.has(abi.EFACapRDMARead) {
		srd.Ops |= provider.Ops(work.OpRead)
	}
	if c.has(abi.EFACapRDMAWrite) {
		srd.Ops |= provider.Ops(work.OpWrite, work.OpWriteImm)
	}
	return provider.Caps{
		Services:  map[provider.Transport]provider.Service{provider.UD: ud, provider.SRD: srd},
		MaxInline: int(maxInline), MaxMessage: max(c.maxSend, c.limits.MaxRDMASize),
		DMABuf: c.dmaBuf, FixedCQs: true, NamesSendersByAH: true, NoInterrupts: !c.has(abi.EFACapCQNotifications),
	}
}

// QueryQP asks for the few attributes that the driver has.
func (c *context) QueryQP(qp provider.QP) (abi.QueryQPResp, error) {
	return c.Kernel.QueryQP(qp.Handle(), abi.QPAttrState|abi.QPAttrPKeyIndex|abi.QPAttrPort|abi.QPAttrSQPSN|qp.Sends().Service.Attrs)
}

// wholePages rounds size up, since the kernel takes only the exact length for a mapping.
func wholePages(size uint32) uint64 {
	page := uint64(os.Getpagesize())
	return (uint64(size) + page - 1) / page * page
}
