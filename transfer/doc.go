// Package transfer moves bulk data, such as a model's KV caches, weights and checkpoints, between the
// memories of hosts. It works asynchronously, over all of the hosts' RDMA devices at once.
//
// Choose it when many scattered blocks must move fast, when a host has several devices, or on AWS EFA.
// For ordered messages or atomics over one device use package qp, for a net.Conn package socket, and for
// a fixed set of members that work together packages group and shmem.
//
// # Terms
//
// An [Engine] holds a host's devices. A [Segment] is memory that is registered on all of them, which
// means that it is pinned and that the devices can reach it. A [Peer] is another engine. Two engines meet
// over a control connection, which is ordinary TCP or TLS. A rail is a local port together with its
// path to one of the peer's ports.
//
// A program opens a peer's segment by name, puts reads and writes into a [Batch], and submits that. The
// requests are one-sided: the devices move the data, and the peer's program takes no part. The engine
// spreads a batch over the rails, and if a rail fails, the others take over its work. A batch can end with
// a [Notification], which the peer gets once all of the batch's data has arrived.
//
// The requests of a batch have no order, and neither do batches that run at the same time. That is what
// lets the package use many rails, and run on EFA's unordered transport (SRD) as it does on the reliable
// connections (RC) of RoCE and InfiniBand.
//
// One goroutine at a time may build, submit or reset a Batch. Everything else is safe for concurrent use.
//
// # Rails
//
// The engine pairs each port with the peer's port that it is likeliest to reach: one in the same subnet,
// and among equals the one in the same position. It tests the pair with traffic, and tries the next if
// that fails. Where one host has more ports, several of them pair with one port of the other host.
//
// A rail gets new work as it finishes work. The amount of data that it may have in flight shrinks with its
// share of the traffic, so that a slow rail does not finish last. The engine retries a failed rail, with
// pauses of at most two seconds. If a device is removed and returns under its name, the engine opens it
// again and registers the segments on it.
//
// When no rail is left, the engine tries each once more, and then fails the batches with [ErrNoRail]. That
// takes about two seconds for each of the peer's ports in the same subnet. A request that the peer's device
// refuses is tried three times, and then fails only its own batch, with [ErrRefused].
//
// # On EFA
//
// A port sends to 16 peers through each queue pair, and serves all peers through at most 16 others. When
// one of the serving queue pairs is closed to stop a peer's late writes, the peers that share it connect
// again and repeat what was in flight.
//
// If a device of either side cannot write, the receiver of a write reads the data instead. The receiver can
// then read all of the source segment, and on an engine with such a device a peer can read every segment
// that it may open. Such writes allocate, and their bytes and failures show on the receiver's rails. If only
// the peer's device lacks writes, register the source with uverbs.RemoteRead.
//
// # Testing without a device
//
// Put devices of package rdmatest into [Config.Devices], and cut a rail with Fabric.Partition. An engine
// tries the peer's other ports too, so to stop a device's traffic, partition it from all of them.
// Fabric.Unplug removes a device for good: a replacement has another name, so the engine does not use it.
package transfer

// This is how the unexported parts fit together:
//
//	port      a local port, which outlives the loss of its device
//	adapter   what a port has created on one opening of its device
//	rail      the record of a pair of ports, one on each side
//	link      one connection over a rail, which carries only this side's requests
//	target    the queue pair at which a peer's link ends
//	slot      the job of keeping one link up for a port
//	span      a run of a batch's bytes that has yet to move
//	flight    a span that a link has posted with one doorbell
//	lane      the queue of the batches that prefer the same links
//	pull      a write that the peer carries out by reading
