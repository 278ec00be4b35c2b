// Package connectx models ConnectX-5 virtual functions with one RoCE or InfiniBand port
// each, well enough for the unmodified mlx5 kernel drivers and libmlx5 to run on them in QEMU.
//
// It exists to judge drivers, so it is strict: whatever breaks the device's programming rules
// becomes a misuse report. It shares no code or constants with the provider that it judges.
// docs/models.md says how far it can be trusted, and `go run ./tests/guest --help` lists its variants.
//
// Tests that need the model have the build constraint "kernel && mlx5", and steer it with package control.
// After a test has unloaded the driver, taken an interface down or killed the device, the guest's
// command mlx5-up brings the ports back.
//
// # Ports
//
//	            mlx5_0                     mlx5_1, with --cards 2
//	GUID        0200:00ff:fe00:0001        0200:00ff:fe00:0002
//	Ethernet    eth0, 02:00:00:00:00:01    eth1, 02:00:00:00:00:02
//	            10.78.0.1, fd78::1         10.78.0.2, fd78::2
//	InfiniBand  LID 5, fe80::200:ff:fe00:1 LID 6, fe80::200:ff:fe00:2
//
// On Ethernet, GIDs 1, 3 and 5 are RoCE v2 on the link-local, IPv4 and IPv6 addresses, and 0, 2 and 4 are
// the same for RoCE v1. VLANs and macvlans work. The interfaces carry RDMA but no other frames, so there is no
// ARP: a test that gives the cards further addresses also adds the neighbors, with `ip neighbor add`.
//
// On InfiniBand, a port has no IP address. A test can run `modprobe ib_ipoib`, and then give addresses and
// child interfaces to ib0 and ib1, which carry IP between the cards. A subnet manager at LID 1 answers
// queries for paths and multicast groups.
//
// Both cards are in one host. A connection through the connection manager therefore crosses between them
// only if the dialer binds the other card's address, as `rping -c -I 10.78.0.1 -a 10.78.0.2` does.
// Unlike real cards, the two never use the same queue pair number or memory key.
//
// # The fabric
//
// The fabric drops the packets that a real one would drop, and a reliable sender then runs out of retries:
//
//   - a packet whose MAC address and GID, or LID and GID, are not those of one port, and one whose answer
//     would not return to its sender;
//   - a packet from an unused GID, and on a connection one whose source is not the receiver's peer, or whose
//     destination is not the address that the receiver sends from;
//   - a packet between two VLANs, two versions of RoCE or two versions of IP;
//   - a packet between two partitions, or between two limited members of one. The subnet manager gives such
//     ports no path, even from a port to itself;
//   - InfiniBand multicast to another card that has not joined the group at the subnet manager.
//
// # What is modeled
//
//   - Transports: RC, UC, UD, DC and QP 1, with sends, writes, reads, 8-byte atomics, immediates, inline data and multicast.
//   - Memory: regions at any iova, up to 32 GiB in 4 KiB pages; re-registration; the flag for relaxed ordering;
//     windows; local and remote invalidation.
//   - Completions: 64- and 128-byte entries, payloads inside them, timestamps and the clock page, VLAN tags,
//     source LIDs and service levels, arming and resizing.
//   - Failures: keys, DC keys, bounds and rights; the RNR timer and count; the transport timeout and count;
//     flushing; the send-error state of UC and UD.
//   - Events: communication established, access error, invalid request, last WQE, SRQ limit, CQ overrun, QP fatal and
//     device fatal; on InfiniBand also changes of the port's state and partitions.
//   - The port: on Ethernet it goes down and up with its interface. Traffic counters and hw_counters count.
//
// Not modeled are routers, loss and reordering, MTUs that disagree, subnet management packets, the SQ-drained
// state, limits on outstanding reads, XRC (claimed only because Linux 6.1 insists), DC streams and the packets
// that connect DC, DEVX, on-demand paging, raw Ethernet and CQE compression.
//
// With --dma-buf the device claims on-demand paging, for no transport, because only then does the driver register
// a dma-buf. With --uar-4k it claims 4 KiB doorbell pages (UARs), but x86's pages still hold one each.
//
// # Misuse
//
// A bad key, a short buffer or a CQ overrun ends in an error completion or an event, as the verbs prescribe.
// Anything that no correct driver would do is reported as misuse. A malformed request (WQE) also completes with
// a local QP operation error, and a doorbell that disagrees with its record is dropped. The model reports:
//
//   - In a send WQE: a wrong index or QP number, reserved bits, an opcode that the transport lacks, a size too small
//     for the opcode, inline data that is too long or on a read, a segment of length zero, a bad address vector
//     or UMR segment, and any change between the doorbell and execution.
//   - A doorbell that is not one 8-byte store, is on the wrong UAR, is not the start of the last WQE, is at odds with the
//     doorbell record, announces nothing, or comes before the QP is ready to send.
//   - A BlueFlame copy that differs from the queue, is out of order, is too long or not whole blocks, or uses the same half
//     as the doorbell before. Plain doorbells need not alternate: libmlx5 does not on uncached UARs.
//   - More send blocks than completions have freed, more receives than the queue holds, and an SRQ link outside the queue.
//   - In a receive WQE: a segment of length zero or with the top bit set, and a terminator with a length.
//   - On a CQ: a consumer index ahead of the device, and an arm that is on the wrong UAR, has reserved bits or an
//     impossible sequence number, or is missing from the record.
//   - DMA outside RAM, malformed commands, and writes to registers that take none.
//
// Two things are ignored and counted instead, because correct programs cause them. One is an arm that repeats
// the sequence number of the last event. The other is a doorbell for a queue that was reset or destroyed, which
// the kernel does under a running program when the driver is unloaded.
//
// # How the model is attached
//
// QEMU's x-pci-proxy-dev forwards register accesses over a socket and shares the guest's RAM. Interrupts are MSI-X
// messages written through qtest. A doorbell is checked against memory while the guest waits, and its requests run
// after the guest has been released. Writing the command queue's address restarts the firmware, so a driver never
// finds objects that an earlier driver left behind.
//
// Package ifc has the positions of fields, which come from Linux 6.12. In the output of --trace, a command that the
// model refuses has a first output byte that is not zero; mlx5_ib reports any such failure as error -12.
package connectx
