package sim

import (
	"syscall"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/kernel"
)

type methodID struct{ object, method uint16 }

// destroyMethods take the handle as their first attribute.
var destroyMethods = map[methodID]func(*file, uint32) error{
	{abi.ObjectPD, abi.MethodPDDestroy}:   destroy[*domain],
	{abi.ObjectMR, abi.MethodMRDestroy}:   destroy[*region],
	{abi.ObjectMW, abi.MethodMWDestroy}:   destroy[*window],
	{abi.ObjectAH, abi.MethodAHDestroy}:   destroy[*route],
	{abi.ObjectCQ, abi.MethodCQDestroy}:   destroy[*completionQueue],
	{abi.ObjectQP, abi.MethodQPDestroy}:   destroy[*queuePair],
	{abi.ObjectSRQ, abi.MethodSRQDestroy}: destroy[*sharedQueue],
}

var methods = map[methodID]func(*file, arguments) error{
	{abi.ObjectDevice, abi.MethodGetContext}:          (*file).getContextMethod,
	{abi.ObjectDevice, abi.MethodQueryPort}:           (*file).queryPortMethod,
	{abi.ObjectDevice, abi.MethodQueryGIDTable}:       (*file).queryGIDsMethod,
	{abi.ObjectAsyncEvent, abi.MethodAsyncEventAlloc}: (*file).allocAsyncMethod,
	{abi.ObjectCQ, abi.MethodCQCreate}:                (*file).createCQMethod,
	{abi.ObjectQP, abi.MethodQPCreate}:                (*file).createQPMethod,
	{abi.ObjectSRQ, abi.MethodSRQCreate}:              (*file).createSRQMethod,
	{abi.ObjectMR, abi.MethodRegDMABufMR}:             func(*file, arguments) error { return syscall.EOPNOTSUPP },
}

func (f *file) call(m *kernel.Method) error {
	id, args := methodID{m.Object, m.ID}, arguments{m}
	switch {
	case len(m.Attrs) == 0:
		return syscall.EINVAL
	case id == methodID{abi.ObjectDevice, abi.MethodInvokeWrite}:
		c := args.command()
		c.ID, c.In, c.Out = uint32(args.constant(abi.AttrWriteCmd)), args.data(abi.AttrCoreIn), args.data(abi.AttrCoreOut)
		return f.run(c)
	case f.device.efa != nil && id != methodID{abi.ObjectDevice, abi.MethodQueryGIDTable}:
		return syscall.EPROTONOSUPPORT // the commands do the same
	case destroyMethods[id] != nil:
		return destroyMethods[id](f, uint32(m.Attrs[0].Value))
	case methods[id] == nil:
		return syscall.EPROTONOSUPPORT
	case f.device.unplugged:
		return syscall.EIO
	case f.started == (id == methodID{abi.ObjectDevice, abi.MethodGetContext}):
		return syscall.EINVAL
	}
	return methods[id](f, args)
}

// arguments reads and fills the attributes of a method.
type arguments struct{ *kernel.Method }

// absent is the handle of an attribute that is not there. It names nothing.
const absent = ^uint32(0)

func (a arguments) data(id uint16) []byte {
	if attr := a.Attr(id); attr != nil {
		return attr.Data
	}
	return nil
}

func (a arguments) number(id uint16) uint32   { return decode[uint32](a.data(id)) }
func (a arguments) constant(id uint16) uint64 { return decode[uint64](a.data(id)) }

func (a arguments) handle(id uint16) uint32 {
	if attr := a.Attr(id); attr != nil {
		return uint32(attr.Value)
	}
	return absent
}

// setHandle returns a new object through the first attribute.
func (a arguments) setHandle(handle uint32) { a.Attrs[0].Value = uint64(handle) }

// command returns a command with the method's driver data and memory.
func (a arguments) command() *kernel.Command {
	return &kernel.Command{Driver: kernel.DriverData{In: a.data(abi.AttrUHWIn), Out: a.data(abi.AttrUHWOut)}, Memory: a.Memory}
}

func (f *file) getContextMethod(a arguments) error {
	f.started = true
	encode(a.data(abi.AttrGetContextNumCompVectors), uint32(compVectors))
	encode(a.data(abi.AttrGetContextCoreSupport), uint64(abi.CoreSupportOptionalMRAccess))
	return nil
}

func (f *file) allocAsyncMethod(a arguments) error {
	f.async = f.newStream(sizeOf[abi.AsyncEventDesc]())
	a.setHandle(f.async.fd)
	return nil
}

func (f *file) queryPortMethod(a arguments) error {
	resp, err := f.queryPort(abi.QueryPort{PortNum: uint8(a.constant(abi.AttrQueryPortPortNum))}, nil)
	encode(a.data(abi.AttrQueryPortResp), abi.QueryPortRespEx{LegacyResp: resp, ActiveSpeedEx: uint32(resp.ActiveSpeed)})
	return err
}

func (f *file) queryGIDsMethod(a arguments) error {
	table, room, stride := f.device.gidTable(), a.data(abi.AttrQueryGIDTableRespEntries), int(sizeOf[abi.GIDEntry]())
	if a.constant(abi.AttrQueryGIDTableEntrySize) != uint64(stride) || len(room) < len(table)*stride {
		return syscall.EINVAL
	}
	for i, entry := range table {
		encode(room[i*stride:], entry)
	}
	encode(a.data(abi.AttrQueryGIDTableRespNumEntries), uint64(len(table)))
	return nil
}

func (f *file) createCQMethod(a arguments) error {
	resp, err := f.createCQ(abi.ExCreateCQ{
		UserHandle: a.constant(abi.AttrCreateCQUserHandle), CQE: a.number(abi.AttrCreateCQCQE), Flags: a.number(abi.AttrCreateCQFlags),
		CompVector: a.number(abi.AttrCreateCQCompVector), CompChannel: int32(a.handle(abi.AttrCreateCQCompChannel)),
	}, a.command())
	a.setHandle(resp.Base.CQHandle)
	encode(a.data(abi.AttrCreateCQRespCQE), resp.Base.CQE)
	return err
}

func (f *file) createQPMethod(a arguments) error {
	caps := decode[abi.QPCap](a.data(abi.AttrCreateQPCap))
	in := abi.CreateQP{
		UserHandle: a.constant(abi.AttrCreateQPUserHandle), QPType: uint8(a.constant(abi.AttrCreateQPType)),
		PDHandle: a.handle(abi.AttrCreateQPPDHandle), SRQHandle: a.handle(abi.AttrCreateQPSRQHandle),
		SendCQHandle: a.handle(abi.AttrCreateQPSendCQHandle), RecvCQHandle: a.handle(abi.AttrCreateQPRecvCQHandle),
		MaxSendWR: caps.MaxSendWR, MaxRecvWR: caps.MaxRecvWR,
		MaxSendSGE: caps.MaxSendSGE, MaxRecvSGE: caps.MaxRecvSGE, MaxInlineData: caps.MaxInlineData,
	}
	if in.SRQHandle != absent {
		in.IsSRQ = 1
	}
	resp, err := f.createQP(in, a.command())
	if err != nil {
		return err
	}
	a.setHandle(resp.QPHandle)
	encode(a.data(abi.AttrCreateQPRespQPNum), resp.QPN)
	encode(a.data(abi.AttrCreateQPRespCap), lookup[*queuePair](f, resp.QPHandle).caps)
	return nil
}

func (f *file) createSRQMethod(a arguments) error {
	resp, err := f.createSRQ(abi.CreateSRQ{
		UserHandle: a.constant(abi.AttrCreateSRQUserHandle), PDHandle: a.handle(abi.AttrCreateSRQPDHandle),
		MaxWR: a.number(abi.AttrCreateSRQMaxWR), MaxSGE: a.number(abi.AttrCreateSRQMaxSGE), SRQLimit: a.number(abi.AttrCreateSRQLimit),
	}, a.command())
	a.setHandle(resp.SRQHandle)
	encode(a.data(abi.AttrCreateSRQRespMaxWR), resp.MaxWR)
	encode(a.data(abi.AttrCreateSRQRespMaxSGE), resp.MaxSGE)
	return err
}
