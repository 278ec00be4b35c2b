// Package uverbs is the RDMA verbs in pure Go, for Soft-RoCE (rxe), ConnectX (mlx5) and AWS EFA devices. The verbs
// are RDMA's lowest interface: a program posts requests to a queue, the device carries them out, and the program
// polls for their results.
//
// Choose this package to control every request and completion, to send datagrams, or to port a program from
// libibverbs. Most programs are better served by package qp, which has blocking calls with flow control, or by
// package socket, which has a net.Conn. Package transfer moves bulk data over all of a host's devices.
//
// # Objects
//
//   - A [Device] is an open RDMA adapter. Each of its ports has addresses, which are called GIDs ([GID]).
//   - A protection domain ([PD]) groups the objects that may be used together.
//   - A memory region ([MR]) is memory that is registered, so that the device can access it. A memory window ([MW])
//     gives a peer revocable access to part of a region.
//   - A queue pair ([QP]) is a send queue and a receive queue, which together are RDMA's counterpart of a socket.
//     Its [Transport] says whether it is reliable, and whether it is connected to one peer.
//   - A completion queue ([CQ]) receives a completion for each request that has ended.
//   - A shared receive queue ([SRQ]) holds receive buffers for many queue pairs.
//   - An address handle ([AH]) holds the address of a peer, for the transports that have no connection.
//
// # Use
//
//  1. [Open] a device, and make a CQ and a PD on it.
//  2. Register memory with [PD.Alloc] or [PD.Register].
//  3. Make a queue pair with [PD.NewQP]. Swap [Endpoint] values with the peer by any means, and call [QP.Connect]
//     on both sides. Package cm can do this step by IP address.
//  4. Post the requests of package work with [QP.PostRecv] and [QP.PostSend].
//  5. Collect their completions with [CQ.Poll] or [CQ.Wait].
//
// Every object may be used from many goroutines. Close is idempotent, wakes every waiter, and first closes the
// objects that depend on the one being closed. The zero value of every config works, except that a [QPConfig] needs
// a CQ.
//
// A posted buffer belongs to the device until its completion has been polled, [QP.Drain] has succeeded, or the
// queue pair has been reset or closed.
//
// If a device does not work, [Diagnose] says why. Package rdmatest has devices for tests.
package uverbs
