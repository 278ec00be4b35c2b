package s3rdma_test

import (
	"errors"
	"net/netip"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/s3rdma"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

const (
	roceToken       = "00007f0011223000:00100000:0000abcd:0000:0001a2:1:00000000000000000000ffff0a000002"
	infiniBandToken = "0000000000001000:00000010:00000001:0007:000002:0:00000000000000000000000000000000"
	wideSuffix      = ":0000000000002000:0000000100000000"
)

var hipObjectToken = strings.Repeat("0a", 44)

func TestTokens(t *testing.T) {
	roce := s3rdma.Token{Remote: work.Remote{Addr: 0x7f0011223000, Len: 1 << 20, Key: 0xabcd}, Target: 0x1a2, GID: netip.MustParseAddr("10.0.0.2")}
	for text, want := range map[string]s3rdma.Token{
		roceToken:                    roce,
		strings.ToUpper(roceToken):   roce,
		infiniBandToken:              {Remote: work.Remote{Addr: 0x1000, Len: 16, Key: 1}, Target: 2, LID: 7},
		infiniBandToken + wideSuffix: {Remote: work.Remote{Addr: 0x2000, Len: 1 << 32, Key: 1}, Target: 2, LID: 7},
	} {
		if got, err := s3rdma.ParseToken(text); got != want || err != nil {
			t.Errorf("%s: got %v and %v, want %v", text, got, err, want)
		}
	}
	if roce.String() != roceToken {
		t.Errorf("got %v, want %s", roce, roceToken)
	}
}

func TestBadTokens(t *testing.T) {
	for text, phrase := range map[string]string{
		"":                         "1 fields",
		roceToken + ":00":          "8 fields",
		roceToken[1:]:              "address",
		"+" + roceToken[1:]:        "address",
		roceToken[:80] + "\n":      `\n`,
		strings.Repeat(":", 1<<20): "more than 512",
		strings.Replace(roceToken, ":1:", ":2:", 1):         "0 or 1",
		strings.Replace(roceToken, ":1:", ":0:", 1):         "neither",
		strings.Replace(roceToken, "ffff0a", "ffffe0", 1):   "multicast",
		strings.Replace(infiniBandToken, "0007", "c000", 1): "multicast",
		"ffffffffffffffff" + roceToken[16:]:                 "address space",
		roceToken + ":0000000000000000:8000000000000000":    "address space",
	} {
		_, err := s3rdma.ParseToken(text)
		expect.Error(t, err, uverbs.ErrInvalid, phrase)
	}
	for _, text := range []string{hipObjectToken, hipObjectToken + wideSuffix} {
		_, err := s3rdma.ParseToken(text)
		expect.Error(t, err, uverbs.ErrUnsupported, "hipObject")
	}
}

func FuzzParseToken(f *testing.F) {
	for _, seed := range []string{roceToken, infiniBandToken, roceToken + wideSuffix, hipObjectToken, "::::::"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		token, err := s3rdma.ParseToken(text)
		if err != nil {
			if token != (s3rdma.Token{}) || !errors.Is(err, uverbs.ErrInvalid) && !errors.Is(err, uverbs.ErrUnsupported) {
				t.Fatalf("got %v and %v", token, err)
			}
			return
		}
		if again, err := s3rdma.ParseToken(token.String()); again != token || err != nil {
			t.Fatalf("%v reads back as %v, with %v", token, again, err)
		}
	})
}
