// Package sequences makes 250 random calls of package uverbs for each seed: creating, connecting, posting, resetting, misuse,
// and Close from two goroutines while others use the object. A reference implementation predicts every error, completion and byte.
//
// A seed gives the same calls on every device, and a failure prints them. -seeds 5000 runs more seeds, and -run Sequences/17$ runs one.
//
// Devices may differ in one way: QP.Pause and SRQ.Resize return ErrUnsupported on mlx5. The test does not compare keys, queue
// pair numbers, the granted size of a CQ, or the 40 bytes ahead of a datagram. The sequences make no requests to a peer that is
// gone; package conformance covers those.
package sequences
