package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/pureverbs/pureverbs/cm"
	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/rendezvous"
	"github.com/pureverbs/pureverbs/internal/routing"
)

const (
	rpingPort        = 7174
	rpingDefaultSize = 64
	rpingMinSize     = 26
	rpingMaxSize     = 65535
	rpingProbeAfter  = 2 * time.Second // of silence from the peer
)

// An rping is one run of the command.
type rping struct {
	server, client, persistent bool
	verbose, validate, debug   bool
	host, source               string
	port                       uint16
	size, count                int

	config     cm.Config
	serverWait time.Duration

	mu             sync.Mutex // a persistent server's clients share the outputs
	stdout, stderr io.Writer
}

const rpingHelp = `Connect through the connection manager, and have the server read each ping from the
client's memory and write it back. Either side may be rdma-core's rping, whose server
needs the client's -S.

The client needs the server's address on the RDMA network. It tries each address of a name, and
waits up to 10 seconds for the server to listen. The server prints its address on standard error,
so it can be given port 0. Without -P it ends when its first client has disconnected.

Each side probes a peer that has been silent for 2 seconds with an empty write, and so fails if
the peer's host has died. It keeps waiting for a peer that is only slow or stopped.`

func newRpingCommand() *cobra.Command {
	r := rping{serverWait: rendezvous.ServerWait}
	cmd := &cobra.Command{
		Use:     "rping",
		Short:   "Ping with RDMA reads and writes, as rdma-core's rping does",
		Long:    rpingHelp,
		Example: "  pureverbs rping -s\n  pureverbs rping -c -a 10.0.0.1 -C 10 -vV",
		Args:    r.complete,
		RunE: func(cmd *cobra.Command, _ []string) error {
			r.stdout, r.stderr = cmd.OutOrStdout(), cmd.ErrOrStderr()
			return r.run(cmd.Context())
		},
	}
	flags := cmd.Flags()
	flags.BoolVarP(&r.server, "server", "s", false, "be the server")
	flags.BoolVarP(&r.client, "client", "c", false, "be the client")
	flags.StringVarP(&r.host, "address", "a", "", "the server's `HOST`; by default a server listens on every address")
	flags.Uint16VarP(&r.port, "port", "p", rpingPort, "the server has port `N`")
	flags.StringVarP(&r.source, "source", "I", "", "the `HOST` that the client connects from")
	addSizeFlag(cmd, &r.size, "S", "pings have `BYTES`, from 26 to 65535 (default 64); if given to a server, the most that it takes")
	flags.IntVarP(&r.count, "count", "C", 0, "stop the client after `N` pings; by default it never stops")
	flags.BoolVarP(&r.validate, "validate", "V", false, "have the client check what comes back")
	flags.BoolVarP(&r.verbose, "verbose", "v", false, "print each ping")
	flags.BoolVarP(&r.debug, "debug", "d", false, "print each step")
	flags.BoolVarP(&r.persistent, "persistent", "P", false, "serve any number of clients at once until stopped, and only report one that fails")
	flags.BoolP("own-qp", "q", false, "no effect: this rping always makes and modifies its own queue pair")
	return cmd
}

// complete fills in the settings that depend on others, and checks them all.
func (r *rping) complete(cmd *cobra.Command, args []string) (err error) {
	if r.server {
		r.size = cmp.Or(r.size, rpingMaxSize)
	}
	r.size = cmp.Or(r.size, rpingDefaultSize)
	for _, host := range []*string{&r.host, &r.source} {
		if *host != "" && err == nil {
			*host, err = parseHost(*host)
		}
	}
	if err := cmp.Or(namedArgs()(cmd, args), err); err != nil {
		return err
	}
	switch {
	case r.server == r.client:
		return usageErrorf("give either -s for the server or -c for the client")
	case r.client && r.host == "":
		return usageErrorf("a client needs the server's address: add -a HOST")
	case r.client && r.port == 0:
		return errNoServerPort
	case r.size < rpingMinSize || r.size > rpingMaxSize:
		return usageErrorf("-S is %d, but must be from %d to %d", r.size, rpingMinSize, rpingMaxSize)
	case r.count < 0:
		return usageErrorf("-C is %d, but must not be negative", r.count)
	}
	return nil
}

func (r *rping) run(ctx context.Context) error {
	addr := net.JoinHostPort(r.host, strconv.Itoa(int(r.port)))
	if r.server {
		return r.listen(ctx, addr)
	}
	target, err := routing.LookUp(ctx, addr)
	if err != nil {
		return err
	}
	client := rendezvous.Client{Address: addr, Wait: r.serverWait, Notices: r.stderr}
	return client.Retry(ctx, func() error { return r.pingFirst(ctx, target.Addrs) }, func(err error) bool { return errors.Is(err, syscall.ECONNREFUSED) })
}

// pingFirst pings the first of a name's addresses that connects, since a server may listen on only one.
func (r *rping) pingFirst(ctx context.Context, addrs []netip.Addr) error {
	var errs []error
	for _, addr := range addrs {
		connected := false
		conn, err := r.resolve(ctx, netip.AddrPortFrom(addr, r.port).String())
		if err == nil {
			err = r.converse(ctx, conn, conn.Connect, func(s *rpingSession, ctx context.Context) error {
				connected = true
				return s.ping(ctx)
			})
		}
		if connected || ctx.Err() != nil {
			return err
		}
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

// resolve tries each address of the source, since only some are of the server's IP version.
func (r *rping) resolve(ctx context.Context, addr string) (*cm.Conn, error) {
	if r.source == "" {
		return cm.Resolve(ctx, addr, r.config)
	}
	sources, err := net.DefaultResolver.LookupNetIP(ctx, "ip", r.source)
	errs := []error{err}
	for _, source := range sources {
		config := r.config
		config.LocalAddr = netip.AddrPortFrom(source, 0)
		conn, err := cm.Resolve(ctx, addr, config)
		if err == nil {
			return conn, nil
		}
		errs = append(errs, err)
	}
	return nil, fmt.Errorf("connect from %s: %w", r.source, errors.Join(errs...))
}

func (r *rping) listen(ctx context.Context, addr string) error {
	listener, err := cm.Listen(addr, r.config)
	if err != nil {
		return err
	}
	defer listener.Close()
	r.say(r.stderr, "listening on %v", listener.Addr())

	var clients sync.WaitGroup
	defer clients.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	for {
		conn, err := listener.Next(ctx)
		if err != nil {
			return err
		}
		if r.persistent {
			clients.Go(func() {
				if _, err := r.serve(ctx, conn, nil); err != nil && ctx.Err() == nil {
					r.say(r.stderr, "client %v: %s", conn.RemoteAddr(), oneLine(err))
				}
			})
			continue
		}
		if connected, err := r.serve(ctx, conn, listener); connected || err != nil {
			return err
		}
	}
}

// serve answers one request. Once that has become a connection it closes listener, if there is one, so that
// a second client is refused and does not wait. A request that comes to nothing through its client is no error.
func (r *rping) serve(ctx context.Context, conn *cm.Conn, listener *cm.Listener) (connected bool, err error) {
	err = r.converse(ctx, conn, conn.Accept, func(s *rpingSession, ctx context.Context) error {
		connected = true
		if listener != nil {
			if err := listener.Close(); err != nil {
				return err
			}
		}
		return s.echo(ctx)
	})
	switch {
	case connected:
		return true, err
	case errors.Is(err, syscall.EMSGSIZE): // the client asks again, with this side's MTU
		r.trace("%v", err)
	case errors.Is(err, syscall.ECONNABORTED), errors.Is(err, syscall.ETIMEDOUT):
		r.say(r.stderr, "client %v: %s", conn.RemoteAddr(), oneLine(err))
	default:
		return false, err
	}
	return false, nil
}

// say prints one line, which stays one whatever a peer has put in it.
func (r *rping) say(w io.Writer, format string, args ...any) {
	r.mu.Lock()
	defer r.mu.Unlock()
	fmt.Fprintln(w, printable(fmt.Sprintf(format, args...)))
}

func (r *rping) trace(format string, args ...any) {
	if r.debug {
		r.say(r.stdout, format, args...)
	}
}
