package sim

import (
	"syscall"
	"unsafe"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/kernel"
)

// A command runs one command of the write interface.
type command func(*file, *kernel.Command) error

var destroyCommands = map[uint32]command{
	abi.CmdDeallocPD:   action(destroy[*domain]),
	abi.CmdDeregMR:     action(destroy[*region]),
	abi.CmdDeallocMW:   action(destroy[*window]),
	abi.CmdDestroyAH:   action(destroy[*route]),
	abi.CmdDetachMcast: action((*file).detach),
	abi.CmdDestroyCQ:   action(func(f *file, in abi.DestroyCQ) error { return destroy[*completionQueue](f, in.CQHandle) }),
	abi.CmdDestroyQP:   action(func(f *file, in abi.DestroyQP) error { return destroy[*queuePair](f, in.QPHandle) }),
	abi.CmdDestroySRQ:  action(func(f *file, in abi.DestroySRQ) error { return destroy[*sharedQueue](f, in.SRQHandle) }),
}

var commands = map[uint32]command{
	abi.CmdFlagExtended | abi.ExCmdQueryDevice: query((*file).queryDevice),
	abi.CmdFlagExtended | abi.ExCmdCreateCQ:    query((*file).createCQ),

	abi.CmdGetContext:        query((*file).getContext),
	abi.CmdQueryPort:         query((*file).queryPort),
	abi.CmdAllocPD:           query((*file).allocPD),
	abi.CmdRegMR:             query((*file).regMR),
	abi.CmdReregMR:           query((*file).reregMR),
	abi.CmdAllocMW:           query((*file).allocMW),
	abi.CmdCreateAH:          query((*file).createAH),
	abi.CmdCreateCompChannel: query((*file).createChannel),
	abi.CmdResizeCQ:          query((*file).resizeCQ),
	abi.CmdReqNotifyCQ:       action((*file).arm),
	abi.CmdCreateQP:          query((*file).createQP),
	abi.CmdModifyQP:          action((*file).modifyQP),
	abi.CmdQueryQP:           query((*file).queryQP),
	abi.CmdPostSend:          action((*file).doorbell),
	abi.CmdAttachMcast:       action((*file).attach),
	abi.CmdCreateSRQ:         query((*file).createSRQ),
	abi.CmdModifySRQ:         query((*file).modifySRQ),
	abi.CmdQuerySRQ:          query((*file).querySRQ),
}

func (f *file) run(c *kernel.Command) error {
	run := commands[c.ID]
	if f.device.efa != nil {
		if c.ID == abi.CmdDestroyCQ || c.ID == abi.CmdDestroyQP {
			return efaCommands[c.ID](f, c)
		}
		run = efaCommands[c.ID]
	}
	switch {
	case run == nil:
		run = destroyCommands[c.ID]
		if run == nil {
			return syscall.EOPNOTSUPP
		}
	case f.device.unplugged:
		return syscall.EIO
	case f.started == (c.ID == abi.CmdGetContext):
		return syscall.EINVAL
	}
	return run(f, c)
}

// action makes a command of a function without a result.
func action[In any](run func(*file, In) error) command {
	return func(f *file, c *kernel.Command) error {
		if uint32(len(c.In)) < sizeOf[In]() {
			return syscall.ENOSPC
		}
		return run(f, decode[In](c.In))
	}
}

// query makes a command of a function with a result, which may also use the
// command's driver data and memory.
func query[In, Out any](run func(*file, In, *kernel.Command) (Out, error)) command {
	return func(f *file, c *kernel.Command) error {
		if uint32(len(c.In)) < sizeOf[In]() || uint32(len(c.Out)) < sizeOf[Out]() {
			return syscall.ENOSPC
		}
		out, err := run(f, decode[In](c.In), c)
		if err == nil {
			encode(c.Out, out)
		}
		return err
	}
}

func sizeOf[T any]() uint32 {
	var v T
	return uint32(unsafe.Sizeof(v))
}

func decode[T any](b []byte) (v T) {
	copy(kernel.Bytes(&v), b)
	return v
}

func encode[T any](b []byte, v T) { copy(b, kernel.Bytes(&v)) }

func (f *file) getContext(abi.GetContext, *kernel.Command) (abi.GetContextResp, error) {
	f.started, f.async = true, f.newStream(sizeOf[abi.AsyncEventDesc]())
	return abi.GetContextResp{AsyncFD: f.async.fd, NumCompVectors: compVectors}, nil
}

func (f *file) queryDevice(abi.ExQueryDevice, *kernel.Command) (abi.ExQueryDeviceResp, error) {
	return f.device.attributes(), nil
}

func (*file) queryPort(in abi.QueryPort, _ *kernel.Command) (abi.QueryPortResp, error) {
	if in.PortNum != portNumber {
		return abi.QueryPortResp{}, syscall.EINVAL
	}
	return portAttributes, nil
}
