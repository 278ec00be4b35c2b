package perftest

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"time"
)

// Release 26.01.5 of perftest compares its options with its peer's, whatever
// version that reports. Later ones do so only if the peer is as new as they are.
const negotiatingVersion = 6.28

const (
	negotiationSize = 312
	// mlx5MaskSize more bytes follow from a perftest that was built with mlx5's direct verbs, as distributions build it.
	mlx5MaskSize = 8
	// maxReadsOffset is that of max_qp_rd_atom in the embedded ibv_device_attr, which is in native byte order.
	maxReadsOffset = 224
)

// A term is a 32-bit word on which both ends must agree.
type term struct {
	offset int
	name   string
	value  uint32
}

func (o *Options) terms() []term {
	bit := map[bool]uint32{true: 1}
	const unusedDuration = 5
	return []term{
		{0, "-a", bit[o.AllSizes]},
		{4, "-c", o.connection().number},
		{8, "the verb", map[Verb]uint32{Send: 0, Write: 2, Read: 4, Atomic: 5}[o.Test.Verb]},
		{12, "latency or bandwidth", bit[!o.Test.Latency]},
		{16, "-A", bit[o.Test.Verb == Atomic && !o.CompareSwap]},
		{20, "-D", bit[o.Duration > 0]},
		{24, "--report_gbits", bit[!o.Gbits]},
		{36, "-s", uint32(o.Size)},
		{44, "-n", uint32(o.Iterations)},
		{52, "-q", uint32(o.announced())},
		{56, "-D", uint32(cmp.Or(o.Duration/time.Second, unusedDuration))},
	}
}

func (o *Options) negotiation() []byte {
	message := make([]byte, negotiationSize+mlx5MaskSize)
	for _, t := range o.terms() {
		binary.BigEndian.PutUint32(message[t.offset:], t.value)
	}
	binary.NativeEndian.PutUint32(message[maxReadsOffset:], uint32(o.Reads))
	return message
}

func (c *control) negotiate(o *Options) error {
	ours := o.negotiation()
	if c.server {
		// The length is not announced, but a client writes it all at once and then waits.
		if _, err := c.in.Peek(negotiationSize); err != nil {
			return c.explain(err)
		}
		ours = ours[:min(len(ours), c.in.Buffered())]
	}
	theirs, err := c.exchange(ours)
	if err != nil {
		return err
	}
	for _, t := range o.terms() {
		if binary.BigEndian.Uint32(theirs[t.offset:]) != t.value {
			return fmt.Errorf("the two ends differ in %s; %s", t.name, sameFlags)
		}
	}
	return nil
}
