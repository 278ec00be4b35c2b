// Package provider is the contract between package uverbs and the providers,
// and the bookkeeping that they share so that all refuse the same requests.
//
// Package uverbs holds one lock for each send queue, receive queue, SRQ and CQ
// around posting and polling, and around the methods that say so. It checks
// states and device limits, and closes children before their parents.
//
// # Adding a provider
//
// Of the existing providers, provider/rxe is the one to read first. provider/mlx5 has rings that hardware
// writes, and provider/efa has requests that complete in any order.
//
//  1. If package abi lacks the driver's structs, add their names to tools/gen-abi/names.txt and run `go run ./tools/gen-abi`.
//  2. Export a [Driver] with the kernel's ID for the driver, its name, and a function that opens a [Context]. Add it to the
//     list in uverbs/providers.go.
//  3. Embed [Defaults] in the context, and write Caps, NewCQ, NewQP and NewAH. Replace a default wherever the driver wants
//     private data, which goes in a kernel.DriverData. Get all memory from the context's File, so that leak checks and unit tests see it.
//  4. Write PostSend, PostRecv and Poll, by the rules below.
//  5. Test the provider, first without a device and then on one.
//
// # Describing the device
//
// Each field of [Caps] names a behavior. If the new driver has a quirk that none describes, add a field for that behavior.
//
//   - Caps.Services has the transports, with the operations and limits of each. [InfiniBand] returns RC, UC and UD.
//   - Service.Addressed says that requests name their peer, and Service.Unordered that they complete in any order.
//   - Caps.NoInterrupts says that CQs raise no events, so that waiters must poll at intervals.
//   - Caps.MaxRead is the longest read that the driver handles well.
//   - The optional interfaces [Pauser], [Resetter], [ReceiveFlusher] and [FailureFinder] give the help that a driver needs
//     around a pause, a reset or a failure.
//
// # Posting and polling
//
// The methods must not allocate. Their slices are lent from the caller's stack, so they must keep no pointer into them.
//
// A ledger records the pending requests of a queue, and maps each completion back to its request. Use [OrderedSends] where a
// completion also ends every earlier request, and [OrderedRecvs] where receives complete in the order of posting. With
// [UnorderedRecvs], as on an SRQ, the device hands back the index of a slot. With [TaggedSends] and [TaggedRecvs], as on SRD, it
// hands back a 16-bit tag, which tells a late completion from that of a later request.
//
//   - Ask the ledger's Fit how many requests there is room for. Only a polled completion makes room.
//   - Refuse exactly what [SendRules.Check] and [RecvRules.Check] refuse. An encoder may call them, or test the same conditions as it
//     writes and leave the error to [PostStopped] and [Recvs.Refusal].
//   - Report an exceeded limit with fault.Exceeded, which callers see as a *uverbs.LimitError.
//   - Call Commit or Publish before the device can see a request.
//   - Keep the record update, barriers and register stores of a doorbell in one assembly function, where the goroutine cannot be preempted.
//   - Poll returns fewer completions than it has room for only if the ring is empty. It calls CQSpec.Failed for each failure, leaves
//     out the completions of [OpMarker], and reports an entry that matches no request with [Corrupt].
//
// # Testing a provider
//
// In the provider's unit tests, providertest.CheckEncoder shows that the encoder refuses the same requests as the shared rules,
// with the same errors. providertest.CheckCacheLines shows that the poster and the poller write to separate cache lines.
//
// `go test ./tests/conformance -device NAME` shows that the device behaves as package uverbs documents. The suite asks
// Device.Features and Device.Supports what to expect, so it needs no change.
//
// A test between two Go programs cannot reveal a wrong byte order, because both make the same mistake. tests/interop checks every
// byte against a C peer, and tests/conformance/mlx5 shows how to compare requests with those of rdma-core's provider.
package provider
