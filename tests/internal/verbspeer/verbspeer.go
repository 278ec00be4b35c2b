// Package verbspeer drives the C program verbs_peer, whose manual is at the top
// of tests/internal/peers/verbs_peer.c.
package verbspeer

import (
	"bufio"
	"fmt"
	"io"
	"os/exec"
	"regexp"
	"testing"
)

// A Peer is a running verbs_peer.
type Peer struct {
	t       *testing.T
	in      io.Writer
	answers *bufio.Scanner
}

// Start starts a peer that is killed when the test ends.
func Start(t *testing.T) *Peer {
	cmd := exec.CommandContext(t.Context(), "verbs_peer")
	cmd.Stderr = t.Output()
	in, _ := cmd.StdinPipe()
	out, _ := cmd.StdoutPipe()
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = cmd.Wait() })
	return &Peer{t, in, bufio.NewScanner(out)}
}

// Ask ends the test unless want, a regular expression, matches the whole answer. It returns the groups.
func (p *Peer) Ask(request, want string) []string {
	p.t.Helper()
	fmt.Fprintln(p.in, request)
	p.answers.Scan()
	groups := regexp.MustCompile("^" + want + "$").FindStringSubmatch(p.answers.Text())
	if groups == nil {
		p.t.Fatalf("%s: got %q, want %q", request, p.answers.Text(), want)
	}
	return groups[1:]
}

// Pattern returns the bytes that the peer's fill and verify use for a seed.
func Pattern(size int, seed uint32) []byte {
	const mix = 0x9e3779b97f4a7c15
	b := make([]byte, size)
	for i := range b {
		x := (uint64(seed)<<32 + uint64(i) + 1) * mix
		b[i] = byte((x ^ x>>32) * mix >> 56)
	}
	return b
}
