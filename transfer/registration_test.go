package transfer_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/bridge"
	"github.com/pureverbs/pureverbs/internal/sim"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/transfer"
	"github.com/pureverbs/pureverbs/uverbs"
)

// refuses checks that a failed registration of the name "big" leaves the engine as it was, while a batch runs.
func (r *rig) refuses(register func() (*transfer.Segment, error), target error, phrases ...string) {
	r.Helper()
	pinned, running := r.b.Stats().PinnedBytes, r.writeAll()
	expect.OK(r, running.Submit())
	segment, err := register()
	expect.Error(r, err, target, append(phrases, `register segment "big"`)...)
	if now := r.b.Stats().PinnedBytes; segment != nil || now != pinned {
		r.Errorf("the call returns %v, and %d bytes are pinned where %d were", segment, now, pinned)
	}
	expect.OK(r, running.Wait(r.ctx))
	testbed.Check(r, r.far.Bytes(), r.seed)
	_, err = r.peer.Open(r.ctx, "big")
	expect.Error(r, err, transfer.ErrNoSegment)
}

// limitLockedMemory sets the limit of an in-process device's machine.
func limitLockedMemory(device *uverbs.Device, bytes uint64) {
	system, _ := bridge.Get[uverbs.Device, uverbs.PD, uverbs.CQ, uverbs.QP]().Kernel(device)
	system.(*sim.Device).SetLockLimit(bytes)
}

// The first port takes all four regions of the segment, and the second fails at the third.
func TestASegmentThatCannotBeRegisteredLeavesNothingBehind(t *testing.T) {
	bed := newBed(t, ordered)
	r := bed.newRig(100_000, transfer.WithRegionsOf(smallWindow, 20))
	limitLockedMemory(r.b.devices[1], 3<<20)
	memory := testbed.Pattern(4<<20, 5)
	r.refuses(func() (*transfer.Segment, error) { return r.b.Register("big", memory, everyRight) },
		uverbs.ErrMemlock, "on "+r.b.devices[1].Name(), "ulimit", "once for each of the engine's 2 ports")
	r.refuses(func() (*transfer.Segment, error) { return r.b.Alloc("big", len(memory), transfer.AnyNode, everyRight) }, uverbs.ErrMemlock)
	testbed.Check(t, memory, 5)
	_, err := r.b.Register("far", memory, 0)
	expect.Error(t, err, uverbs.ErrInvalid, "has a segment of that name")
	if got := r.b.Stats().Errors; got["memlock"] != 2 {
		t.Errorf("the errors are %v", got)
	}

	// The name is free, and so is all the locked memory.
	r.far, err = r.b.Register("big", memory[:2<<20], everyRight)
	expect.OK(t, err)
	r.near, r.remote = bed.alloc(r.a, "", r.far.Len()), bed.open(r.peer, "big")
	r.complete(r.readAll())
}

func TestADeviceThatReturnsNamesTheSegmentThatItCannotTake(t *testing.T) {
	bed := newBed(t, ordered)
	plugged := make(chan *uverbs.Device, 1)
	r := bed.newRig(1<<20, transfer.WithReopen(smallWindow, func(string) (*uverbs.Device, error) {
		select {
		case device := <-plugged:
			plugged <- device
			return device, nil
		default:
			return nil, errors.New("it is still away")
		}
	}))
	bed.fabric.Unplug(r.b.devices[0])
	replacement := bed.newDevice(r.b.addrs[0])
	limitLockedMemory(replacement, 1<<19)
	plugged <- replacement
	testbed.Await(t, "the rail to name the segment", func() bool {
		return strings.Contains(fmt.Sprint(r.peer.Rails()), `segment "far" cannot be registered`)
	})
	r.complete(r.writeAll())
	limitLockedMemory(replacement, 1<<30)
	awaitRail(t, r.peer, r.a.devices[0], r.b.devices[0])
}
