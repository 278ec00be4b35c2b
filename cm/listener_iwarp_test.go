package cm_test

import (
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/cm"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
)

// besideIWARP is a machine on which the first attempt to listen fails as a wildcard does if
// the machine also has an iWARP device and the TCP port is taken. Debian's kernels have no such driver.
type besideIWARP struct {
	kernel.System
	refused *atomic.Bool
}

type iwarpChannel struct {
	kernel.CMFile
	refused *atomic.Bool
}

func (m besideIWARP) OpenCM() (kernel.CMFile, error) {
	file, err := m.System.OpenCM()
	return iwarpChannel{file, m.refused}, err
}

func (c iwarpChannel) Do(command uint32, in, target []byte) error {
	if command == abi.UCMCmdListen && !c.refused.Swap(true) {
		return syscall.EADDRINUSE
	}
	return c.CMFile.Do(command, in, target)
}

func TestWildcardListensAroundAnIWARPDevice(t *testing.T) {
	nodes := testbed.InProcess(t, 2)
	server := nodes[1].Through(t, besideIWARP{nodes[1].System, new(atomic.Bool)})
	listener, err := cm.Listen(":7471", cm.Config{Device: server.Device})
	expect.OK(t, err)
	defer listener.Close()
	if addr := listener.Addr(); !addr.Addr().IsUnspecified() || addr.Port() != 7471 {
		t.Errorf("it listens on %v", addr)
	}
	client := resolve(t, nodes[0].Device, server.Addr.String()+":7471")
	connected := client.start(testbed.Context(t), cm.Params{})
	request := next(t, server.Device, listener)
	expect.OK(t, request.Accept(testbed.Context(t), request.qp, cm.Params{}))
	expect.OK(t, <-connected)
}
