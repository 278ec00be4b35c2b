// Package mlx5 is the provider, or user-space driver, for ConnectX-4 and later adapters. It allocates
// the rings, which are the queues' memory, writes the device's own request format into them and rings
// doorbells in the device's memory, so the data path makes no system call.
//
// Package uverbs picks it by the device's driver. Its entry points take internal
// types, so no other module can call them, and they may change in any release.
// It opens devices only on amd64 and arm64, and takes the CPU to be little-endian.
//
// # Doorbells
//
// A doorbell is the store that tells the device of new requests. A post of one request of up to 256 bytes copies the request itself
// to the device (BlueFlame). Any other post writes a plain doorbell of 8 bytes. The first 16 queue pairs of an open device each get a
// BlueFlame register of their own, which passes to a later queue pair when its owner closes. Further queue pairs share a plain doorbell
// without a lock, as all do if the CPU or the device has no BlueFlame.
//
// Registers lie in doorbell pages (UARs), which all programs on a device share, and of which a virtual function has few. An open device
// takes one page, and one more for every two BlueFlame registers: at most 9, as libmlx5 does. When the firmware has none left, further
// queue pairs use the plain doorbell. Only uverbs.Open fails without a page, and its error names the firmware setting to raise.
//
// The memory barriers are those of rdma-core:
//
//	                                            amd64   arm64
//	Between requests and the doorbell record    none    DMB OSHST
//	Before and after a store to a register      SFENCE  DSB ST
//	After finding completions, once for a batch LFENCE  DMB OSHLD
//
// # Locked memory
//
// Rings count against RLIMIT_MEMLOCK, in whole pages for each queue. One more page holds the doorbell records of 64 queues.
// In these sizes, which are in bytes, each factor in parentheses is rounded up to a power of two:
//
//	Send ring                        (SendDepth × blocks of the largest request) × 64, at least 256
//	Receive ring, in the same pages  (RecvDepth) × (MaxRecvSGE) × 16
//	SRQ                              (Depth + 1) × (MaxSGE + 1) × 16
//	CQ                               (Size + 1) × EntrySize
//
// On RC and UC, a request takes one block of 64 bytes with MaxSendSGE up to 2 and MaxInline up to 28, and each further block adds
// 4 SGEs or 64 bytes. A datagram takes 32 bytes more and a DC request 48, and QPConfig.Windows makes it at least three blocks. A send
// ring has at most 32,768 blocks, so large requests lower the greatest SendDepth.
package mlx5
