package conformance

import (
	"syscall"
	"testing"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/bridge"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
)

// otherLinux is an in-process machine that passes for a release of Linux.
type otherLinux struct {
	kernel.System
	release kernel.Release
	// query, if set, has the last word on the answer to a query of the device.
	query func(answer []byte) error
}

func (s otherLinux) Devices() ([]kernel.Device, error) {
	devices, err := s.System.Devices()
	for i := range devices {
		devices[i].Linux = s.release
	}
	return devices, err
}

func (s otherLinux) Open(dev kernel.Device) (kernel.File, error) {
	file, err := s.System.Open(dev)
	return requeriedFile{file, s.query}, err
}

type requeriedFile struct {
	kernel.File
	query func(answer []byte) error
}

func (f requeriedFile) Call(m *kernel.Method) error {
	err := f.File.Call(m)
	queryDevice := kernel.Const(abi.AttrWriteCmd, abi.CmdFlagExtended|abi.ExCmdQueryDevice)
	if err == nil && f.query != nil && m.Object == abi.ObjectDevice && m.ID == abi.MethodInvokeWrite && string(m.Attrs[0].Data) == string(queryDevice.Data) {
		return f.query(m.Attr(abi.AttrCoreOut).Data)
	}
	return err
}

func TestOldRxeIsRefused(t *testing.T) {
	machine := testbed.InProcess(t, 1)[0].System
	withoutFlush := func(answer []byte) error {
		var resp abi.ExQueryDeviceResp
		copy(kernel.Bytes(&resp), answer)
		resp.DeviceCapFlagsEx = uint64(resp.Base.DeviceCapFlags)
		copy(answer, kernel.Bytes(&resp))
		return nil
	}
	for _, old := range []otherLinux{
		{machine, kernel.Release{Major: 5, Minor: 10}, func([]byte) error { return syscall.EOPNOTSUPP }},
		{machine, kernel.Release{Major: 5, Minor: 15}, withoutFlush},
		{machine, kernel.Release{Major: 6}, withoutFlush},
	} {
		_, err := bridge.Get[uverbs.Device, uverbs.PD, uverbs.CQ, uverbs.QP]().Open(old, "")
		expect.Error(t, err, uverbs.ErrUnsupported, "Linux 6.1 or later", "this is "+old.release.String())
	}
	for _, recent := range []otherLinux{
		{machine, kernel.Release{Major: 6, Minor: 1}, withoutFlush},
		{machine, kernel.Release{Major: 5, Minor: 14}, nil}, // with a newer driver, as distributions build it
	} {
		e := newEnd(t, testbed.Open(t, recent, ""), uverbs.QPConfig{}).loopback()
		exchange(e, e, 100)
	}
}
