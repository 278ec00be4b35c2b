package socket

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"

	"github.com/pureverbs/pureverbs/internal/bridge"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/routing"
	"github.com/pureverbs/pureverbs/uverbs"
)

const (
	networkRDMA = "rdma"
	networkTCP  = "tcp"
	networkAuto = "auto"
)

// The networks of streams and of messages. Those that start with "tcp" are package net's.
var (
	streamNetworks  = []string{networkRDMA, networkTCP, networkAuto, "tcp4", "tcp6"}
	messageNetworks = []string{networkRDMA, networkTCP, "tcp4", "tcp6"}
)

// parseNetwork returns the one of known that name stands for.
func parseNetwork(name string, known []string) (string, error) {
	for _, network := range known {
		if strings.EqualFold(strings.TrimSpace(name), network) {
			return network, nil
		}
	}
	return "", fault.Explain(net.UnknownNetworkError(name), "the network %q is not one of %q", name, known)
}

// machineOf returns the machine that has device, which may be nil.
func machineOf(device *uverbs.Device) kernel.System {
	if device == nil {
		return kernel.Host()
	}
	system, _ := bridge.Get[uverbs.Device, uverbs.PD, uverbs.CQ, uverbs.QP]().Kernel(device)
	return system
}

func inProcess(device *uverbs.Device) bool { return machineOf(device) != kernel.Host() }

func tcpAddress(device *uverbs.Device, addr string) string {
	return routing.TCPAddress(machineOf(device), addr)
}

// tcpNetwork returns the network to pass to package net. With a simulated device it is always "tcp", because the address
// is 127.0.0.1.
func tcpNetwork(device *uverbs.Device, network string) string {
	if network == networkAuto || inProcess(device) {
		return networkTCP
	}
	return network
}

// explainFallback adds advice for hosts whose RDMA devices are on another network than the address.
func explainFallback(why error) error {
	if !errors.Is(why, uverbs.ErrNoDevice) {
		return why
	}
	return fmt.Errorf(`%w; if both hosts have RDMA on another network, use the network "rdma" at both ends, which meets over TCP on this address`, why)
}

func dialTCP(ctx context.Context, dialer net.Dialer, device *uverbs.Device, local netip.AddrPort, network, addr string) (*net.TCPConn, error) {
	if local.IsValid() {
		if inProcess(device) {
			local = netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), local.Port())
		}
		dialer.LocalAddr = net.TCPAddrFromAddrPort(local)
	}
	conn, err := dialer.DialContext(ctx, tcpNetwork(device, network), tcpAddress(device, addr))
	if err != nil {
		return nil, err
	}
	return conn.(*net.TCPConn), nil
}

func listenTCP(ctx context.Context, config net.ListenConfig, device *uverbs.Device, network, addr string) (*net.TCPListener, error) {
	listener, err := config.Listen(ctx, tcpNetwork(device, network), tcpAddress(device, addr))
	if err != nil {
		return nil, err
	}
	return listener.(*net.TCPListener), nil
}
