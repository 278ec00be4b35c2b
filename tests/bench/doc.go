// Package bench compares the library's speed with that of libibverbs, rsockets and UCX,
// on the same device in the same run. docs/performance.md sums up the figures.
//
// rows.go, calls.go and transfers.go list what is compared, and testdata records each row's counts.
// To add a row, add a line to one of those files and record it. To count the rows that match a
// pattern and judge them against the record:
//
//	go run ./tests/guest test --count-instructions --device mlx5 ./tests/bench -- -run Counts -rows 'UD|inline'
//
// The flag -record rewrites their record instead, -laps prints every lap of both sides, and -profile 2000 divides
// our instructions among functions, from that many samples of the program counter. After -record,
// `go run ./tests/bench/publish` rewrites the page and the charts.
//
// # Counting
//
// The guest has one CPU, whose clock advances by 1 ns for each instruction. It stands still while the device works, so the
// first poll finds every completion. A lap, the unit of measurement, is 64 requests, or 256 for batches on 16 queue pairs.
// One lap warms up, and the shortest of the next four counts. A timer tick or the Go runtime's monitor lengthens about one
// lap in 60, and nothing shortens one. The garbage collector is off during the laps.
//
// A row fails if its ratio or its allocations are more than 5% worse than its record, or if the rows and the record differ.
// Rows with several goroutines depend on the order in which those are scheduled, and may be 25% worse: those with 64
// callers, the stream transfers in one direction, and the barriers.
//
// # Rows of the verbs
//
// Rows are on RC and have one SGE unless their names say otherwise. A request that uses up a receive is counted with that
// receive and its completion. A ConnectX has no flush and no atomic write, so those operations have no row.
//
// Senders and receivers are on one device and share one CQ. Each queue has a depth of 32 and 4 SGEs. With "16 QPs", 16 senders
// take turns; with "one poll", all 16 post before a single poll. Both sides follow one plan, with requests that are built
// beforehand. Each reads the status and ID of every completion, and the length and immediate of a receive. The benchmark
// checks the sum of those values, and the bytes of every request.
//
// The C side is built with gcc -O2, with a loop compiled for each kind of request. A row takes the fastest of four ways:
// ibv_post_send or ibv_wr_*, with ibv_poll_cq or ibv_start_poll. The delivery of small payloads inside completions is off,
// which saves C a copy. Both sides use BlueFlame. Lock-free C has MLX5_SINGLE_THREADED=1 and a single-threaded CQ.
//
// On EFA, rows are on SRD unless they say otherwise, and each queue has 2 SGEs. Debian's libefa has no mode without locks.
// Our CQ can raise events, so each of our polls also rings its doorbell, which C's does not. Debian 12's libefa cannot write,
// so `LIBEFA=DIR tests/bench/measure efa` counts the writes against the later libraries in DIR.
//
// On Soft-RoCE, C polls with ibv_poll_cq, because ibv_end_poll skips an entry there.
//
// # Rows of the calls above the verbs
//
// A figure is for one call, one round trip, or one request of a batch. Data is in memory that is not registered,
// unless the row says "registered". The model counts the doorbells of both ends together; the goal for a stream is 9 for 1 MiB.
//
//   - The libibverbs peer is one thread that makes the same requests in its fastest way. It sends up to 64 bytes inline, and
//     copies larger plain data through registered memory, at both ends of a message.
//   - The rsockets peer has default settings and TCP_NODELAY, and one thread serves both ends without blocking. We use one
//     goroutine for a round trip, and two for a transfer in one direction.
//   - The UCX peer is version 1.13 on its own mlx5 data path (rc_x), with thread-safe workers. Each put, or each 16, is
//     followed by a flush.
//   - With 64 callers, each goroutine makes 16 calls in a lap. It yields inside the first, since calls would otherwise never
//     overlap on one CPU.
//   - On a card, a completion arrives after the first poll. To imitate that, the rows marked "late" force the first poll of each CQ
//     after a post to find nothing, and the peer also makes one empty poll. The wrapper around the provider that does this
//     counts toward our instructions.
//   - A figure of package transfer is for one scattered block, and includes adding it to a reused batch. The peer posts requests
//     that are built beforehand, in 16s. The goal stands for 250 instructions. Batches of 64 cost more for each block, because
//     fewer blocks share the cost of the batch itself.
//   - The row of package s3rdma is what a server does once it has parsed a token: Server.Writer, one Write and Close. The C loop
//     makes the same 256 writes of 256 KiB, in batches of 16. Both sides have their initiator and address handle from an earlier request.
package bench
