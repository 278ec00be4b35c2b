// Package socket offers byte streams and message sockets, over RDMA or TCP. RDMA (remote direct memory access) lets
// network cards move data between programs without the kernel. Choose this package to move an existing service to RDMA, or
// if a program must also work on hosts without it. Choose package qp if you need to read or write the peer's memory
// directly.
//
// [Dial] and [Listen], or a [Dialer] and a [ListenConfig], return a net.Conn and a net.Listener. A service therefore moves
// to RDMA by changing only how it dials and listens. With the network "auto", a listener serves RDMA clients and plain TCP
// clients on one port, and a dialer falls back to TCP.
//
// A [Sender] and a [Receiver] carry whole messages from many programs to one, without a copy over RDMA. The other end may
// then also be a message endpoint of libfabric.
//
// The addresses of a Device from package rdmatest exist only within the process. With such a Device, TCP uses 127.0.0.1 in
// place of every host, and keeps the port. An "auto" listener on 10.0.0.1:0 can then be dialed at its Addr, with any
// network, by a Dialer on that fabric. Plain TCP clients reach it at 127.0.0.1.
package socket
