// Package abi holds the structs and constants of Linux's RDMA interfaces: the commands and ioctls of the verbs,
// RDMA netlink, the connection manager, and the rxe, mlx5 and efa drivers. Choose it only to talk to the kernel
// yourself. Programs that want to do RDMA use package uverbs, or the packages above it.
//
// tools/gen-abi generates the files named *_gen.go from the uapi headers of Linux 6.12. The comment of each name
// gives its C spelling. The Go names drop prefixes such as ib_uverbs_, and do not change when Linux renames
// something.
//
// Structs have the layout of 64-bit Linux on every target. Reserved members and padding are blank fields, and
// flexible array members are left out. Fields are in the host's byte order, unless their type is [BE16], [BE32] or
// [BE64]. A union is one field, with a method for each other way to view it. Socket addresses are byte arrays.
// Constants are untyped, because the kernel carries the same value in fields of several widths.
package abi

//go:generate go run ../tools/gen-abi -out .
