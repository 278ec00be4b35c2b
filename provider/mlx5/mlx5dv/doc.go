// Package mlx5dv gives a program direct access to the send ring, the doorbell and the completion ring of a queue pair on a
// ConnectX (mlx5) device. The program can then write work queue entries (WQEs), the device's own form of a request, ahead of
// time. For each message it only patches a few bytes and rings the doorbell. Choose this package only if uverbs.QP.PostSend is
// too slow for you, or if other code, such as a GPU kernel, must post. examples/mlx5dv-template is a whole program.
//
// Nothing here is checked or locked, and a mistake can crash the process or corrupt registered memory. The program must:
//
//   - keep the rings from overflowing;
//   - ask for a completion at least once in each pass through the send ring;
//   - use a [Queue] from one goroutine at a time;
//   - not touch a Queue once its queue pair or its completion queue (CQ) is closed.
//
// # The bytes of a WQE
//
// Every field is big-endian. A WQE on RC or UC starts with these bytes:
//
//	1-2    the number of the WQE's first block, modulo 65,536
//	3      the opcode
//	4-6    the queue pair's number
//	7      the size of the WQE, in 16-byte segments
//	11     flags: 0x02 solicited, 0x08 signaled, 0x80 fence
//	12-15  the immediate, or for a send the key to invalidate
//
// The data of a send starts at byte 16. A write, read or atomic has the remote address in bytes 16-23 and the remote key in
// 24-27, and its data starts at byte 32. An atomic first has there the value to add or swap in, and then the one to compare with.
//
// Data is a list of 16-byte segments of length, key and address. Inline data is a 4-byte length with its top bit set, and then the bytes.
//
// # Ringing and polling without this package
//
// [Queue.Ring] and [Queue.Poll] contain the memory barriers, which package mlx5 lists. Code that cannot call them must supply its
// own barriers, and follow these steps:
//
//  1. Store the number of the block after the last WQE, modulo 65,536, in SendRecord.
//  2. Store the last WQE's first 8 bytes at Register + *NextHalf, in one piece. XOR *NextHalf with BlueFlameSize.
//  3. Let n be the count in CQRecord, and look at the last 64 bytes of entry n, modulo the number of entries.
//  4. Once that entry has arrived and been read, store n + 1, modulo 2^24, in CQRecord.
//
// The last 64 bytes of a completion entry hold:
//
//	54, 55          after an error, the vendor syndrome and the syndrome
//	60-61           the number of the WQE's first block, modulo 65,536
//	63, top 4 bits  0 for success, 13 for an error
//	63, lowest bit  the entry has arrived when this equals the lowest bit of n ÷ the number of entries
package mlx5dv
