package kernel

import "github.com/pureverbs/pureverbs/abi"

// AllocPD creates a protection domain and returns its handle.
func (c *Context) AllocPD(driver DriverData) (uint32, error) {
	var resp abi.AllocPDResp
	err := c.Run(&Command{ID: abi.CmdAllocPD, In: Bytes(&abi.AllocPD{}), Out: Bytes(&resp), Driver: driver})
	return resp.PDHandle, err
}

// DeallocPD destroys a protection domain.
func (c *Context) DeallocPD(handle uint32) error {
	return c.destroy(abi.ObjectPD, abi.MethodPDDestroy, &Command{ID: abi.CmdDeallocPD, In: Bytes(&handle)},
		Ref(abi.AttrDestroyPDHandle, handle))
}

// RegMR registers memory, which must not move, at the device address iova.
func (c *Context) RegMR(pd uint32, memory []byte, iova uint64, access uint32, driver DriverData) (abi.RegMRResp, error) {
	var resp abi.RegMRResp
	in := abi.RegMR{Start: Address(memory), Length: uint64(len(memory)), HCAVA: iova, PDHandle: pd, AccessFlags: access}
	err := c.Run(&Command{ID: abi.CmdRegMR, In: Bytes(&in), Out: Bytes(&resp), Driver: driver, Memory: memory})
	return resp, err
}

// RegDMABufMR registers a range of a dma-buf at the device address iova.
func (c *Context) RegDMABufMR(pd uint32, fd int32, offset, length, iova uint64, access uint32) (resp abi.RegMRResp, err error) {
	resp.MRHandle, err = c.Call(abi.ObjectMR, abi.MethodRegDMABufMR, DriverData{},
		New(abi.AttrRegDMABufMRHandle), Ref(abi.AttrRegDMABufMRPDHandle, pd),
		In(abi.AttrRegDMABufMROffset, &offset), In(abi.AttrRegDMABufMRLength, &length), In(abi.AttrRegDMABufMRIOVA, &iova),
		In(abi.AttrRegDMABufMRFD, &fd), In(abi.AttrRegDMABufMRAccessFlags, &access),
		Out(abi.AttrRegDMABufMRRespLKey, &resp.LKey), Out(abi.AttrRegDMABufMRRespRKey, &resp.RKey))
	return resp, err
}

// ChangeMRAccess re-registers a region with other access rights.
func (c *Context) ChangeMRAccess(handle, access uint32) (abi.ReregMRResp, error) {
	var resp abi.ReregMRResp
	in := abi.ReregMR{MRHandle: handle, Flags: abi.ReregMRChangeAccess, AccessFlags: access}
	err := c.Run(&Command{ID: abi.CmdReregMR, In: Bytes(&in), Out: Bytes(&resp)})
	return resp, err
}

// DeregMR destroys a region. Once it succeeds, the device has let go of the memory.
func (c *Context) DeregMR(handle uint32) error {
	return c.destroy(abi.ObjectMR, abi.MethodMRDestroy, &Command{ID: abi.CmdDeregMR, In: Bytes(&handle)},
		Ref(abi.AttrDestroyMRHandle, handle))
}

// AllocMW creates a memory window of type 2.
func (c *Context) AllocMW(pd uint32) (abi.AllocMWResp, error) {
	var resp abi.AllocMWResp
	err := c.Run(&Command{ID: abi.CmdAllocMW, In: Bytes(&abi.AllocMW{PDHandle: pd, MWType: abi.MWType2}), Out: Bytes(&resp)})
	return resp, err
}

// DeallocMW destroys a memory window.
func (c *Context) DeallocMW(handle uint32) error {
	return c.destroy(abi.ObjectMW, abi.MethodMWDestroy, &Command{ID: abi.CmdDeallocMW, In: Bytes(&handle)},
		Ref(abi.AttrDestroyMWHandle, handle))
}
