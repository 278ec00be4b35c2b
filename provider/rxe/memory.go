package rxe

import (
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/provider"
)

// Some kernels list a region's pages in a single allocation, with 16 bytes for each.
// The largest allocation has 4 MiB. Huge pages count as many small ones.
const (
	smallPage       = 4096
	mostListedBytes = 4 << 20 / 16 * smallPage
)

// RegisterMemory refuses or explains a region with more pages than the kernel can list.
func (c *context) RegisterMemory(spec provider.MRSpec) (abi.RegMRResp, error) {
	length, room := uint64(len(spec.Memory)), mostListedBytes-kernel.Address(spec.Memory)%smallPage
	tooLong := os.Getpagesize() == smallPage && length > room
	if tooLong && warnsOfLongList(c.Kernel.Device.Linux) {
		return abi.RegMRResp{}, fault.ExceededAs(fault.ErrUnsupported, "Len", length, room,
			"the %d bytes span more than 1 GiB in whole pages, which this kernel's rxe cannot pin as one region; use several regions", length)
	}
	resp, err := c.Defaults.RegisterMemory(spec)
	if tooLong && errors.Is(err, syscall.ENOMEM) && length < c.Kernel.System.Memory().LockLimit {
		cause := fmt.Errorf("%w (%w)", fault.ErrUnsupported, err)
		err = fault.ExceededAs(cause, "Len", length, room, "%v: a region of %d bytes, since some kernels' rxe cannot keep track of more than 1 GiB in one; "+
			"use several regions, and check that all together fit the locked-memory limit", cause, length)
	}
	return resp, err
}

// warnsOfLongList reports whether a release is known to log a warning, or to panic, when
// it is asked for too long a list. Others are left to answer for themselves.
func warnsOfLongList(linux kernel.Release) bool {
	series := kernel.Release{Major: linux.Major, Minor: linux.Minor}
	return series == kernel.Release{Major: 6, Minor: 12} && linux.Patch >= 122 || series == kernel.Release{Major: 7, Minor: 3}
}
