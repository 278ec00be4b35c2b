// Package socket offers byte streams and message sockets, over RDMA or TCP.
//
// [Dial] and [Listen], or a [Dialer] and a [ListenConfig], return a net.Conn and a net.Listener, so that a
// service moves to RDMA by changing how it dials and listens. With the network
// "auto", a listener serves RDMA and plain TCP clients on one port, and a dialer
// falls back to TCP.
//
// A [Sender] and a [Receiver] carry whole messages from many programs to one. Over
// RDMA the other end may be a message endpoint of libfabric.
//
// With a Device of package rdmatest, whose addresses exist only in the process,
// TCP uses 127.0.0.1 in place of every host, and the same port.
package socket
