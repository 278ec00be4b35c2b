// Package cmprobe tries the kernel's connection manager for the diagnosis in package
// uverbs, which package cm imports. It exchanges the manager's messages, and no data.
package cmprobe

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"time"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/routing"
)

// An error wraps the step that failed, where it is one of these.
var (
	ErrAddress = errors.New("the address was not resolved")
	ErrPath    = errors.New("no path was found")
	ErrSilence = errors.New("the request to connect got no answer")
)

// resolveTimeout is how long the kernel asks for the neighbour, and then for the path.
const resolveTimeout = 5 * time.Second

// uid marks every identifier. The kernel keeps back the events of one whose uid is 0.
const uid = 1

// A channel has one identifier, and those of the requests that it gets. Closing it destroys them all.
type channel struct {
	kernel.CMID
	ctx  context.Context
	stop func() bool
}

func sockAddr(addr netip.Addr, ifindex int) kernel.SockAddr {
	a := kernel.SockAddr{Addr: routing.Plain(addr)}
	if routing.NeedsZone(a.Addr) {
		a.Scope = ifindex
	}
	return a
}

// bind returns a channel whose identifier has source, and a free port.
func bind(ctx context.Context, system kernel.System, source routing.Source) (*channel, error) {
	file, err := system.OpenCM()
	if err != nil {
		return nil, err
	}
	c := &channel{ctx: ctx, stop: context.AfterFunc(ctx, func() { file.Close() })}
	if c.CMID, err = kernel.NewCMID(file, uid); err == nil {
		err = c.Bind(sockAddr(source.Addr, source.Ifindex))
	}
	if err != nil {
		c.close()
		return nil, fmt.Errorf("bind: %w", err)
	}
	return c, nil
}

func (c *channel) close() {
	if c.stop() {
		c.File.Close()
	}
}

// await returns the next event, which must be of the kind that a command, whose result is err, has asked for.
func (c *channel) await(kind uint32, err error) (*abi.UCMEventResp, error) {
	event := new(abi.UCMEventResp)
	if err == nil {
		err = c.File.Next(event)
	}
	switch {
	case err != nil && c.ctx.Err() != nil:
		return nil, c.ctx.Err()
	case err != nil:
		return nil, err
	case event.Event == kind:
		return event, nil
	case event.Event == abi.CMEventRejected:
		return nil, fmt.Errorf("rejected with InfiniBand reason %d", event.Status)
	case int32(event.Status) < 0:
		return nil, syscall.Errno(-int32(event.Status))
	}
	return nil, fmt.Errorf("unexpected event %d", event.Event)
}

func (c *channel) resolve(peer kernel.SockAddr) error {
	if _, err := c.await(abi.CMEventAddrResolved, c.ResolveAddr(peer, resolveTimeout)); err != nil {
		return fmt.Errorf("%w: %w", ErrAddress, err)
	}
	asked := kernel.AskSubnetManager(c.ctx, resolveTimeout, func() error { return c.ResolveRoute(resolveTimeout) })
	if _, err := c.await(abi.CMEventRouteResolved, asked); err != nil {
		return fmt.Errorf("%w: %w", ErrPath, err)
	}
	return nil
}

func offer(qpn uint32) abi.UCMConnParam { return abi.UCMConnParam{Valid: 1, QPNum: qpn} }

func silence(err error) error {
	if errors.Is(err, context.DeadlineExceeded) || errors.Is(err, syscall.ETIMEDOUT) {
		return ErrSilence
	}
	return err
}

// Partition returns the partition key of the IPoIB interface that has source.
func Partition(system kernel.System, source routing.Source) (uint16, error) {
	c, err := bind(context.Background(), system, source)
	if err != nil {
		return 0, err
	}
	defer c.close()
	route, err := c.Route()
	return route.Path.PKey.Host(), err
}

// Knock returns nil if the connection manager at peer refuses a request from source. It asks for
// port 0, on which nothing can listen, so no program hears of it. qpn is a queue pair of the caller's.
func Knock(ctx context.Context, system kernel.System, source routing.Source, peer netip.Addr, qpn uint32) error {
	c, err := bind(ctx, system, source)
	if err != nil {
		return err
	}
	defer c.close()
	if err := c.resolve(sockAddr(peer, source.Ifindex)); err != nil {
		return err
	}
	_, err = c.await(abi.CMEventRejected, c.Connect(offer(qpn)))
	return silence(err)
}

// ConnectToSelf listens on source, and establishes a connection to that between two queue pairs of the caller's.
func ConnectToSelf(ctx context.Context, system kernel.System, source routing.Source, dialerQPN, listenerQPN uint32) error {
	listener, err := bind(ctx, system, source)
	if err != nil {
		return err
	}
	defer listener.close()
	if err := listener.Listen(); err != nil {
		return fmt.Errorf("listen: %w", err)
	}
	bound, err := listener.Route()
	if err != nil {
		return err
	}
	dialer, err := bind(ctx, system, source)
	if err != nil {
		return err
	}
	defer dialer.close()
	target := sockAddr(source.Addr, source.Ifindex)
	target.Port = bound.Local.Port
	if err := dialer.resolve(target); err != nil {
		return err
	}
	served := make(chan error, 1)
	go func() { served <- listener.serve(listenerQPN) }()
	if _, err = dialer.await(abi.CMEventConnectResponse, dialer.Connect(offer(dialerQPN))); err == nil {
		err = dialer.Confirm()
	}
	if err != nil {
		listener.close()
		<-served
		return silence(err)
	}
	return silence(<-served)
}

func (c *channel) serve(qpn uint32) error {
	request, err := c.await(abi.CMEventConnectRequest, nil)
	if err != nil {
		return err
	}
	_, err = c.await(abi.CMEventEstablished, kernel.CMID{File: c.File, Number: request.ID}.Accept(uid, offer(qpn)))
	return err
}
