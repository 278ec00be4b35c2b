package sockets

import (
	"encoding/binary"
	"errors"
	"flag"
	"io"
	"math/bits"
	"math/rand/v2"
	"os"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/testbed"
)

var fullSize = flag.Bool("full-size", false, "send 256 MiB in every guest")

// A digest is a 64-bit hash that an emulated processor computes faster than the
// network carries the data, which no hash of the standard library is.
type digest struct {
	sum  uint64
	size int
}

func (d *digest) write(p []byte) {
	// A word counts as the sum of its bytes at their places, so it may be split between writes.
	for len(p) > 0 {
		if d.size%8 == 0 {
			sum, words := d.sum, len(p)&^7
			for q := p[:words]; len(q) >= 8; q = q[8:] {
				sum = mix(sum) + binary.LittleEndian.Uint64(q)
			}
			if d.sum, d.size, p = sum, d.size+words, p[words:]; len(p) == 0 {
				return
			}
			d.sum = mix(d.sum)
		}
		d.sum += uint64(p[0]) << (d.size % 8 * 8)
		d.size, p = d.size+1, p[1:]
	}
}

func mix(sum uint64) uint64 { return bits.RotateLeft64(sum*0x9e3779b97f4a7c15, 29) }

const largestCall = 1 << 20

// randomSize is as likely to be of one order of magnitude as of another.
func randomSize(random *rand.Rand) int { return 1 + random.IntN(largestCall>>random.IntN(20)) }

// transfer sends size bytes over RDMA in writes and reads of random sizes, and compares the hashes.
func transfer(t *testing.T, from, to *testbed.Node, size int, connected func()) {
	client, server := connect(t, from, "rdma", listen(t, to, "rdma"))
	connected()
	var sent, received digest
	written := make(chan error, 1)
	go func() {
		random, source := rand.New(rand.NewPCG(1, 2)), testbed.Pattern(2*largestCall, 1)
		var err error
		for sent.size < size && err == nil {
			p := source[random.IntN(largestCall):][:min(randomSize(random), size-sent.size)]
			sent.write(p)
			_, err = client.Write(p)
		}
		written <- errors.Join(err, client.Close())
	}()
	random, buffer := rand.New(rand.NewPCG(3, 4)), make([]byte, largestCall)
	var err error
	for err == nil {
		var n int
		n, err = server.Read(buffer[:randomSize(random)])
		received.write(buffer[:n])
	}
	if writeErr := <-written; err != io.EOF || writeErr != nil || received != sent || received.size != size {
		t.Fatalf("sent %+v and received %+v; writing ended with %v, and reading with %v", sent, received, writeErr, err)
	}
}

func TestBulk(t *testing.T) {
	a, b := testbed.Pair(t)
	release, _ := os.ReadFile("/proc/sys/kernel/osrelease") // only a guest is asked
	size := 256 << 20
	switch {
	case *fullSize:
	case testing.Short():
		size = 2 << 20
	case testbed.Guest() && (!strings.HasPrefix(a.Name, "rxe") || !strings.HasPrefix(string(release), "6.12.")):
		size = 16 << 20
	}
	transfer(t, a, b, size, func() {})
}
