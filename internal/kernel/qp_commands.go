package kernel

import (
	"unsafe"

	"github.com/pureverbs/pureverbs/abi"
)

// CreateQP creates a queue pair.
func (c *Context) CreateQP(in abi.CreateQP, driver DriverData) (abi.CreateQPResp, error) {
	var resp abi.CreateQPResp
	caps := abi.QPCap{
		MaxSendWR: in.MaxSendWR, MaxRecvWR: in.MaxRecvWR,
		MaxSendSGE: in.MaxSendSGE, MaxRecvSGE: in.MaxRecvSGE, MaxInlineData: in.MaxInlineData,
	}
	attrs := []Attr{
		New(abi.AttrCreateQPHandle), Ref(abi.AttrCreateQPPDHandle, in.PDHandle),
		Ref(abi.AttrCreateQPSendCQHandle, in.SendCQHandle), Ref(abi.AttrCreateQPRecvCQHandle, in.RecvCQHandle),
		In(abi.AttrCreateQPUserHandle, &in.UserHandle), In(abi.AttrCreateQPCap, &caps), Const(abi.AttrCreateQPType, uint64(in.QPType)),
		Out(abi.AttrCreateQPRespCap, &caps), Out(abi.AttrCreateQPRespQPNum, &resp.QPN),
	}
	if in.IsSRQ != 0 {
		attrs = append(attrs, Ref(abi.AttrCreateQPSRQHandle, in.SRQHandle))
	}
	handle, err := c.Call(abi.ObjectQP, abi.MethodQPCreate, driver, attrs...)
	if lacksMethod(err) {
		err = c.Run(&Command{ID: abi.CmdCreateQP, In: Bytes(&in), Out: Bytes(&resp), Driver: driver})
		return resp, err
	}
	return abi.CreateQPResp{
		QPHandle: handle, QPN: resp.QPN, MaxSendWR: caps.MaxSendWR, MaxRecvWR: caps.MaxRecvWR,
		MaxSendSGE: caps.MaxSendSGE, MaxRecvSGE: caps.MaxRecvSGE, MaxInlineData: caps.MaxInlineData,
	}, err
}

// ModifyQP changes the attributes that in.AttrMask selects.
func (c *Context) ModifyQP(in abi.ModifyQP, driver DriverData) error {
	return c.Run(&Command{ID: abi.CmdModifyQP, In: Bytes(&in), Driver: driver})
}

// EveryQPAttr is the mask of all standard attributes of a queue pair.
const EveryQPAttr = abi.QPAttrDestQPN<<1 - 1

// QueryQP returns a queue pair's state and attributes. Some drivers refuse a mask with one that it lacks.
func (c *Context) QueryQP(handle, mask uint32) (abi.QueryQPResp, error) {
	var resp abi.QueryQPResp
	err := c.Run(&Command{ID: abi.CmdQueryQP, In: Bytes(&abi.QueryQP{QPHandle: handle, AttrMask: mask}), Out: Bytes(&resp)})
	return resp, err
}

// PrepareDoorbell returns the trigger that makes a software device look at its
// send ring: a POST_SEND of no requests.
func (c *Context) PrepareDoorbell(handle uint32) Trigger {
	in := abi.PostSend{QPHandle: handle, WQESize: uint32(unsafe.Sizeof(abi.SendWR{}))}
	return c.File.Prepare(&Command{ID: abi.CmdPostSend, In: Bytes(&in), Out: Bytes(&abi.PostSendResp{})})
}

// DestroyQP destroys a queue pair.
func (c *Context) DestroyQP(handle uint32) error {
	var resp abi.DestroyQPResp
	return c.destroy(abi.ObjectQP, abi.MethodQPDestroy,
		&Command{ID: abi.CmdDestroyQP, In: Bytes(&abi.DestroyQP{QPHandle: handle}), Out: Bytes(&resp)},
		Ref(abi.AttrDestroyQPHandle, handle), Out(abi.AttrDestroyQPResp, &resp))
}

// AttachMulticast makes a datagram queue pair receive a group's traffic.
func (c *Context) AttachMulticast(handle uint32, gid [16]byte, lid uint16) error {
	return c.Run(&Command{ID: abi.CmdAttachMcast, In: Bytes(&abi.AttachMcast{GID: gid, QPHandle: handle, MLID: lid})})
}

// DetachMulticast undoes AttachMulticast.
func (c *Context) DetachMulticast(handle uint32, gid [16]byte, lid uint16) error {
	return c.Run(&Command{ID: abi.CmdDetachMcast, In: Bytes(&abi.DetachMcast{GID: gid, QPHandle: handle, MLID: lid})})
}

// CreateAH creates an address handle. On RoCE it waits up to a second for the neighbour.
func (c *Context) CreateAH(pd uint32, attr abi.AHAttr, driver DriverData) (uint32, error) {
	var resp abi.CreateAHResp
	err := c.Run(&Command{ID: abi.CmdCreateAH, In: Bytes(&abi.CreateAH{PDHandle: pd, Attr: attr}), Out: Bytes(&resp), Driver: driver})
	return resp.AHHandle, err
}

// DestroyAH destroys an address handle.
func (c *Context) DestroyAH(handle uint32) error {
	return c.destroy(abi.ObjectAH, abi.MethodAHDestroy, &Command{ID: abi.CmdDestroyAH, In: Bytes(&handle)},
		Ref(abi.AttrDestroyAHHandle, handle))
}
