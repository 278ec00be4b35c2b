package metrics

import (
	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/s3rdma"
	"github.com/pureverbs/pureverbs/socket"
	"github.com/pureverbs/pureverbs/transfer"
)

// Dashboards hold these names, so they never change. TestNamesAreAsRecorded keeps them.

func (e emitter) qp(s qp.Stats) {
	e.gauge("connections", s.Conns, "Connections that are open.")
	e.counter("sends_total", s.Sends, "Messages sent.")
	e.counter("receives_total", s.Receives, "Messages received.")
	e.counter("writes_total", s.Writes, "Writes to a peer's memory.")
	e.counter("reads_total", s.Reads, "Reads of a peer's memory.")
	e.counter("atomics_total", s.Atomics, "Atomic operations on a peer's memory.")
	e.counter("sent_bytes_total", s.BytesSent, "Payload sent.")
	e.counter("received_bytes_total", s.BytesReceived, "Payload received.")
	e.counter("written_bytes_total", s.BytesWritten, "Payload written to a peer's memory.")
	e.counter("read_bytes_total", s.BytesRead, "Payload read from a peer's memory.")
	e.counter("copied_bytes_total", s.CopiedBytes, "Payload that the CPU copied.")
	e.counter("zero_copy_bytes_total", s.ZeroCopyBytes, "Payload that moved without a copy.")
	e.seconds("credit_stall_seconds_total", s.CreditStall, "Time during which data waited for room at the peer.")
	e.gauge("pinned_bytes", s.PinnedBytes, "Host memory that is registered for RDMA.")
	e.byCause("errors_total", s.Errors, "Operations that failed.")
	e.byCause("failed_handshakes_total", s.FailedHandshakes, "Attempts to connect that failed, in either direction.")
}

func (e emitter) socket(s socket.Stats) {
	e.gauge("connections", s.Conns, "Connections that are open.")
	e.counter("rdma_connections_total", s.RDMAConns, "Connections made over RDMA.")
	e.counter("tcp_connections_total", s.TCPConns, "Connections made over TCP.")
	e.counter("sends_total", s.Sends, "Messages sent, and writes to streams.")
	e.counter("receives_total", s.Receives, "Messages received, and reads of streams.")
	e.counter("sent_bytes_total", s.BytesSent, "Payload sent.")
	e.counter("received_bytes_total", s.BytesReceived, "Payload received.")
	e.counter("copied_bytes_total", s.CopiedBytes, "Payload that the CPU copied.")
	e.counter("zero_copy_bytes_total", s.ZeroCopyBytes, "Payload that moved without a copy.")
	e.seconds("credit_stall_seconds_total", s.CreditStall, "Time during which data waited for room at the peer.")
	e.gauge("pinned_bytes", s.PinnedBytes, "Host memory that is registered for RDMA.")
	e.byCause("errors_total", s.Errors, "Operations that failed.")
	e.byCause("failed_handshakes_total", s.FailedHandshakes, "Attempts to connect that failed, in either direction.")
	e.byCause("fallbacks_total", s.Fallbacks, "Dials and listeners of the network auto that were left with TCP.")
}

func (e emitter) group(s group.Stats) {
	e.gauge("members", s.Members, "Live members, added up over the groups that this process has joined.")
	e.counter("failed_members_total", s.FailedMembers, "Members that this process has seen fail.")
	// A group's queue pairs have the same metrics as those of package qp.
	e.qp(qp.Stats{
		Conns: s.Conns, Sends: s.Sends, Receives: s.Receives, Writes: s.Writes, Reads: s.Reads, Atomics: s.Atomics,
		BytesSent: s.BytesSent, BytesReceived: s.BytesReceived, BytesWritten: s.BytesWritten, BytesRead: s.BytesRead,
		CopiedBytes: s.CopiedBytes, ZeroCopyBytes: s.ZeroCopyBytes, CreditStall: s.CreditStall, PinnedBytes: s.PinnedBytes,
		Errors: s.Errors, FailedHandshakes: s.FailedHandshakes,
	})
}

func (e emitter) transfer(s transfer.Stats) {
	e.gauge("peers", s.Peers, "Peers that are connected.")
	e.counter("failed_peers_total", s.FailedPeers, "Peers that went silent, died or broke the protocol.")
	e.gauge("rails", s.Rails, "Rails that can take requests, over all peers.")
	e.counter("batches_total", s.Batches, "Batches that succeeded.")
	e.counter("writes_total", s.Writes, "Writes to a peer's memory.")
	e.counter("reads_total", s.Reads, "Reads of a peer's memory.")
	e.counter("written_bytes_total", s.BytesWritten, "Payload written to a peer's memory.")
	e.counter("read_bytes_total", s.BytesRead, "Payload read from a peer's memory.")
	e.counter("retried_bytes_total", s.RetriedBytes, "Payload that was queued again because its rail failed.")
	e.counter("sent_notifications_total", s.NotificationsSent, "Notifications that a peer has confirmed.")
	e.counter("received_notifications_total", s.NotificationsReceived, "Notifications received.")
	e.seconds("credit_stall_seconds_total", s.CreditStall, "Time during which notifications waited for room at the peer.")
	e.gauge("pinned_bytes", s.PinnedBytes, "Host memory that is registered for RDMA.")
	e.byCause("errors_total", s.Errors, "Operations that failed.")
	e.byCause("failed_handshakes_total", s.FailedHandshakes, "Attempts to connect that failed, in either direction.")
	e.byCause("rail_failures_total", s.RailFailures, "Times that a working rail has failed.")
}

func (e emitter) s3rdma(s s3rdma.Stats) {
	e.gauge("transfers", s.Transfers, "Transfers that the servers are running.")
	e.counter("gets_total", s.Gets, "GETs whose data went by RDMA.")
	e.counter("puts_total", s.Puts, "PUTs whose data went by RDMA.")
	e.counter("sent_bytes_total", s.BytesSent, "Payload sent by RDMA.")
	e.counter("received_bytes_total", s.BytesReceived, "Payload received by RDMA.")
	e.counter("copied_bytes_total", s.CopiedBytes, "Payload that the CPU copied.")
	e.counter("zero_copy_bytes_total", s.ZeroCopyBytes, "Payload that moved without a copy.")
	e.seconds("queue_stall_seconds_total", s.QueueStall, "Time that transfers have waited for their turn or for a buffer.")
	e.gauge("pinned_bytes", s.PinnedBytes, "Host memory that is registered for RDMA.")
	e.byCause("errors_total", s.Errors, "Operations that failed.")
	e.byCause("fallbacks_total", s.Fallbacks, "Requests that were meant to use RDMA, and used an HTTP body.")
}
