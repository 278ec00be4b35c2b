package socket

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"testing"
	"unicode"

	"github.com/pureverbs/pureverbs/cm"
)

const (
	goldenPrivateData = "\x02hi" + "pvm\x01\x00\x01\x00\x00"
	goldenPreamble    = "pvm\x01\x00\x01\x00\x00" + "\x02hi"
	goldenFrames      = "\x00\x00\x00\x03abc" + "\x00\x00\x00\x00"
)

func TestGoldenBytes(t *testing.T) {
	g := greeting{[]byte("hi"), 64 << 10}
	var sender tcpSender
	if err := errors.Join(sender.enqueue(tcpMessage{}, []byte("a"), []byte("bc")), sender.enqueue(tcpMessage{})); err != nil {
		t.Fatal(err)
	}
	for want, got := range map[string][]byte{
		goldenPrivateData: g.privateData(cm.MaxConnectData),
		"\x02hi":          g.privateData(10),
		goldenPreamble:    g.preamble(),
		goldenFrames:      bytes.Join(sender.queued.appendPieces(nil), nil),
	} {
		if string(got) != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestGoldenBytesAreRead(t *testing.T) {
	frames := frameReader{from: strings.NewReader(goldenPreamble + goldenFrames), limit: 3}
	overRDMA, rdmaErr := parsePrivateData([]byte(goldenPrivateData + "\x00\x00"))
	overTCP, tcpErr := readPreamble(frames.from)
	ofLibfabric, libfabricErr := parsePrivateData([]byte("\x02hi\x00\x00"))
	first, firstErr := frames.read(nil)
	second, secondErr := frames.read(nil)
	_, end := frames.read(nil)
	got := fmt.Sprintf("%v %v %v %q %q %v %v", overRDMA, overTCP, ofLibfabric, first, second, end, errors.Join(rdmaErr, tcpErr, libfabricErr, firstErr, secondErr))
	if want := `{[104 105] 65536} {[104 105] 65536} {[104 105] 1073741824} "abc" "" EOF <nil>`; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func FuzzNetwork(f *testing.F) {
	for _, seed := range []string{"rdma", " TCP\r\n", "tcp4", "", "\x1b[2J"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, name string) {
		network, err := parseNetwork(name, messageNetworks)
		_, unknown := errors.AsType[net.UnknownNetworkError](err)
		if err == nil && !strings.Contains(strings.ToLower(name), network) || err != nil && (!unknown || strings.ContainsFunc(err.Error(), unicode.IsControl)) {
			t.Fatalf("%q gives %q and %q", name, network, err)
		}
	})
}

func FuzzPrivateData(f *testing.F) {
	for _, seed := range []string{goldenPrivateData, "", "\x00", "\x05ab", "\xff", "\x00pvm\x02\x00\x00\x01\x00"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		g, err := parsePrivateData(b)
		if err != nil {
			if !errors.Is(err, ErrProtocol) {
				t.Fatalf("the error is %v", err)
			}
			return
		}
		again := g.privateData(cm.MaxAcceptData)
		if g.limit == noLimitSaid {
			again = again[:min(len(b), len(again)-offerSize)]
		}
		if !bytes.HasPrefix(b, again) || len(g.userData) > MaxUserData || g.limit < minMessageLimit {
			t.Fatalf("%x was read as %+v", b, g)
		}
	})
}

func FuzzTCP(f *testing.F) {
	for _, seed := range []string{goldenPreamble + goldenFrames, goldenPreamble + "\xff\xff\xff\xff", goldenPreamble + "\x00\x0f\xff\xffab", "pvm\x01\x00\x00\x00\x00\x00", "GET /"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		frames := frameReader{from: bytes.NewReader(b), limit: 1 << 20}
		var again, message []byte
		g, err := readPreamble(frames.from)
		if err == nil {
			again = g.preamble()
		}
		for err == nil {
			if message, err = frames.read(message); err == nil {
				again = append(binary.BigEndian.AppendUint32(again, uint32(len(message))), message...)
			}
			if cap(message) > 2*len(b)+4096 {
				t.Fatalf("%d bytes took a buffer of %d", len(b), cap(message))
			}
		}
		clean, refused := err == io.EOF, errors.Is(err, ErrProtocol) || errors.Is(err, io.ErrUnexpectedEOF)
		if !bytes.HasPrefix(b, again) || clean && len(again) != len(b) || clean == refused {
			t.Fatalf("%x was read as %x, and then %v", b, again, err)
		}
	})
}
