package kernel

import (
	"context"
	"errors"
	"net/netip"
)

// A Knocker is a System that has TCP beside RDMA.
type Knocker interface {
	// Knock returns nil if peer answers an attempt to connect over TCP, be it with a refusal.
	// An error other than ErrAbsent proves nothing, since a firewall may cause it.
	Knock(ctx context.Context, peer netip.Addr) error
}

// ErrAbsent means that a peer on the local link does not answer ARP or neighbor discovery.
var ErrAbsent = errors.New("nobody answers for that address on the link")
