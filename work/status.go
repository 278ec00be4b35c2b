package work

import (
	"fmt"

	"github.com/pureverbs/pureverbs/abi"
)

// Status is the outcome of a request. Its numbers are those of libibverbs's ibv_wc_status. The error of a failed
// request matches its Status under errors.Is. On RC and on a DC initiator, a request that fails also fails its
// queue pair.
type Status uint8 //nolint:errname // It is a code first, as syscall.Errno is.

// The statuses that the providers report.
//
//nolint:errname // They are codes first.
const (
	StatusSuccess          Status = abi.WCStatusSuccess
	StatusLocalLength      Status = abi.WCStatusLocLenErr      // the message is longer than the port or the receive buffer allows
	StatusLocalOperation   Status = abi.WCStatusLocQPOpErr     // the device could not carry out the request, as with a bad local key on Soft-RoCE
	StatusLocalProtection  Status = abi.WCStatusLocProtErr     // an SGE has a wrong key or range, or its region lacks LocalWrite
	StatusFlushed          Status = abi.WCStatusWRFlushErr     // the request was not carried out, because its queue pair had failed
	StatusBind             Status = abi.WCStatusMWBindErr      // a memory window could not be bound
	StatusBadResponse      Status = abi.WCStatusBadRespErr     // the peer's answer does not fit the request
	StatusLocalAccess      Status = abi.WCStatusLocAccessErr   // the peer's write named a wrong key or range
	StatusRemoteInvalid    Status = abi.WCStatusRemInvReqErr   // the peer's buffer is too small, or its queue pair does not allow the request
	StatusRemoteAccess     Status = abi.WCStatusRemAccessErr   // the Remote has a wrong key or range, or its region lacks the right
	StatusRemoteOperation  Status = abi.WCStatusRemOpErr       // the peer's device could not carry out the request
	StatusRetryExceeded    Status = abi.WCStatusRetryExcErr    // the peer did not answer
	StatusRNRRetryExceeded Status = abi.WCStatusRNRRetryExcErr // the peer had no receive posted
	StatusBadDest          Status = abi.WCStatusRemInvRdReqErr // the peer has no queue pair with the number and Q_Key of the Dest
	StatusRemoteAborted    Status = abi.WCStatusRemAbortErr    // the peer gave up the transfer
	StatusFatal            Status = abi.WCStatusFatalErr       // the device has failed
	StatusGeneral          Status = abi.WCStatusGeneralErr     // any other failure
)

// diagnosis is a status in words, with its likely cause and remedy for the send
// queue and, where they differ, for a receive.
type diagnosis struct {
	name, send, recv string
}

const (
	badLocalKey = "a local key is wrong, its region is closed or in another PD, or the range lies outside it; " +
		"take SGEs from MR.Slice of an open region, with LocalWrite if the device is to fill it"
	shortBuffer = "the message is longer than the receive buffer; post larger buffers"
)

var diagnoses = map[Status]diagnosis{
	StatusSuccess:     {name: "success"},
	StatusLocalLength: {"local length error", "the message is longer than the port allows; split it", shortBuffer},
	StatusLocalOperation: {
		"local operation error",
		badLocalKey + ". Or else the link is down or has no route to the peer; run `pureverbs doctor`",
		shortBuffer + ". Or else " + badLocalKey,
	},
	StatusLocalProtection: {name: "local protection error", send: badLocalKey},
	StatusFlushed: {
		name: "flushed",
		send: "the queue pair was failed or drained, or another request on it failed; QP.Err has the first cause",
	},
	StatusBind: {
		name: "window bind error",
		send: "the window is still bound, or the region lacks BindWindows or LocalWrite; invalidate the window first and check the region's access",
	},
	StatusBadResponse: {name: "bad response", send: "the peer's answer does not fit the request; check that both sides use the same MTU and sequence numbers; Soft-RoCE also does this when packets are repeated or reordered"},
	StatusLocalAccess: {name: "local access error", send: "the peer's write named a wrong key or range; send it a fresh Remote"},
	StatusRemoteInvalid: {
		name: "remote invalid request",
		send: "the peer's receive buffer is too small, its queue pair denies this operation, or more reads are in flight than it allows; check its buffers and settings",
	},
	StatusRemoteAccess: {
		name: "remote access error",
		send: "the remote key is wrong or revoked, the range lies outside the peer's region, or the region lacks the right; " +
			"get a fresh Remote of a region registered with RemoteRead, RemoteWrite or RemoteAtomic as needed",
	},
	StatusRemoteOperation: {name: "remote operation error", send: "the peer's receive buffer is too small or has a bad key; check the receives that it posts"},
	StatusRetryExceeded: {
		name: "transport retries exceeded",
		send: "the peer does not answer: it has exited, failed or not connected yet, the link is cut, GIDs or MTUs do not match, or on EFA the security group forbids it; run `pureverbs doctor PEER_IP` on both sides",
	},
	StatusRNRRetryExceeded: {name: "receiver-not-ready retries exceeded", send: "the peer had no receive buffer posted; post receives ahead of sends, or raise RNRRetries"},
	StatusBadDest:          {name: "bad destination", send: "the peer has no active queue pair with the number and Q_Key of the Dest; get a fresh Endpoint from it"},
	StatusRemoteAborted:    {name: "remote abort", send: "the peer gave up the transfer; look for the cause on its side"},
	StatusFatal:            {name: "fatal device error", send: "see the kernel log, then open the device again"},
}

// String returns the status in a few words.
func (s Status) String() string {
	if d, known := diagnoses[s]; known {
		return d.name
	}
	return fmt.Sprintf("device error %d", uint8(s))
}

// Error returns the same text as String, so that a Status can be the target of errors.Is.
func (s Status) Error() string { return s.String() }

// A StatusError is the error of a request that the device completed without success. Its fields are those of the
// [Completion].
type StatusError struct {
	_ struct{}

	ID     uint64
	QPN    uint32
	Op     Op
	Status Status
	Vendor uint8 // the device's own error code, or 0
}

// Error names the request, the status, the likely cause and the remedy.
func (e *StatusError) Error() string {
	text := fmt.Sprintf("%v (ID %d) on QP %d: %v", e.Op, e.ID, e.QPN, e.Status.String())
	if e.Vendor != 0 {
		text += fmt.Sprintf(" (vendor syndrome %#x)", e.Vendor)
	}
	switch d := diagnoses[e.Status]; {
	case e.Op == OpInvalidate && e.Status == StatusLocalOperation:
		return text + ": the key is not that of a bound window; invalidate each binding once, from one side"
	case (e.Op == OpRead || e.Op == OpWrite || e.Op == OpWriteImm) && e.Status == StatusRemoteOperation:
		return text + ": the peer could not carry it out; on SRD it needs an AH for this device in its PD, so have it make one first"
	case e.Op.IsRecv() && d.recv != "":
		return text + ": " + d.recv
	case d.send != "":
		return text + ": " + d.send
	}
	return text + ": see the kernel log"
}

// Unwrap returns the Status.
func (e *StatusError) Unwrap() error { return e.Status }
