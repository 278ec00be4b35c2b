// Package rdmatest provides RDMA devices that live inside the process, for testing programs on any system, with no hardware,
// kernel module or privilege. A [Fabric] is a network of such devices. Every Config of this module that has a Device field takes one.
//
// A device from [Fabric.NewDevice] behaves as Linux 6.12's Soft-RoCE does, without most of that driver's faults, and the library
// drives it with the same code. It checks keys, bounds, rights and queue limits. Its rings and transfers are ordinary Go memory, which
// the race detector watches. A fabric that is made inside a testing/synctest bubble times its retries by the bubble's clock.
//
// [Fabric.NewDCDevice] makes a device that also has the dynamically connected (DC) transport of a ConnectX. [Fabric.NewEFA] makes an
// AWS Elastic Fabric Adapter (EFA), which carries out requests in any order.
//
// Choose this package for unit tests. To test on a real kernel without a card, add a Soft-RoCE device with package link.
//
// # Differences from real devices
//
// A test can pass here and fail on a real device if it relies on one of these:
//
//   - A request that needs no retry has completed, on both sides, when the post returns. On a device it completes later, so use
//     CQ.Wait rather than a single Poll, and leave its buffers alone until then.
//   - Requests run one at a time, so a write may send what an earlier read has fetched. On a device that needs work.Fence.
//   - The MTU is 4096. On Ethernet of 1500 bytes it is 1024, which also limits a datagram.
//   - Nothing is lost without [Fabric.Partition]. On a device, the unreliable transports (UC and UD) lose messages.
//   - A multicast member needs only QP.Attach. On RoCE the host must join the IP group too.
//   - Any amount of memory can be registered, and a read-only mapping with any rights.
//   - One request can move 2 GiB. A ConnectX moves 1 GiB.
//   - The range of a memory window is checked, and invalidating a window that is not bound fails the request. Linux's Soft-RoCE does neither.
package rdmatest
