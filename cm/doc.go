// Package cm connects reliable (RC) queue pairs by IP address and port, through the kernel's connection manager, rdma_cm.
// Choose it if you make your own queue pairs with package uverbs, or if the peer is a program on librdmacm or libfabric's verbs
// provider. Otherwise package qp is easier: it does all of this for you, and also works on addresses without RDMA.
//
// A client calls [Resolve], makes a queue pair on the device that [Conn.DeviceName] names, posts receives, and calls
// [Conn.Connect]. A server calls [Listen], takes each request from [Listener.Next], makes a queue pair likewise, and answers with
// [Conn.Accept] or [Conn.Reject]. When the connection ends, for any reason, the queue pair moves to uverbs.StateError, which
// flushes its requests. This package never closes a queue pair.
//
// The package needs /dev/infiniband/rdma_cm, and asks the kernel to load the module rdma_ucm if that node is missing. With a
// Config.Device from package rdmatest it runs in process, on any system.
//
// # Addresses
//
// An address must belong to an interface with an RDMA device; on InfiniBand, that is an IPoIB interface. A link-local address needs
// its zone, as a name or an index: "[fe80::1%eth0]:7471". RDMA port numbers are separate from TCP's, so one program can listen on the
// same number for both.
//
// # Unequal MTUs
//
// The client's request dictates the MTU, the size of a packet, for both sides. If that is too large for the server, Accept rejects
// the request, names an MTU that fits, and returns syscall.EMSGSIZE. Connect then asks again with that MTU, and the server gets the new
// request from Next. A librdmacm client does not ask again, and a librdmacm server does not check the MTU. With such a peer, give both
// interfaces the same MTU, or set Params.QP.MTU in the client.
//
// # Errors
//
// Errors match these values under errors.Is:
//
//   - uverbs.ErrRejected, as a [*RejectError], from Connect: the listener rejected the request or closed, its backlog is full, or it
//     is confined to another device; the error says which. The kernel rejects without a reason if the listener has that port only on
//     another address of the device.
//   - syscall.ECONNREFUSED, from Connect: nothing listens on that port.
//   - syscall.ETIMEDOUT, from Resolve, Connect or Accept: no neighbor answered in 5 s, or no peer answered in 70 to 100 s, depending on
//     the kernel's version. The error names both addresses and the interface. Use the context for a shorter limit.
//   - syscall.ECONNABORTED, from Connect or Accept: the peer gave up half way, or still had a connection to a queue pair of that number.
//   - syscall.EADDRINUSE, from Listen or Resolve: the local port is taken.
//   - uverbs.ErrNoDevice, from Listen or Resolve: the module or the node is missing, or the address is on an interface without a device.
//   - uverbs.ErrDeviceLost, from any call: the device was removed.
//
// [Conn.Err] says why a connection has ended. The connection manager has no keep-alive, so it does not notice a peer whose machine
// or link dies, or an IP address that is deleted. The next request on the queue pair does.
//
// # Resources and privileges
//
// Every method is safe for concurrent use. All connections and listeners of a process share one descriptor and one goroutine, which
// end with the last of them. Waiting holds no thread, and a listener on which nobody calls Next delays no other listener or connection.
//
// The kernel takes commands only under the credentials that opened the node. After Setuid or Setgid, this package opens the node
// again on one dedicated thread and moves everything over, so connections and listeners survive, even on privileged ports. The new
// user must be able to open the node, which has mode 666 by default.
//
// # Limits
//
// The package has no datagram services, multicast joins or native InfiniBand addresses. It is tested against rdma-core's rping and
// ucmatose. According to the kernel's source it needs nothing newer than Linux 4.16. That release can set the path of a RoCE
// connection, which Params.QP.MTU, Params.QP.Path and unequal MTUs require.
package cm

import (
	"net/netip"

	"github.com/pureverbs/pureverbs/internal/bridge"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/uverbs"
)

// Config holds the settings of [Resolve] and [Listen]. The zero value works.
type Config struct {
	_ struct{}

	// Device confines the connection or the listener to one device, which may come from package rdmatest. Resolve
	// then connects from an address of that device, and a listener rejects the requests that arrive through
	// another.
	Device *uverbs.Device
	// LocalAddr is the address and port that Resolve connects from. Either part may be zero. By default the address
	// is one of Device, or else the one that the routing table chooses.
	LocalAddr netip.AddrPort
	// Backlog is how many requests may wait for Listener.Next; 4,096 by default. Further requests are rejected.
	Backlog int
}

var verbs = bridge.Get[uverbs.Device, uverbs.PD, uverbs.CQ, uverbs.QP]()

// machine returns the system that config is for, and its device if it names one.
func (config *Config) machine() (kernel.System, *kernel.Device) {
	if config.Device == nil {
		return kernel.Host(), nil
	}
	system, device := verbs.Kernel(config.Device)
	return system, &device
}
