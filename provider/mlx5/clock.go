package mlx5

import (
	"errors"
	"math/bits"
	"runtime"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
)

// mapClock maps the page on which the kernel relates the device's ticks to wall
// time. Without it the device still works, but has no timestamps.
func (c *context) mapClock() {
	const commandShift = 8
	if c.limits.ClockInfoVersions&(1<<abi.MLX5ClockInfoV1) == 0 {
		return
	}
	offset := uint64(abi.MLX5MmapClockInfo<<commandShift|abi.MLX5ClockInfoV1) * uint64(c.pageSize)
	if page, err := c.Kernel.File.Map(offset, c.pageSize, false); err == nil {
		c.clockPage = page
	}
}

// Time converts ticks that lie within half the counter's period of now.
func (c *context) Time(ticks uint64) (time.Time, error) {
	if c.clockPage == nil {
		return time.Time{}, fault.Unsupported("the device has no clock")
	}
	info, err := readClock((*abi.MLX5ClockInfo)(unsafe.Pointer(&c.clockPage[0])))
	if err != nil {
		return time.Time{}, err
	}
	ahead := (ticks - info.Cycles) & info.Mask
	if ahead <= info.Mask/2 {
		return time.Unix(0, int64(info.Nsec+scale(ahead, &info, info.Frac))), nil
	}
	// Round the distance up, so that time rounds down on both sides of the kernel's reading.
	roundUp := uint64(1)<<info.Shift - 1
	return time.Unix(0, int64(info.Nsec-scale((info.Cycles-ticks)&info.Mask, &info, roundUp-info.Frac))), nil
}

// scale converts ticks and a fraction of a nanosecond. The product needs 128 bits.
func scale(ticks uint64, info *abi.MLX5ClockInfo, fraction uint64) uint64 {
	high, low := bits.Mul64(ticks, uint64(info.Mult))
	low, carry := bits.Add64(low, fraction, 0)
	return (high+carry)<<(64-info.Shift) | low>>info.Shift
}

// readClock copies the page between two of the kernel's updates.
func readClock(page *abi.MLX5ClockInfo) (abi.MLX5ClockInfo, error) {
	const tries = 1 << 16 // an update is a few stores with interrupts off
	for range tries {
		sign := atomic.LoadUint32(&page.Sign)
		info := abi.MLX5ClockInfo{
			Nsec: atomic.LoadUint64(&page.Nsec), Cycles: atomic.LoadUint64(&page.Cycles), Frac: atomic.LoadUint64(&page.Frac),
			Mult: atomic.LoadUint32(&page.Mult), Shift: atomic.LoadUint32(&page.Shift), Mask: atomic.LoadUint64(&page.Mask),
		}
		if sign&abi.MLX5ClockInfoKernelUpdating == 0 && sign == atomic.LoadUint32(&page.Sign) {
			return info, nil
		}
		runtime.Gosched()
	}
	return abi.MLX5ClockInfo{}, errors.New("the kernel does not finish updating the device's clock; try again")
}
