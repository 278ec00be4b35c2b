package mesh

import (
	"net"
	"net/netip"
	"strconv"
	"strings"

	"github.com/pureverbs/pureverbs/internal/fault"
)

// maxAddr leaves room for the longest name that DNS allows.
const maxAddr = 300

// parseMember checks a rank and its address. It returns the address in a canonical spelling, so that duplicates can be found.
func parseMember(rank int, addr string) (string, error) {
	if rank < 0 || rank > MaxRank {
		return "", fault.OutOfRange("Rank", rank, MaxRank, "rank %d is not between 0 and %d", rank, MaxRank)
	}
	host, portText, err := net.SplitHostPort(strings.TrimSpace(addr))
	port, portErr := strconv.ParseUint(portText, 10, 16)
	if err != nil || portErr != nil || port == 0 || len(addr) > maxAddr || strings.ContainsFunc(host, outsideHosts) {
		return "", fault.Invalid("rank %d: %.100q is not an address such as node1:7000, 10.0.0.1:7000 or [fd00::1]:7000, with a port from 1 to 65535", rank, addr)
	}
	if ip, err := netip.ParseAddr(host); err == nil {
		host = ip.Unmap().String()
	} else {
		host = strings.ToLower(host)
	}
	return net.JoinHostPort(host, strconv.Itoa(int(port))), nil
}

// outsideHosts reports whether no host name can contain r. Join would retry the lookup of such a name for ever.
func outsideHosts(r rune) bool { return r <= ' ' || r > '~' || strings.ContainsRune(`/,;="'`, r) }

func sameAddress(a, b int, addr string) error {
	return fault.Invalid("ranks %d and %d both have the address %q; give members on one host a port each", a, b, addr)
}
