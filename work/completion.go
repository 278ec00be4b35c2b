package work

// A Completion reports that a request has ended, and returns its buffers to
// the program. When Status is not StatusSuccess, only ID, Op, QPN, Status and
// Vendor are set.
type Completion struct {
	_ struct{}

	ID        uint64 // of the request
	Timestamp uint64 // device ticks, if the queue was made with Timestamps; see uverbs.Device.Time

	Len uint32 // bytes moved; for a datagram, on UD, with the 40 of the header
	QPN uint32 // number of the local queue pair

	Imm         uint32 // the sender's immediate, if HasImm
	Invalidated uint32 // the key that the sender's OpSendInvalidate revoked, or 0

	SourceQPN    uint32 // the sender of a datagram
	SourceLID    uint16 // the sender of a datagram on InfiniBand
	ServiceLevel uint8  // of a datagram on InfiniBand
	HasHeader    bool   // the first 40 bytes of a datagram hold its network header

	Op     Op
	Status Status
	HasImm bool
	Vendor uint8 // the device's own error code

	// Reliable is set for a message that came by SRD. Its buffer has no room for a header.
	Reliable bool
	// SourceGID is the address of a message's sender on EFA, which gives no header. Elsewhere it is zero.
	SourceGID [16]byte
}

// Err returns nil if the request succeeded, and otherwise a *StatusError.
func (c *Completion) Err() error {
	if c.Status == StatusSuccess {
		return nil
	}
	return &StatusError{ID: c.ID, Op: c.Op, QPN: c.QPN, Status: c.Status, Vendor: c.Vendor}
}
