package main

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/perftest"
	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/rendezvous"
)

var errNoServerPort = usageErrorf("a client needs the server's port, which is not 0")

// onRouteOrFirst is the device that rendezvous.Open chooses.
const onRouteOrFirst = "the one on the route to the peer, or else the first"

// addDeviceFlag adds -d. fallback says which device is used without it.
func addDeviceFlag(cmd *cobra.Command, name *string, fallback string) {
	cmd.Flags().StringVarP(name, "device", "d", "", "use the device `NAME`, or the one that this interface leads to (default: "+fallback+")")
}

// addNumberFlag adds a flag that calls set with a number from least to most.
func addNumberFlag(cmd *cobra.Command, name, short string, least, most int, usage string, set func(int)) {
	cmd.Flags().FuncP(name, short, usage, func(text string) error {
		n, err := strconv.ParseInt(strings.TrimSpace(text), 0, 64)
		if err != nil || n < int64(least) || n > int64(most) {
			return fmt.Errorf("want a whole number from %d to %d", least, most)
		}
		set(int(n))
		return nil
	})
}

// addSizeFlag adds --size, which leaves size as it is unless it is given.
func addSizeFlag(cmd *cobra.Command, size *int, short, usage string) {
	cmd.Flags().FuncP("size", short, usage, func(text string) (err error) {
		*size, err = perftest.ParseSize(text)
		return err
	})
}

// withoutStrconv rewords the flag package's complaint about a number, which names a Go function.
func withoutStrconv(err error) error {
	number, ok := errors.AsType[*strconv.NumError](err)
	if !ok {
		return err
	}
	reason := "want a whole number"
	if number.Func == "ParseBool" {
		reason = "want true or false"
	} else if errors.Is(number, strconv.ErrRange) || strings.HasPrefix(number.Num, "-") && number.Func == "ParseUint" {
		reason = "it is out of range"
	}
	return errors.New(strings.TrimSuffix(err.Error(), number.Error()) + reason)
}

// parseHost reads a name or an IP address, which may be in brackets.
func parseHost(text string) (string, error) {
	host := strings.TrimSpace(text)
	if strings.HasPrefix(host, "[") && strings.HasSuffix(host, "]") {
		host = strings.TrimSpace(host[1 : len(host)-1])
	}
	_, notIP := netip.ParseAddr(host)
	switch {
	case strings.Contains(host, "]:") || notIP != nil && strings.Count(host, ":") == 1:
		return "", usageErrorf("HOST %q has a port; give that with -p", text)
	case host == "" || strings.ContainsAny(host, "[] ") || notIP != nil && strings.Contains(host, ":"):
		return "", usageErrorf("HOST %q is neither a name nor an IP address", text)
	}
	return host, nil
}

// optionalHost reads the arguments of a command that is a client if it has a HOST.
func optionalHost(cmd *cobra.Command, args []string) (string, error) {
	if len(args) == 0 {
		return "", nil
	}
	if err := namedArgs("HOST")(cmd, args); err != nil {
		return "", err
	}
	return parseHost(args[0])
}

// clientOf returns the client of the server at host and port.
func clientOf(cmd *cobra.Command, host string, port int) rendezvous.Client {
	return rendezvous.Client{Address: net.JoinHostPort(host, strconv.Itoa(port)), Wait: rendezvous.ServerWait, Notices: cmd.ErrOrStderr()}
}
