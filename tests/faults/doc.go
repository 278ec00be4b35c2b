// Package faults shows what the upper packages do when things go wrong. It provokes in them the single faults that
// package conformance provokes in the verbs, such as a removed device or too little locked memory, and has these further tests.
//
// # Each kernel call fails in turn
//
// A scenario of set-up, traffic and teardown runs once, while its commands, doorbells, mappings, event reads and
// connection-manager calls are counted. It is then repeated once for each of those calls, which fails with an errno that Linux might
// give. In process the test also unplugs the device before each call. Every run must end without a panic or a hang, and meet
// these conditions:
//
//   - A call that succeeds has moved the right bytes.
//   - If the scenario fails, a returned or logged error matches the errno, and for a registration ErrMemlock. Two failures show
//     only at the peer: a listener rejects a request if it cannot look up the device, and a goodbye that Close cannot send looks
//     like a broken connection.
//   - Once the scenario's objects are closed, no resource is left, unless the failed call was a destroy and was reported. Once the
//     device is closed, no resource is left in any case.
//
// In process this covers every call under uverbs, cm, qp, socket, group and shmem. On rxe and mlx5 it covers uverbs, and qp connected to
// itself, for the first and the last call of each kind in each scenario, or for all with -every-call.
//
// # The link is cut at random moments
//
// Seeded data goes through every layer, and the link is cut before, during or after the transfer. The sender ends with Close,
// CloseWrite, Flush, Shutdown or Quiet. If none of the sender's calls returned an error, the receiver must have every byte. The
// test runs 40 seeds in process and 3 on rxe.
//
// Package socket tests the machine's TCP in the same way, with a socket filter that drops every packet. Package transfer cuts and
// restores two of three rails while several batches run, on RC and on SRD with and without writes; -seeds 50 runs more than its two
// seeds. That test checks every byte and notification, and its receiver reuses its memory as soon as it is notified. In
// tests/e2e/cluster, netem delays a rail's packets until their batch has ended, and the test checks that they write nothing.
//
// # Regions over 4 GiB
//
// On a real device these tests lock over 4 GiB of memory, so they need a flag:
//
//	go run ./tests/guest --kernel 6.1 --memory 6144 test ./tests/faults -- -run 4GiB -large-region
package faults
