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
	// after, if set, sees each call that has succeeded, and has the last word on it.
	after func(m *kernel.Method) error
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
	return watchedFile{file, s.after}, err
}

type watchedFile struct {
	kernel.File
	after func(m *kernel.Method) error
}

func (f watchedFile) Call(m *kernel.Method) error {
	if err := f.File.Call(m); err != nil || f.after == nil {
		return err
	}
	return f.after(m)
}

// onCommand returns a function for otherLinux.after, which hands one attribute of a command to handle.
func onCommand(command uint64, attr uint16, handle func(data []byte) error) func(m *kernel.Method) error {
	return func(m *kernel.Method) error {
		if m.Object != abi.ObjectDevice || m.ID != abi.MethodInvokeWrite || string(m.Attrs[0].Data) != string(kernel.Const(abi.AttrWriteCmd, command).Data) {
			return nil
		}
		return handle(m.Attr(attr).Data)
	}
}

func onQuery(answer func([]byte) error) func(m *kernel.Method) error {
	return onCommand(abi.CmdFlagExtended|abi.ExCmdQueryDevice, abi.AttrCoreOut, answer)
}

func TestOldRxeIsRefused(t *testing.T) {
	machine := testbed.InProcess(t, 1)[0].System
	withoutFlush := onQuery(func(answer []byte) error {
		var resp abi.ExQueryDeviceResp
		copy(kernel.Bytes(&resp), answer)
		resp.DeviceCapFlagsEx = uint64(resp.Base.DeviceCapFlags)
		copy(answer, kernel.Bytes(&resp))
		return nil
	})
	for _, old := range []otherLinux{
		{machine, kernel.Release{Major: 5, Minor: 10}, onQuery(func([]byte) error { return syscall.EOPNOTSUPP })},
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

func TestCloseResetsTwiceOrNotAtAllOnRxe(t *testing.T) {
	machine := testbed.InProcess(t, 1)[0].System
	for release, want := range map[kernel.Release]int{{Major: 6, Minor: 3}: 0, {Major: 6, Minor: 4}: 2} {
		resets := 0
		count := onCommand(abi.CmdModifyQP, abi.AttrCoreIn, func(request []byte) error {
			var modify abi.ModifyQP
			copy(kernel.Bytes(&modify), request)
			if modify.QPState == abi.QPStateReset {
				resets++
			}
			return nil
		})
		e := newEnd(t, testbed.Open(t, otherLinux{machine, release, count}, ""), uverbs.QPConfig{}).loopback()
		expect.OK(t, e.qp.Close())
		if resets != want {
			t.Errorf("on Linux %v, Close reset the queue pair %d times, want %d", release, resets, want)
		}
	}
}
