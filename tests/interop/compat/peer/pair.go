package main

import (
	"context"
	"encoding/json"
	"errors"
	"net"
	"net/netip"
	"syscall"
	"time"
)

// A pair is one of two ranks, with a TCP connection on which they arrange each scenario.
type pair struct {
	rank, other int
	addr        netip.Addr // this rank's
	server      netip.AddrPort
	out         *json.Encoder
	in          *json.Decoder
}

func runPair(rank int, addrs []string) {
	p := &pair{rank: rank, other: 1 - rank, addr: netip.MustParseAddrPort(addrs[rank]).Addr(), server: netip.MustParseAddrPort(addrs[0])}
	scenario("meeting", func(context.Context) {
		control := p.connectTCP(p.server)
		p.out, p.in = json.NewEncoder(control), json.NewDecoder(control)
	})
	p.runQP()
	p.runSockets()
}

func (p *pair) isServer() bool { return p.rank == 0 }

// connectTCP has the client wait until the server listens.
func (p *pair) connectTCP(addr netip.AddrPort) net.Conn {
	if p.isServer() {
		listener := must(net.Listen("tcp", addr.String()))
		defer listener.Close()
		return must(listener.Accept())
	}
	for {
		conn, err := net.Dial("tcp", addr.String())
		if !errors.Is(err, syscall.ECONNREFUSED) {
			return must(conn, err)
		}
		time.Sleep(50 * time.Millisecond)
	}
}

// swap gives the other rank a value and returns that rank's.
func swap[T any](p *pair, mine T) (theirs T) {
	check(p.out.Encode(mine))
	check(p.in.Decode(&theirs))
	return theirs
}

func (p *pair) barrier() { swap(p, true) }

// anyPort is where the server listens, before it tells the client which port it has got.
func (p *pair) anyPort() string { return netip.AddrPortFrom(p.addr, 0).String() }

// greeting is the user data of a rank.
func greeting(rank int) []byte { return pattern(40, rank, 999) }

func wantGreeting(got []byte, rank int) { equal("the user data", string(got), string(greeting(rank))) }
