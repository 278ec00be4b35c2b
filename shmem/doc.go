// Package shmem lets the processes of a parallel program read, write and combine each other's memory, in the manner of OpenSHMEM.
//
// The processes are the members of a [group.Group], and each has a number, its rank. [New] gives every member a heap of the
// same size, in which all of them allocate the same blocks. The heap is therefore symmetric: a [Block] and a rank
// name memory anywhere in the group. A member can write that memory (a put), read it (a get) or change it atomically,
// and the program that owns it takes no part. A lane is one of the group's connections to each member; see [Heap.Lane].
//
// Choose shmem when a fixed set of processes computes on shared arrays. Choose package group for messages
// between members, package qp for one connection, and package transfer to move bulk data between peers that come and go.
//
// # Collectives and teams
//
// A collective is a call that all members make, in the same order and with the same arguments, except where a
// call says that one of its blocks may differ. The collectives are New, [AllReduce], [ReduceScatter], and the methods
// Alloc, Free, Barrier, Broadcast, AllGather, Collect, AllToAll, SplitStrided and Split2D. A team is a subset of the
// members that runs collectives by itself; see [Heap.SplitStrided].
//
// A collective first completes this member's transfers on all lanes. The members then compare their arguments, so
// one member's mistake is an error for all, and leaves the heap usable. The exception is Barrier: if one
// member calls it while another calls a different collective, the group fails. No member's memory changes
// before that member has made the call, so a collective needs no Barrier ahead of it.
//
// A collective is short if the data that it puts in a block, or takes from one, has at most 1 KiB, or at most 16 bytes for
// each member. A short one takes a logarithmic number of rounds of messages.
// A long one moves its data by reads and writes, without copying it on the way.
//
// # Failure and cancellation
//
// If a member fails, the collectives of its teams and the transfers to it return a [group.MemberError].
// Teams without that member keep working.
//
// A collective that is canceled while it waits for the other members must be called again, with the same arguments and
// data. New and the long collectives can also be canceled after that wait. Their blocks are then in an unknown
// state, and later collectives fail until the heap, or the team, is replaced by a new one. The other members
// are not told of a cancellation, and wait until their own contexts end.
//
// Canceling a Put or Get of registered memory that the device has begun ends its lane, and so fails the group. Any other
// transfer or atomic that has begun goes on as a non-blocking one, and its error matches [ErrMayComplete].
package shmem
