package pci

// shortestCorrupted spares the management datagrams of 256 bytes that the kernel sends.
const shortestCorrupted = 512

// A Corruption is a test's order to a model to damage one message, as a faulty card would.
type Corruption struct {
	left int // long messages up to and including that one
}

// Arm chooses the nth long message from now on, or none for 0. It reports whether an earlier order was still open.
func (c *Corruption) Arm(n int) (wasOpen bool) {
	wasOpen, c.left = c.left > 0, n
	return wasOpen
}

// Strikes counts a message, and reports whether it is the chosen one.
func (c *Corruption) Strikes(size uint64) bool {
	if c.left <= 0 || size < shortestCorrupted {
		return false
	}
	c.left--
	return c.left == 0
}

// Corrupted flips one bit of the middle byte of data, and returns data.
func Corrupted(data []byte) []byte {
	data[len(data)/2] ^= 0x10
	return data
}
