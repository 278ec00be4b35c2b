// Native measures what posting and polling cost on this CPU, beside libibverbs and a cgo binding
// of it. All run over plain memory, so it needs no device. docs/performance.md sums up the figures.
// This command makes one run of some workloads, and prints their nanoseconds:
//
//	tests/bench/native/run -only mlx5/request=send
//
// Debian's libmlx5 and librxe run unchanged, and a shim answers their system calls. Package uverbs gets the same
// answers in the same process.
//
// One call posts a batch on one RC queue pair, and one polls it. Requests are of 4 KiB, except for atomics and
// inline data, whose size is in the name. Nothing allocates. The C side is thread-safe, and takes the fastest of
// four ways, as in package tests/bench; librxe has no mode without locks. The cgo side is the same C, with one call
// from Go to post and one to poll. It converts nothing and passes no pointer.
//
// The same stand-in for the device serves Go and C. It writes the completions of 256 requests before the clock
// starts. After the clock stops, it decodes all 256, and checks them, the doorbells, and the IDs that were polled.
// On rxe, neither side makes the doorbell's system call: both call a function that counts. Reads and atomics are
// left out there, because our poll checks that the kernel has filled their buffers.
//
// A run has 10 interleaved rounds, each on new queues. A round is the mean of the middle half of its laps, less an
// empty lap. A run's ratio is the median over its rounds.
package main
