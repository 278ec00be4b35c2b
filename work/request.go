// Package work defines the requests that a program posts to a queue pair, and the completions that it polls.
// A queue pair is RDMA's counterpart of a socket. To post a request is to hand it to the device, which reports the
// outcome as a completion. This package does nothing by itself: package uverbs posts and polls these values, and
// packages such as qp take them where a call names registered memory or a batch of requests.
//
// A [Send] is any request for the send queue. It is a message, which lands in a buffer that the peer has posted
// with a [Recv], or else a one-sided operation: a write, read or atomic, which accesses the peer's memory without
// involving the peer's program. A request names local memory by scatter/gather elements ([SGE]), and the peer's
// memory by a [Remote]. A [Completion] reports how it ended.
//
// All these values are plain data. Posting copies a request, so a literal costs no allocation, and a request can be
// changed and posted again at once.
package work

import (
	"fmt"

	"github.com/pureverbs/pureverbs/internal/token"
)

// An SGE is a scatter/gather element: a range of this side's registered memory, which a request reads or fills.
// uverbs.MR.Slice makes one.
type SGE struct {
	Addr uint64 // the address of the first byte
	Len  uint32 // length in bytes
	Key  uint32 // local key of the region
}

// Op is the operation of a request or a completion.
type Op uint8

// The operations. Each comment names the fields of [Send] that the operation uses, beside ID and Flags.
const (
	OpSend           Op = iota // sends Local or Inline into the peer's next receive
	OpSendImm                  // is OpSend, and also delivers Imm
	OpWrite                    // writes Local or Inline to the start of Remote
	OpWriteImm                 // is OpWrite, and also delivers Imm, which uses up a receive at the peer
	OpRead                     // fills Local from the start of Remote
	OpFetchAdd                 // adds Add to the word at Remote, and puts its old value into Local
	OpCompareSwap              // stores Swap in the word at Remote if that equals Compare, and puts its old value into Local
	OpSendInvalidate           // is OpSend, and also revokes the peer's window that has the key Invalidate
	OpInvalidate               // revokes this side's window that has the key Invalidate
	OpBind                     // binds a memory window; uverbs.MW.Bind makes the request
	OpFlush                    // completes once earlier writes to Remote are visible, or with Persistent once they are durable
	OpAtomicWrite              // writes the 8 bytes of Inline to Remote, all at once

	OpRecv      // in completions only: a send has arrived
	OpRecvWrite // in completions only: an OpWriteImm has arrived, and the receive's buffer is untouched
)

var opNames = [...]string{
	OpSend: "send", OpSendImm: "send with immediate", OpWrite: "write", OpWriteImm: "write with immediate",
	OpRead: "read", OpFetchAdd: "fetch-add", OpCompareSwap: "compare-swap",
	OpSendInvalidate: "send with invalidate", OpInvalidate: "invalidate", OpBind: "bind",
	OpFlush: "flush", OpAtomicWrite: "atomic write",
	OpRecv: "receive", OpRecvWrite: "receive of a write",
}

// String returns the operation in words.
func (o Op) String() string {
	if int(o) < len(opNames) {
		return opNames[o]
	}
	return fmt.Sprintf("operation %d", uint8(o))
}

// IsRecv reports whether a completion with this operation is for a Recv.
func (o Op) IsRecv() bool { return o == OpRecv || o == OpRecvWrite }

// Flags modify a Send. The zero value asks for a completion and nothing else.
type Flags uint8

const (
	// Unsignaled asks for no completion unless the request fails. The request keeps its slot in the queue, and the
	// device keeps its buffers, until the completion of a later request is polled. EFA refuses this flag.
	Unsignaled Flags = 1 << iota
	// Fence holds the request back until earlier reads and atomics have completed. EFA refuses this flag.
	Fence
	// Solicited wakes a receiver that is in uverbs.CQ.WaitSolicited.
	Solicited
	// Persistent makes OpFlush wait until the data would survive a power loss.
	Persistent
)

// Dest names the destination of a request on a transport without connections: UD, SRD or DC. uverbs.AH.Dest and
// uverbs.AH.DCDest make one.
type Dest token.Dest

// Binding names the window and the region of an OpBind request. uverbs.MW.Bind sets it, and only the library reads
// it.
type Binding token.Binding

// A Send is a request for the send queue. Its [Op] says which fields are used.
//
// An atomic works on an 8-byte word, whose address must be a multiple of 8. The word is in the byte order of the
// machine that holds it. The Local of an atomic is one SGE of 8 bytes.
type Send struct {
	_ struct{}

	ID    uint64 // any number, which comes back in the completion
	Op    Op
	Flags Flags
	Imm   uint32 // the immediate, which appears in the peer's completion; in host order here, and big-endian on the wire

	Local  []SGE  // this side's memory, which the device owns until the request completes
	Inline []byte // data in place of Local; the post copies it, so it needs no region
	Remote Remote // the peer's memory, which must be at least as long as the transfer

	Add     uint64 // what OpFetchAdd adds
	Compare uint64 // the value that OpCompareSwap expects
	Swap    uint64 // the value that OpCompareSwap stores

	Invalidate uint32 // the remote key of the window to revoke
	Dest       Dest   // the destination, on a queue pair without a connection
	Binding    Binding
}

// A Recv is a request for a receive queue: a buffer for one incoming message. A Recv without Local can still take
// an empty send, or the immediate of an OpWriteImm.
type Recv struct {
	_ struct{}

	ID    uint64 // any number, which comes back in the completion
	Local []SGE  // the buffer, which the device owns until the request completes
}
