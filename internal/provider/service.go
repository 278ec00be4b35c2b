package provider

import (
	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/work"
)

// A Transport is a value of uverbs.Transport.
type Transport uint8

// The transports that package uverbs has names for.
const (
	RC Transport = iota
	UC
	UD
)

// A Service is what one transport does on one device. Package uverbs acts on these
// fields alone, so a provider can offer a transport that uverbs has no code for.
type Service struct {
	// QPType is the kernel's type of queue pair, such as abi.QPTRC.
	QPType uint8
	// Ops has the operations that the provider can post. Those that the kernel says the device lacks are left out later.
	Ops OpSet
	// Limits has the operations whose limits are lower than their queue pair's.
	Limits map[work.Op]OpLimits
	// RecvHeader is the room for a network header at the start of each receive buffer.
	RecvHeader uint32

	// Reliable is true if the peer acknowledges requests. Without that, an addressed message is one packet.
	Reliable bool
	// Addressed is true if each request names its peer, in Dest. The queue pair then has a Q_Key and no connection.
	Addressed bool
	// Unordered is true if requests complete in any order. A completion then says nothing
	// of earlier requests, so work.Unsignaled and work.Fence are refused.
	Unordered bool
	// SRQ is true if receives can come from a shared queue.
	SRQ bool
}

// OpLimits are the limits of one operation.
type OpLimits struct {
	MaxSGE, MaxInline, MaxLen uint32
}

// InfiniBand returns the three transports of the InfiniBand specification, which RoCE has too,
// with the operations of ops that each of them allows.
func InfiniBand(ops OpSet) map[Transport]Service {
	sends := Ops(work.OpSend, work.OpSendImm)
	unacknowledged := sends | Ops(work.OpWrite, work.OpWriteImm) | WindowOps
	return map[Transport]Service{
		RC: {QPType: abi.QPTRC, Ops: ops, Reliable: true, SRQ: true},
		UC: {QPType: abi.QPTUC, Ops: ops & unacknowledged},
		UD: {QPType: abi.QPTUD, Ops: ops & sends, RecvHeader: DatagramHeader, Addressed: true, SRQ: true},
	}
}

// An OpSet is a set of operations.
type OpSet uint32

const (
	// AllOps has every operation of a send queue.
	AllOps OpSet = 1<<work.OpRecv - 1
	// WindowOps has the operations that change a local window.
	WindowOps OpSet = 1<<work.OpBind | 1<<work.OpInvalidate
)

// Ops returns the set of the given operations.
func Ops(ops ...work.Op) (set OpSet) {
	for _, op := range ops {
		set |= 1 << op
	}
	return set
}

// Has reports whether op is in the set.
func (s OpSet) Has(op work.Op) bool { return op < 32 && s&(1<<(op&31)) != 0 }
