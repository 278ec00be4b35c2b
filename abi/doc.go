// Package abi holds the structs and constants of Linux's RDMA interfaces:
// uverbs commands and ioctls, RDMA netlink, the connection manager, and the
// rxe, mlx5 and efa drivers. Programs that only want to do RDMA use package uverbs.
//
// The files named *_gen.go come from the uapi headers of Linux 6.12, by way of
// tools/gen-abi. Each name's comment gives its C spelling. Go names drop
// prefixes such as ib_uverbs_, and stay as they are when Linux renames.
//
// Structs have the layout of 64-bit Linux on every target. Reserved members
// and padding are blank fields, and flexible array members are left out. Fields
// are in host order unless their type is [BE16], [BE32] or [BE64]. A union is
// one field, with a method for each other way to view it. Socket addresses are
// byte arrays. Constants are untyped, because the kernel carries the same
// value in fields of several widths.
package abi

//go:generate go run ../tools/gen-abi -out .
