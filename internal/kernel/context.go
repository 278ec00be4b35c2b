package kernel

import (
	"errors"
	"io"
	"syscall"
	"unsafe"

	"github.com/pureverbs/pureverbs/abi"
)

// A Context runs the verbs commands on an open device. Each goes through its
// ioctl method, or through INVOKE_WRITE if the kernel has no such method, or
// through write(2) if it has no ioctl interface.
type Context struct {
	File   File
	System System
	Device Device

	// Async yields abi.AsyncEventDesc values once Start has succeeded.
	Async io.ReadCloser
	// CompVectors is the number of completion interrupts.
	CompVectors int
	// OptionalAccess says whether the kernel takes flags such as relaxed ordering.
	OptionalAccess bool

	writeOnly bool
}

// Open opens dev. Its provider must then call Start.
func Open(system System, dev Device) (*Context, error) {
	file, err := system.Open(dev)
	if err != nil {
		return nil, err
	}
	// An empty INVOKE_WRITE fails for want of attributes wherever it exists.
	err = file.Call(&Method{Object: abi.ObjectDevice, ID: abi.MethodInvokeWrite})
	return &Context{File: file, System: system, Device: dev, writeOnly: lacksMethod(err)}, nil
}

func lacksMethod(err error) bool {
	return errors.Is(err, syscall.ENOTTY) || errors.Is(err, syscall.EPROTONOSUPPORT)
}

// HasIoctl reports whether the kernel has the ioctl interface.
func (c *Context) HasIoctl() bool { return !c.writeOnly }

// Run runs a command of the write interface.
func (c *Context) Run(cmd *Command) error {
	if c.writeOnly {
		return c.File.Write(cmd)
	}
	return c.File.Call(cmd.Method())
}

// Call runs a method. If the first attribute is a New one, it returns its handle.
func (c *Context) Call(object, method uint16, driver DriverData, attrs ...Attr) (uint32, error) {
	if c.writeOnly {
		return 0, syscall.ENOTTY
	}
	m := &Method{Object: object, ID: method, Attrs: driver.appendTo(attrs)}
	if err := c.File.Call(m); err != nil {
		return 0, err
	}
	return uint32(m.Attrs[0].Value), nil
}

// destroy runs a destroy method, or its command where the method is missing.
func (c *Context) destroy(object, method uint16, cmd *Command, attrs ...Attr) error {
	_, err := c.Call(object, method, DriverData{}, attrs...)
	if lacksMethod(err) {
		return c.Run(cmd)
	}
	return err
}

// Start creates the kernel's user context and its stream of asynchronous events.
func (c *Context) Start(driver DriverData) error {
	var (
		vectors, fd uint32
		support     uint64
	)
	_, err := c.Call(abi.ObjectDevice, abi.MethodGetContext, driver,
		Out(abi.AttrGetContextNumCompVectors, &vectors), Out(abi.AttrGetContextCoreSupport, &support))
	switch {
	case err == nil:
		fd, err = c.Call(abi.ObjectAsyncEvent, abi.MethodAsyncEventAlloc, DriverData{}, New(abi.AttrAsyncEventAllocFDHandle))
	case lacksMethod(err):
		var resp abi.GetContextResp
		err = c.Run(&Command{ID: abi.CmdGetContext, In: Bytes(&abi.GetContext{}), Out: Bytes(&resp), Driver: driver})
		vectors, fd = resp.NumCompVectors, resp.AsyncFD
	}
	if err != nil {
		return err
	}
	c.CompVectors, c.OptionalAccess = int(vectors), support&abi.CoreSupportOptionalMRAccess != 0
	c.Async, err = c.File.Events(int(fd))
	return err
}

// Close closes the device. The kernel then destroys whatever is left.
func (c *Context) Close() error {
	var err error
	if c.Async != nil {
		err = c.Async.Close()
	}
	return errors.Join(err, c.File.Close())
}

// QueryDevice returns the device's limits and capabilities.
func (c *Context) QueryDevice(driver DriverData) (abi.ExQueryDeviceResp, error) {
	var resp abi.ExQueryDeviceResp
	err := c.Run(&Command{ID: abi.CmdFlagExtended | abi.ExCmdQueryDevice, In: Bytes(&abi.ExQueryDevice{}), Out: Bytes(&resp), Driver: driver})
	return resp, err
}

// QueryPort returns a port's state. Older kernels leave the extensions zero.
func (c *Context) QueryPort(port uint8) (abi.QueryPortRespEx, error) {
	var resp abi.QueryPortRespEx
	_, err := c.Call(abi.ObjectDevice, abi.MethodQueryPort, DriverData{},
		Const(abi.AttrQueryPortPortNum, uint64(port)), Out(abi.AttrQueryPortResp, &resp))
	if lacksMethod(err) {
		err = c.Run(&Command{ID: abi.CmdQueryPort, In: Bytes(&abi.QueryPort{PortNum: port}), Out: Bytes(&resp.LegacyResp)})
	}
	return resp, err
}

// QueryGIDs returns the populated entries of a port's GID table.
func (c *Context) QueryGIDs(port int) ([]abi.GIDEntry, error) {
	const (
		entrySize = int(unsafe.Sizeof(abi.GIDEntry{}))
		few       = 32
		most      = 0xffff / entrySize // an attribute's length has 16 bits
	)
	for _, room := range [...]int{few, most} {
		table := make([]abi.GIDEntry, room)
		var count uint64
		_, err := c.Call(abi.ObjectDevice, abi.MethodQueryGIDTable, DriverData{},
			Const(abi.AttrQueryGIDTableEntrySize, uint64(entrySize)),
			Attr{ID: abi.AttrQueryGIDTableRespEntries, Kind: AttrOut, Data: unsafe.Slice(&Bytes(&table[0])[0], room*entrySize)},
			Out(abi.AttrQueryGIDTableRespNumEntries, &count))
		if errors.Is(err, syscall.EINVAL) || lacksMethod(err) {
			continue // EINVAL: the table has more entries than there is room for
		}
		if err != nil {
			return nil, err
		}
		var entries []abi.GIDEntry
		for _, entry := range table[:min(count, uint64(room))] {
			if int(entry.PortNum) == port {
				entries = append(entries, entry)
			}
		}
		return entries, nil
	}
	return c.System.GIDs(c.Device, port)
}
