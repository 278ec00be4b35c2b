// Package tuning checks and combines the settings of a reliable connection, for the
// layers that hold them for a while before they connect a queue pair.
package tuning

import (
	"cmp"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/uverbs"
)

// MTUs lists the sizes that a packet can have, smallest first.
var MTUs = [...]int{256, 512, 1024, 2048, 4096}

// Check refuses now what every queue pair would refuse only after the peer has been told.
func Check(c uverbs.ConnectConfig) error { return c.Check() }

// CheckReads refuses a MaxReads that a device cannot both issue and serve.
func CheckReads(reads int, device uverbs.DeviceAttr) error {
	if most := min(device.MaxReadsIssued, device.MaxReadsServed); reads > most {
		return fault.Exceeded("MaxReads", reads, most, "MaxReads is %d, but must be between 1 and the device's limit of %d", reads, most)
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
