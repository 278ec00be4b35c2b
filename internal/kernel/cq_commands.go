package kernel

import "github.com/pureverbs/pureverbs/abi"

// CreateCompChannel creates a completion channel and returns its descriptor.
func (c *Context) CreateCompChannel() (int, error) {
	var resp abi.CreateCompChannelResp
	err := c.Run(&Command{ID: abi.CmdCreateCompChannel, In: Bytes(&abi.CreateCompChannel{}), Out: Bytes(&resp)})
	return int(resp.FD), err
}

// CreateCQ creates a completion queue, without a channel if in.CompChannel is negative.
func (c *Context) CreateCQ(in abi.ExCreateCQ, driver DriverData) (abi.CreateCQResp, error) {
	var (
		resp abi.ExCreateCQResp
		err  error
	)
	attrs := []Attr{
		New(abi.AttrCreateCQHandle), In(abi.AttrCreateCQCQE, &in.CQE), In(abi.AttrCreateCQUserHandle, &in.UserHandle),
		In(abi.AttrCreateCQCompVector, &in.CompVector),
		In(abi.AttrCreateCQFlags, &in.Flags), Out(abi.AttrCreateCQRespCQE, &resp.Base.CQE),
	}
	if in.CompChannel >= 0 {
		attrs = append(attrs, Ref(abi.AttrCreateCQCompChannel, uint32(in.CompChannel)))
	}
	resp.Base.CQHandle, err = c.Call(abi.ObjectCQ, abi.MethodCQCreate, driver, attrs...)
	if lacksMethod(err) {
		err = c.Run(&Command{ID: abi.CmdFlagExtended | abi.ExCmdCreateCQ, In: Bytes(&in), Out: Bytes(&resp), Driver: driver})
	}
	return resp.Base, err
}

// ResizeCQ changes the size of a completion queue and returns the size granted.
func (c *Context) ResizeCQ(handle, size uint32, driver DriverData) (uint32, error) {
	var resp abi.ResizeCQResp
	err := c.Run(&Command{ID: abi.CmdResizeCQ, In: Bytes(&abi.ResizeCQ{CQHandle: handle, CQE: size}), Out: Bytes(&resp), Driver: driver})
	return resp.CQE, err
}

// PrepareArm returns the trigger that asks for an event at the next completion.
func (c *Context) PrepareArm(handle uint32, solicitedOnly bool) Trigger {
	in := abi.ReqNotifyCQ{CQHandle: handle}
	if solicitedOnly {
		in.SolicitedOnly = 1
	}
	return c.File.Prepare(&Command{ID: abi.CmdReqNotifyCQ, In: Bytes(&in)})
}

// DestroyCQ destroys a completion queue and discards its unread events.
func (c *Context) DestroyCQ(handle uint32) error {
	var resp abi.DestroyCQResp
	return c.destroy(abi.ObjectCQ, abi.MethodCQDestroy,
		&Command{ID: abi.CmdDestroyCQ, In: Bytes(&abi.DestroyCQ{CQHandle: handle}), Out: Bytes(&resp)},
		Ref(abi.AttrDestroyCQHandle, handle), Out(abi.AttrDestroyCQResp, &resp))
}
