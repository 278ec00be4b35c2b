package main

import (
	"cmp"
	"fmt"
	"math"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/pingpong"
	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/rendezvous"
	"github.com/pureverbs/pureverbs/uverbs"
)

const (
	pingpongSize         = 4096
	pingpongDatagramSize = 1024
	pingpongQueuePairs   = 16
)

var pingpongTransports = map[string]uverbs.Transport{"rc": uverbs.RC, "uc": uverbs.UC, "ud": uverbs.UD}

type pingpongFlags struct {
	config    pingpong.Config
	tcpPort   uint16
	host      string
	transport string
}

const pingpongHelp = `Without HOST, wait for one client; with HOST, be that client, which waits up to 10 seconds
for the server to listen. The other side may be this command, or rdma-core's ibv_rc_pingpong,
ibv_uc_pingpong, ibv_ud_pingpong or ibv_srq_pingpong, which on RoCE need -g.
Give both sides the same --transport, --srq, -q, -s, -m and -n: the protocol does not carry them.

The device and the GID are chosen as by pureverbs bench, except that pingpong keeps the IP version
of a TCP connection that runs on the RDMA network, and its server follows the client's GID. On
InfiniBand it needs no IP address, and uses the first partition of which the port is a full member.

With -c, the client sends a pattern, which any server echoes. Each receive then has its own buffer,
and their number is limited to what fits 1 MiB, but is at least one for each queue pair.

As in the C programs, an unambiguous prefix stands for a long flag. Their flags for on-demand
paging, device memory, timestamps and ibv_wr_* are not supported.`

func newPingpongCommand() *cobra.Command {
	f := &pingpongFlags{config: pingpong.Config{GIDIndex: -1}}
	cmd := &cobra.Command{
		Use:     "pingpong [HOST]",
		Short:   "Bounce messages off another pingpong, ours or rdma-core's",
		Long:    pingpongHelp,
		Example: "  pureverbs pingpong -c\n  pureverbs pingpong -c 10.0.0.1\n  pureverbs pingpong --transport ud -g 1 10.0.0.1",
		Args:    f.complete,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if f.host != "" {
				return pingpong.Dial(cmd.Context(), clientOf(cmd, f.host, int(f.tcpPort)), f.config)
			}
			return f.serve(cmd, strconv.Itoa(int(f.tcpPort)))
		},
	}
	flags, c := cmd.Flags(), &f.config
	flags.SortFlags = false
	addDeviceFlag(cmd, &c.Device, onRouteOrFirst)
	addSpelling(cmd, "device", "ib-dev")
	flags.IntVarP(&c.Port, "ib-port", "i", 0, "use port `N` of the device (default: the first active one)")
	addNumberFlag(cmd, "gid-index", "g", 0, math.MaxUint8, "use the GID with index `N` (default: on RoCE, the one on the route to the peer)",
		func(index int) { c.GIDIndex = index })
	addSpelling(cmd, "gid-index", "gid-idx")
	flags.Uint16VarP(&f.tcpPort, "port", "p", 18515, "meet the peer on TCP port `N`")
	addSizeFlag(cmd, &c.Size, "s", "messages have `BYTES`, such as 64K, up to 1 GiB or for ud up to the MTU (default: 4096; 1024 for ud)")
	flags.IntVarP(&c.MTU, "mtu", "m", 1024, "packets hold at most `BYTES`, which must fit the GID's interface; not for ud")
	flags.IntVarP(&c.RecvDepth, "rx-depth", "r", 500, "keep `N` receives posted")
	flags.IntVarP(&c.Iterations, "iters", "n", 1000, "make `N` exchanges, over all queue pairs")
	flags.Uint8VarP(&c.ServiceLevel, "sl", "l", 0, "use service level `N`")
	flags.BoolVarP(&c.Events, "events", "e", false, "sleep until a completion comes, instead of polling")
	flags.BoolVarP(&c.Check, "chk", "c", false, "check every byte of every message")
	flags.StringVar(&f.transport, "transport", "rc", "use the transport `TYPE`: rc, uc or ud")
	flags.BoolVar(&c.SRQ, "srq", false, "use several rc queue pairs with a shared receive queue")
	flags.IntVarP(&c.QueuePairs, "num-qp", "q", pingpongQueuePairs, "with --srq, use `N` queue pairs, at most 255")
	flags.DurationVar(&c.Timeout, "timeout", 10*time.Second, "give up on a peer that is silent for this `TIME`; raise it if one message takes longer")
	acceptPrefixes(cmd)
	return cmd
}

// complete fills in the settings that depend on others, and checks them all.
func (f *pingpongFlags) complete(cmd *cobra.Command, args []string) (err error) {
	if f.host, err = optionalHost(cmd, args); err != nil {
		return err
	}
	c, given := &f.config, cmd.Flags().Changed
	var known bool
	c.Transport, known = pingpongTransports[strings.ToLower(strings.TrimSpace(f.transport))]
	switch {
	case !known:
		return usageErrorf("--transport is %q, but must be rc, uc or ud", f.transport)
	case f.host != "" && f.tcpPort == 0:
		return errNoServerPort
	case given("num-qp") && c.QueuePairs != 1 && !c.SRQ:
		return usageErrorf("-q needs --srq")
	case given("mtu") && c.Transport == uverbs.UD:
		return usageErrorf("-m does not apply to ud, whose messages are one packet each")
	}
	if c.Transport == uverbs.UD {
		c.Size = cmp.Or(c.Size, pingpongDatagramSize)
	}
	c.Size = cmp.Or(c.Size, pingpongSize)
	if !c.SRQ {
		c.QueuePairs = 1
	}
	c.Open, c.Output, c.Progress = f.open, cmd.OutOrStdout(), cmd.ErrOrStderr()
	return c.Validate()
}

func (f *pingpongFlags) open(peer netip.Addr) (*uverbs.Device, error) {
	return rendezvous.Open(f.config.Device, peer)
}

func (f *pingpongFlags) serve(cmd *cobra.Command, port string) error {
	if err := f.config.Try(); err != nil {
		return err
	}
	listener, err := new(net.ListenConfig).Listen(cmd.Context(), "tcp", ":"+port)
	if err != nil {
		return fmt.Errorf("%w; choose another port with -p", err)
	}
	_, port, _ = net.SplitHostPort(listener.Addr().String())
	fmt.Fprintln(cmd.ErrOrStderr(), "waiting for a client on TCP port", port)
	return pingpong.Serve(cmd.Context(), listener, f.config)
}
