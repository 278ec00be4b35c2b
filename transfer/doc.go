// Package transfer moves bulk data between hosts, asynchronously and over all of their RDMA devices.
// It is for KV caches, weights and checkpoints.
//
// An [Engine] registers memory as segments, and meets its peers over TCP. A program opens a peer's
// segment by name, puts reads and writes into a [Batch], and submits that. The engine spreads the
// batch over the rails to the peer, where a rail is a port of this host with its way to one of the
// peer's. If a rail fails, the others take over its work. A batch can end with a notification,
// which the peer gets once all of the batch's data has arrived.
//
// The requests of a batch have no order, and nor have batches that run at the same time.
// That is what lets the package use many rails, and run on AWS EFA as it does on RoCE and InfiniBand.
//
// A Batch belongs to one goroutine at a time. Everything else is safe for concurrent use.
package transfer
