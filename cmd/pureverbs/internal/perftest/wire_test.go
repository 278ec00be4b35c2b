package perftest

import (
	"bufio"
	"bytes"
	"encoding/hex"
	"encoding/json"
	"io"
	"math"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
)

const (
	recordHead    = "0007:0010:000011:a1b2c3:00000203:00007f0012345000:"
	recordWithGID = recordHead + "00:00:00:00:00:00:00:00:00:00:ff:ff:0a:4d:00:01:00000000:\x00"
	recordWithLID = recordHead + "00000000\x00"
)

func TestRecords(t *testing.T) {
	a := Address{LID: 7, Reads: 16, QPN: 0x11, PSN: 0xa1b2c3, RKey: 0x203, VAddr: 0x7f0012345000}
	for record, gid := range map[string]netip.Addr{recordWithLID: {}, recordWithGID: netip.MustParseAddr("10.77.0.1")} {
		a.GID = gid
		if got := string(a.record()); got != record {
			t.Errorf("record %q, want %q", got, record)
		}
		if got, err := parseAddress([]byte(record), gid.IsValid()); got != a || err != nil {
			t.Errorf("%q gives %+v, %v", record, got, err)
		}
	}
	for _, bad := range []string{"", recordWithLID, "x" + recordWithGID, strings.Replace(recordWithGID, "000011", "1000011", 1)} {
		if _, err := parseAddress([]byte(bad), true); err == nil {
			t.Errorf("%q was accepted", bad)
		}
	}
}

func FuzzAddress(f *testing.F) {
	f.Add([]byte(recordWithGID), true)
	f.Add([]byte(recordWithLID), false)
	f.Fuzz(func(t *testing.T, record []byte, withGID bool) {
		a, err := parseAddress(record, withGID)
		if err != nil {
			return
		}
		if again, err := parseAddress(a.record(), withGID); again != a || err != nil || len(a.record()) != map[bool]int{false: 59, true: 108}[withGID] {
			t.Errorf("%+v becomes %q, and then %+v, %v", a, a.record(), again, err)
		}
	})
}

func FuzzReport(f *testing.F) {
	f.Add(uint64(65536), uint64(5000), 11.5, 10.25, 0.001)
	f.Add(uint64(2), uint64(5), math.NaN(), 1.0, 1.0)
	f.Add(uint64(2), uint64(5), 1.0, math.Inf(1), 1.0)
	f.Fuzz(func(t *testing.T, size, iterations uint64, peak, average, rate float64) {
		sent := Result{Bytes: size, Iterations: iterations, Bandwidth: &Bandwidth{peak, average, rate}}
		got, err := encodeReport(sent).decode()
		if err != nil {
			return
		}
		if _, err := json.Marshal(got); err != nil || got.Bytes != size || got.Iterations != iterations || *got.Bandwidth != *sent.Bandwidth {
			t.Errorf("%+v becomes %+v, %v", sent.Bandwidth, got.Bandwidth, err)
		}
	})
}

// A sink is a connection that keeps what is written to it.
type sink struct {
	net.Conn
	written bytes.Buffer
}

func (s *sink) Write(p []byte) (int, error) { return s.written.Write(p) }
func (*sink) SetDeadline(time.Time) error   { return nil }

func hearing(peer io.Reader, server bool) (*control, *bytes.Buffer) {
	conn := new(sink)
	return &control{conn: conn, in: bufio.NewReader(peer), server: server}, &conn.written
}

func preamble(version, rest string) string {
	return version + strings.Repeat("\x00", versionSize-len(version)) + rest
}

const bigPages = "\x00\x01\x00\x00" + "\x00\x00\x00\x80" + "3\x00"

func TestGreeting(t *testing.T) {
	c, _ := hearing(strings.NewReader(preamble("6.25", bigPages)), false)
	if got, err := c.greet(4096); got != (greeting{version: 6.25, cycle: 65536, cacheLine: 128, mtu: 1024}) || err != nil {
		t.Errorf("greeting %+v, %v", got, err)
	}
	for peer, want := range map[string]string{
		"GET / HTTP/1.1\r\n\r\n":                                 "is not perftest",
		preamble("NaN", bigPages):                                "is not perftest",
		preamble("5.60", bigPages):                               "5.70 or later",
		preamble("6.06", "\x80\x00\x00\x00"):                     "a page of 2147483648 bytes",
		preamble("6.06", "\x00\x00\x10\x00\x00\x00\x00\x63"):     "a cache line of 99 bytes",
		preamble("6.06", strings.Replace(bigPages, "3", "9", 1)): "code of an MTU",
		preamble("6.06", "\x00"):                                 "went away",
	} {
		c, _ := hearing(strings.NewReader(peer), true)
		_, err := c.greet(4096)
		expect.Text(t, err, want)
	}
}

func FuzzGreeting(f *testing.F) {
	o := Defaults(Test{Verb: Send}).withDefaults()
	f.Add([]byte(preamble("6.28", bigPages)+string(o.negotiation())), true)
	f.Fuzz(func(t *testing.T, peer []byte, server bool) {
		c, _ := hearing(bytes.NewReader(peer), server)
		g, err := c.greet(1024)
		if err != nil {
			return
		}
		if g.cycle > 256<<10 || g.cycle%g.cacheLine != 0 || g.mtu > 1024 || mtuCode(g.mtu) == 0 {
			t.Errorf("agreed on %+v", g)
		}
		_ = c.negotiate(&o) // only a panic is wrong
	})
}

func TestNegotiation(t *testing.T) {
	o := Defaults(Test{Verb: Read}).withDefaults()
	const readBW = "00000000" + "00000000" + "00000004" + "00000001" + "00000000" + "00000000" + "00000001" + "00000000" +
		"0000000000010000" + "00000000000003e8" + "00000000" + "00000001" + "00000005"
	if got := hex.EncodeToString(o.negotiation()); !strings.HasPrefix(got, readBW) {
		t.Errorf("the message is %s, want one that starts with %s", got, readBW)
	}
	for _, length := range []int{312, 320} {
		c, reply := hearing(bytes.NewReader(o.negotiation()[:length]), true)
		if err := c.negotiate(&o); err != nil || reply.Len() != length {
			t.Errorf("a client's %d bytes got %d in reply, and %v", length, reply.Len(), err)
		}
	}
	other := o
	other.Iterations++
	c, _ := hearing(bytes.NewReader(other.negotiation()), false)
	expect.Text(t, c.negotiate(&o), "differ in -n")
}
