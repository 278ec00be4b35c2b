// Package tuning checks and combines the settings of a reliable connection, for the
// layers that hold them for a while before they connect a queue pair.
package tuning

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/uverbs"
)

// MTUs lists the sizes that a packet can have, smallest first.
var MTUs = [...]int{256, 512, 1024, 2048, 4096}

const (
	// Anything shorter is one of the integers that stand for a timer in libibverbs.
	shortestTimer   = 32 * time.Nanosecond
	longestTimeout  = 4096 * time.Nanosecond << 31
	longestRNRDelay = 655360 * time.Microsecond

	maxFlowLabel    = 1<<20 - 1
	maxServiceLevel = 15
)

// Check refuses now what every queue pair would refuse only after the peer has been told.
func Check(c uverbs.ConnectConfig) error {
	switch {
	case c.MTU != 0 && !slices.Contains(MTUs[:], c.MTU):
		return fault.Invalid("MTU is %d, but must be 256, 512, 1024, 2048 or 4096", c.MTU)
	case c.MaxReads < 0:
		return fault.Invalid("MaxReads is %d, but must not be negative", c.MaxReads)
	case c.AckTimeout > 0 && c.AckTimeout < shortestTimer, c.RNRDelay > 0 && c.RNRDelay < shortestTimer:
		return fault.Invalid("AckTimeout is %v and RNRDelay %v, and one looks like a code of libibverbs; give a duration, or 0 for the default", c.AckTimeout, c.RNRDelay)
	case c.AckTimeout > longestTimeout:
		return fault.Invalid("AckTimeout is %v, but the longest is %v", c.AckTimeout, longestTimeout)
	case c.RNRDelay < 0 || c.RNRDelay > longestRNRDelay:
		return fault.Invalid("RNRDelay is %v, but must be between 0 and %v", c.RNRDelay, longestRNRDelay)
	case min(c.Retries, c.RNRRetries) < uverbs.NoRetries || max(c.Retries, c.RNRRetries) > uverbs.RetryForever:
		return fault.Invalid("Retries is %d and RNRRetries %d, but each must be from 1 to 6, NoRetries or RetryForever", c.Retries, c.RNRRetries)
	case c.Path.FlowLabel > maxFlowLabel:
		return fault.Invalid("FlowLabel %#x has more than 20 bits", c.Path.FlowLabel)
	case c.Path.MaxGbps < 0 || math.IsNaN(c.Path.MaxGbps):
		return fault.Invalid("MaxGbps is %v, but must be positive, or 0 for no limit", c.Path.MaxGbps)
	case c.Path.ServiceLevel > maxServiceLevel:
		return fault.Invalid("ServiceLevel is %d, but the highest is %d on InfiniBand and 7 on RoCE", c.Path.ServiceLevel, maxServiceLevel)
	}
	return nil
}

// CheckReads refuses a MaxReads that a device cannot both issue and serve.
func CheckReads(reads int, device uverbs.DeviceAttr) error {
	if most := min(device.MaxReadsIssued, device.MaxReadsServed); reads > most {
		return fault.Invalid("MaxReads is %d, but must be between 1 and the device's limit of %d", reads, most)
	}
	return nil
}

// Or returns c with each zero field taken from fallback.
func Or(c, fallback uverbs.ConnectConfig) uverbs.ConnectConfig {
	return uverbs.ConnectConfig{
		Path: PathOr(c.Path, fallback.Path), MTU: cmp.Or(c.MTU, fallback.MTU), MaxReads: cmp.Or(c.MaxReads, fallback.MaxReads),
		AckTimeout: cmp.Or(c.AckTimeout, fallback.AckTimeout), Retries: cmp.Or(c.Retries, fallback.Retries),
		RNRDelay: cmp.Or(c.RNRDelay, fallback.RNRDelay), RNRRetries: cmp.Or(c.RNRRetries, fallback.RNRRetries),
	}
}

// PathOr is Or for a path.
func PathOr(p, fallback uverbs.Path) uverbs.Path {
	return uverbs.Path{
		TrafficClass: cmp.Or(p.TrafficClass, fallback.TrafficClass), ServiceLevel: cmp.Or(p.ServiceLevel, fallback.ServiceLevel),
		FlowLabel: cmp.Or(p.FlowLabel, fallback.FlowLabel), HopLimit: cmp.Or(p.HopLimit, fallback.HopLimit), Global: p.Global || fallback.Global,
		PKey: cmp.Or(p.PKey, fallback.PKey), SourcePathBits: cmp.Or(p.SourcePathBits, fallback.SourcePathBits), MaxGbps: cmp.Or(p.MaxGbps, fallback.MaxGbps),
	}
}

// Smaller returns the smaller of two limits, of which 0 stands for none.
func Smaller(a, b int) int { return min(cmp.Or(a, b), cmp.Or(b, a)) }
