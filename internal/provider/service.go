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
	SRD
	DCI
	DCT
)

// A Service is what one transport does on one device. Package uverbs acts on these
// fields alone, so a provider can offer a transport that uverbs has no code for.
type Service struct {
	// QPType is the kernel's type of queue pair, such as abi.QPTRC.
	QPType uint8
	// Ops has the operations that the provider can post. Those that the kernel says the device lacks are left out later.
	Ops OpSet
	// Attrs has the abi.QPAttr* bits that the kernel takes for it, beside the state, port, partition and first PSN.
	Attrs uint32
	// Limits has the operations whose limits are lower than their queue pair's.
	Limits map[work.Op]OpLimits
	// MaxQPN, unless it is 0, is the highest number that a Dest may have.
	MaxQPN uint32
	// RecvHeader is the room for a network header at the start of each receive buffer.
	RecvHeader uint32

	// Reliable is true if the peer acknowledges requests. Without that, an addressed message is one packet.
	Reliable bool
	// Addressed is true if each request names its peer, in Dest. The queue pair then has no connection.
	Addressed bool
	// Unordered is true if requests complete in any order. A completion then says nothing
	// of earlier requests, so work.Unsignaled and work.Fence are refused.
	Unordered bool
	// SRQ is true if receives can come from a shared queue.
	SRQ bool
	// Tolerant is true if only a local fault of a send fails the queue pair, and nothing that a peer does.
	Tolerant bool
	// SendOnly is true if the queue pair has no receive queue, and serves nobody.
	SendOnly bool
	// Target is true if the queue pair only serves, and Ops are what it serves. It needs an SRQ,
	// and once it is ready to receive, its state never changes.
	Target bool

	// Probe, unless it is nil, reports whether the device has the transport. It is for
	// one that costs too much to find out about whenever a device is opened.
	Probe func() bool
}

// The groups of Service.Attrs.
const (
	pathAttrs    = abi.QPAttrAV | abi.QPAttrPathMTU
	peerAttrs    = abi.QPAttrDestQPN | abi.QPAttrRQPSN
	requestAttrs = abi.QPAttrTimeout | abi.QPAttrRetryCnt | abi.QPAttrRNRRetry | abi.QPAttrMaxQPRdAtomic
	serveAttrs   = abi.QPAttrAccessFlags | abi.QPAttrMinRNRTimer
)

// OpLimits are the limits of one operation.
type OpLimits struct {
	MinSGE, MaxSGE, MaxInline, MaxLen uint32
}

// InfiniBand returns the three transports of the InfiniBand specification, which RoCE has too,
// with the operations of ops that each of them allows.
func InfiniBand(ops OpSet) map[Transport]Service {
	sends := Ops(work.OpSend, work.OpSendImm)
	unacknowledged := sends | Ops(work.OpWrite, work.OpWriteImm) | WindowOps
	return map[Transport]Service{
		RC: {QPType: abi.QPTRC, Ops: ops, Attrs: pathAttrs | peerAttrs | requestAttrs | serveAttrs | abi.QPAttrMaxDestRdAtomic, Reliable: true, SRQ: true},
		UC: {QPType: abi.QPTUC, Ops: ops & unacknowledged, Attrs: pathAttrs | peerAttrs | abi.QPAttrAccessFlags},
		UD: {QPType: abi.QPTUD, Ops: ops & sends, Attrs: abi.QPAttrQKey, RecvHeader: DatagramHeader, Addressed: true, SRQ: true},
	}
}

// DC returns the two halves of the dynamically connected transport.
func DC() (initiator, target Service) {
	ops := Ops(work.OpSend, work.OpSendImm, work.OpWrite, work.OpWriteImm, work.OpRead, work.OpFetchAdd, work.OpCompareSwap)
	return Service{QPType: abi.QPTDriver, Ops: ops, Attrs: pathAttrs | requestAttrs, Reliable: true, Addressed: true, SendOnly: true},
		Service{QPType: abi.QPTDriver, Ops: ops, Attrs: pathAttrs | serveAttrs, Reliable: true, Addressed: true, SRQ: true, Target: true}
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
