package cm

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/routing"
)

// resolveTimeout is how long the kernel asks for the neighbour, and then for the path.
const resolveTimeout = 5 * time.Second

// Resolve finds the local device and the route that lead to addr, which is "host:port". The peer's program learns
// nothing until [Conn.Connect].
//
// The host is a name or an IP address, and the port must not be 0. Resolve tries the addresses of a name in turn.
// RDMA has no loopback interface, so "localhost", the empty host and the wildcard addresses stand for an address of
// a local device.
func Resolve(ctx context.Context, addr string, config Config) (*Conn, error) {
	c, err := resolve(ctx, addr, &config)
	if err != nil {
		return nil, fmt.Errorf("resolve %q: %w", addr, err)
	}
	return c, nil
}

func resolve(ctx context.Context, addr string, config *Config) (*Conn, error) {
	target, err := routing.LookUp(ctx, addr)
	if err != nil {
		return nil, err
	}
	if target.Port == 0 {
		return nil, fault.Invalid("nothing listens on port 0; pass the port that Listener.Addr reports")
	}
	peers, port := target.Addrs, target.Port
	var errs []error
	for _, peer := range peers {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		c, err := resolveOne(ctx, netip.AddrPortFrom(peer, port), config)
		if err == nil {
			return c, nil
		}
		if len(peers) > 1 {
			err = fmt.Errorf("%v: %w", peer, err)
		}
		errs = append(errs, err)
	}
	return nil, errors.Join(errs...)
}

func resolveOne(ctx context.Context, peer netip.AddrPort, config *Config) (*Conn, error) {
	system, device := config.machine()
	remote, err := sockAddr(system, peer.Addr(), peer.Port())
	if err == nil && (remote.Addr.IsLoopback() || remote.Addr.IsUnspecified()) {
		remote, err = config.thisMachine(remote.Port)
	}
	if err != nil {
		return nil, err
	}
	local, err := config.source(remote)
	if err != nil {
		return nil, err
	}
	c := newConn(resolving)
	c.mu.Lock()
	err = c.seat.take(system, c)
	c.mu.Unlock()
	if err != nil {
		return nil, err
	}
	if err := c.resolve(ctx, local, remote, device); err != nil {
		return nil, withOrigin(c.fail(err), system, local, remote)
	}
	return c, nil
}

func (c *Conn) resolve(ctx context.Context, local, remote kernel.SockAddr, device *kernel.Device) error {
	route, err := c.findRoute(ctx, local, remote, func(id kernel.CMID) error { return explainUnresolved(id.ResolveRoute(resolveTimeout)) })
	if err != nil {
		return err
	}
	if device != nil && !route.Device.Matches(*device) {
		return wrongDevice(route.Local.Addr, device)
	}
	c.mu.Lock()
	c.route, c.chosenPort, c.phase = route, local.Port, resolved
	c.mu.Unlock()
	return c.describe(device)
}

// findRoute takes a new identifier to where it can connect. askPath starts the last step.
func (c *Conn) findRoute(ctx context.Context, local, remote kernel.SockAddr, askPath func(kernel.CMID) error) (route kernel.CMRoute, err error) {
	err = c.command(func(id kernel.CMID) error {
		if local.Addr.IsValid() {
			if err := bind(c.seat.channel.system, id, local); err != nil {
				return err
			}
		}
		return explainUnresolved(id.ResolveAddr(remote, resolveTimeout))
	})
	if err == nil {
		err = c.await(ctx, "check that the peer is up and can be pinged")
	}
	if err == nil {
		err = kernel.AskSubnetManager(ctx, resolveTimeout, func() error { return c.command(askPath) })
	}
	if err == nil {
		err = c.await(ctx, "on InfiniBand, check that the subnet manager is running")
	}
	if err == nil {
		err = c.command(func(id kernel.CMID) (err error) {
			route, err = id.Route()
			return err
		})
	}
	return route, err
}
