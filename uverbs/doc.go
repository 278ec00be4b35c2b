// Package uverbs is the RDMA verbs in pure Go, for Soft-RoCE (rxe), ConnectX (mlx5)
// and AWS EFA devices. Most programs are better served by package qp or socket.
//
// Open a [Device]; make a [CQ] and a [PD]; register memory as an [MR]; make a
// [QP], swap [Endpoint] values with the peer, and [QP.Connect]. Then post
// requests of package work, and [CQ.Poll] or [CQ.Wait] for their completions.
//
// Every object may be used from many goroutines. Close is idempotent, wakes every
// waiter, and first closes the objects that depend on the one being closed. The
// zero value of every config works, except
// that a QPConfig needs a CQ.
//
// A posted buffer belongs to the device until its completion has been polled,
// [QP.Drain] has succeeded, or the queue pair has been reset or closed.
package uverbs
