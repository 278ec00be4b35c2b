// Package rxe is the provider, or user-space driver, for Soft-RoCE, the kernel's software device. The kernel
// allocates the rings, which are the queues' memory, and this package fills and drains them. The doorbell, which
// tells the device of new requests, is a system call.
//
// Package uverbs picks it by the device's driver. Its entry points take internal
// types, so no other module can call them, and they may change in any release.
//
// # Older kernels
//
// The rings have the same layout from Linux 5.10 to 7.3, but drivers before 6.1 behave differently, and are refused. The
// driver of 5.10 has no memory windows and no extended device query. Up to 5.15 a request cannot name an address handle. Up to
// at least 5.18, a send that is posted to a failed queue pair never completes, so QP.Drain would wait for ever.
//
// # Faults of the driver
//
// The library works around these faults, so that programs do not see them. Linux 6.12 to 7.3 report a request that failed locally as
// flushed. After a single reset they send stale requests. Linux 6.1 to 7.3 fail to flush a receive that is posted after a failure.
//
// By its source, Linux 6.12 can keep a packet that arrives just as a reset begins, and the queue pair's destruction then waits 50 s for
// it. The library resets twice, and the second reset frees that packet. The wait remains only if the packet is not queued until then.
//
// Before Linux 6.4, a reset frees the packet that another CPU is handling. There the library closes a queue pair without a reset, as
// libibverbs does. QP.Reset first waits some milliseconds for the packets that have arrived, but only QP.Fail keeps new ones away.
//
// docs/kernels.md lists the faults that programs can meet. One of them fails a send of several packets when acknowledgements are
// late: a request that is acknowledged while it is being repeated stays in the queue. At the next timeout it goes out once more,
// empty, and shifts the packets behind it.
package rxe
