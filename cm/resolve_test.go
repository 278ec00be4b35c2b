package cm_test

import (
	"context"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/cm"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
)

// withoutManager is a machine that refuses every query for a path until a time, as Linux does after an event of an InfiniBand port.
type withoutManager struct {
	kernel.System
	until time.Time
}

type channelWithoutManager struct {
	kernel.CMFile
	until time.Time
}

func (m withoutManager) OpenCM() (kernel.CMFile, error) {
	file, err := m.System.OpenCM()
	return channelWithoutManager{file, m.until}, err
}

func (c channelWithoutManager) Do(command uint32, in, target []byte) error {
	if command == abi.UCMCmdResolveRoute && time.Now().Before(c.until) {
		return syscall.EAGAIN
	}
	return c.CMFile.Do(command, in, target)
}

func TestPathsWaitForTheSubnetManager(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		nodes := testbed.InProcess(t, 2)
		peer := at(nodes[1].Addr, 7471)
		lackingItFor := func(absence time.Duration) *testbed.Node {
			return nodes[0].Through(t, withoutManager{nodes[0].System, time.Now().Add(absence)})
		}

		resolve(t, lackingItFor(time.Second).Device, peer)
		_, err := kernel.QueryPath(t.Context(), lackingItFor(time.Second).System, kernel.PathQuery{Source: nodes[0].Addr, Peer: nodes[1].Addr})
		expect.OK(t, err)

		config := cm.Config{Device: lackingItFor(time.Hour).Device}
		_, err = cm.Resolve(t.Context(), peer, config)
		expect.Error(t, err, syscall.EAGAIN, "no subnet manager")
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err = cm.Resolve(ctx, peer, config)
		expect.Error(t, err, context.DeadlineExceeded, "no subnet manager")
	})
}
