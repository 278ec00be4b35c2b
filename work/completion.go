package work

// A Completion reports that a request has ended, and returns its buffers to the program. If Status is not
// [StatusSuccess], only ID, Op, QPN, Status and Vendor are set.
type Completion struct {
	_ struct{}

	ID        uint64 // the ID of the request
	Timestamp uint64 // the device's clock, if the CQ was made with Timestamps; uverbs.Device.Time converts it

	Len uint32 // the bytes moved; for a receive on UD, that includes the 40 bytes for the header
	QPN uint32 // the number of this side's queue pair

	Imm         uint32 // the sender's immediate, if HasImm is set
	Invalidated uint32 // the key that the sender's OpSendInvalidate revoked, or 0

	SourceQPN    uint32 // the number of the queue pair that sent a datagram
	SourceLID    uint16 // the address of the port that sent a datagram, on InfiniBand
	ServiceLevel uint8  // the service level of a datagram, on InfiniBand
	HasHeader    bool   // whether the first 40 bytes of a datagram's buffer hold its network header

	Op     Op
	Status Status
	HasImm bool
	Vendor uint8 // the device's own error code, which mlx5 calls the vendor syndrome

	// Reliable is set for a message that came by SRD. Its payload starts at the beginning of the buffer, with no
	// room for a header.
	Reliable bool
	// SourceGID is the address of a message's sender on EFA, which delivers no network header. On other devices it
	// is zero. uverbs.ParseDatagram finds the sender on every device.
	SourceGID [16]byte
}

// Err returns nil if the request succeeded, and otherwise a [*StatusError].
func (c *Completion) Err() error {
	if c.Status == StatusSuccess {
		return nil
	}
	return &StatusError{ID: c.ID, Op: c.Op, QPN: c.QPN, Status: c.Status, Vendor: c.Vendor}
}
