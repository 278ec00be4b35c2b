// Package work defines the values that cross a device's rings: the requests
// that a program posts to a queue pair, and the completions that it polls.
//
// They are plain data. Posting copies a request, so a literal costs no
// allocation, and a request can be changed and posted again at once.
package work

import (
	"fmt"

	"github.com/pureverbs/pureverbs/internal/token"
)

// An SGE is a scatter/gather element: a range of registered local memory.
// uverbs.MR.Slice makes one.
type SGE struct {
	Addr uint64 // address within the region
	Len  uint32 // length in bytes
	Key  uint32 // local key of the region
}

// Op is the operation of a request or a completion.
type Op uint8

// The operations, with the fields of Send that each one reads beside ID and Flags.
const (
	OpSend           Op = iota // Local or Inline, into the peer's next receive
	OpSendImm                  // as OpSend, with Imm
	OpWrite                    // Local or Inline, to the start of Remote
	OpWriteImm                 // as OpWrite, with Imm; uses up a receive at the peer
	OpRead                     // from the start of Remote, as much as Local holds
	OpFetchAdd                 // Add to the word at Remote; its old value goes to Local
	OpCompareSwap              // Swap into the word at Remote if it equals Compare; its old value goes to Local
	OpSendInvalidate           // as OpSend, and revokes the peer's window with the key Invalidate
	OpInvalidate               // revokes the local window with the key Invalidate
	OpBind                     // binds a memory window; uverbs.MW.Bind makes the request
	OpFlush                    // completes once earlier writes to Remote are visible, or Persistent
	OpAtomicWrite              // the 8 bytes of Inline to Remote, all at once

	OpRecv      // in completions only: a send arrived
	OpRecvWrite // in completions only: a write with immediate arrived; the buffer is untouched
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
	// Unsignaled asks for no completion unless the request fails. The request
	// keeps its place in the queue, and the device its buffers, until the
	// completion of a later one is polled. EFA refuses it, and Fence.
	Unsignaled Flags = 1 << iota
	// Fence holds the request back until earlier reads and atomics have completed.
	Fence
	// Solicited wakes a receiver that is in uverbs.CQ.WaitSolicited.
	Solicited
	// Persistent makes OpFlush wait until the data would survive a power loss.
	Persistent
)

// Dest is the peer of a request on UD, SRD or DC. uverbs.AH.Dest and DCDest make one.
type Dest token.Dest

// Binding is the part of an OpBind request that only the library reads.
type Binding token.Binding

// A Send is a request for the send queue. Op says which fields count.
//
// Atomics work on an 8-byte word at an address that is a multiple of 8, in the
// byte order of the machine that holds it. Their Local is one SGE of 8 bytes.
type Send struct {
	_ struct{}

	ID    uint64 // comes back in the completion
	Op    Op
	Flags Flags
	Imm   uint32 // in host order here, big-endian on the wire

	Local  []SGE  // the device owns this memory until the request completes
	Inline []byte // instead of Local: copied by the post, so it needs no region
	Remote Remote // must be at least as long as the transfer

	Add     uint64
	Compare uint64
	Swap    uint64

	Invalidate uint32 // a window's remote key
	Dest       Dest   // on queue pairs without a connection
	Binding    Binding
}

// A Recv is a request for a receive queue: room for one incoming send. With no
// Local it can still take an empty send or a write with immediate.
type Recv struct {
	_ struct{}

	ID    uint64 // comes back in the completion
	Local []SGE  // the device owns this memory until the request completes
}
