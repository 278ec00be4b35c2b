package group

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"
	"testing"
	"unicode"
)

// Released programs speak these bytes: they must never change.
func TestGoldenWireForms(t *testing.T) {
	for want, got := range map[string][]byte{
		"0100000000000000020000000001000000": notice{noticeMessage, 2, 16 << 20}.bytes(),
		"0200000000000000010000000000000000": notice{noticeCredit, 1, 0}.bytes(),
		"0300000000000000020000000000000000": notice{noticeDone, 2, 0}.bytes(),
		"0400000000000000030000000000000000": notice{noticeClosed, 3, 0}.bytes(),
		"0500000000000000070000000000000003": notice{noticeAborted, 7, reasonLeft}.bytes(),
		"0102":                               {linkClosed, linkBroken},

		"f9a03fa8b823e559fd25916aac1a336a0bdb8b66a3e42c9cd74187e6ace76798": MulticastConfig{Members: []int{2, 0}, Algorithm: Tree, BlockSize: 256, MaxMessage: 512}.terms(),
	} {
		if hex.EncodeToString(got) != want {
			t.Errorf("got %x, want %s", got, want)
		}
	}
}

// Each member works out its own moves, so the schedules are part of the protocol too.
func TestGoldenSchedules(t *testing.T) {
	for algorithm, want := range []string{
		BinomialPipeline: "8a1e853af8237962", Chain: "b316cd8f7b10ca99", Tree: "4b6e7572b0b0847e", Sequential: "f1cbb1fcecf50e0d",
	} {
		sum := sha256.New()
		for members := 1; members <= 18; members++ {
			s := schedule{Algorithm(algorithm), members}
			for place := range members {
				fmt.Fprintln(sum, slices.Sorted(slices.Values(s.peers(place))))
				for _, blocks := range []int{0, 1, 2, 3, 7} {
					p := s.plan(place, blocks)
					for _, next := range slices.Concat(p.sends, []move{{}}, p.recvs) {
						fmt.Fprintln(sum, next.peer, next.block)
					}
				}
			}
		}
		if got := hex.EncodeToString(sum.Sum(nil)[:8]); got != want {
			t.Errorf("the moves of %v have the digest %s, want %s", Algorithm(algorithm), got, want)
		}
	}
}

func FuzzAlgorithm(f *testing.F) {
	for _, seed := range []string{"binomial", " Chain\r\n", "", "\x1b[2J"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		var a Algorithm
		err := a.UnmarshalText([]byte(text))
		if err == nil && !strings.Contains(strings.ToLower(text), a.String()) || err != nil && (len(err.Error()) > 500 || strings.ContainsFunc(err.Error(), unicode.IsControl)) {
			t.Fatalf("%q gives %v and %q", text, a, err)
		}
	})
}

// FuzzNotices gives a root and a receiver any notices from any member.
func FuzzNotices(f *testing.F) {
	for kind := range noticeAborted + 2 {
		for _, n := range []uint64{0, 1, 9, 1 << 63} {
			f.Add(bytes.Repeat(append([]byte{byte(n)}, notice{kind, n, n}.bytes()...), 2))
		}
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		for place := range 2 {
			// With an error on record, it needs no team to ask about one.
			m := &Multicast{position: place, peers: make([]castPeer, 3), positions: map[int]int{0: 0, 1: 1, 2: 2}, config: MulticastConfig{MaxMessage: 8}, err: errClosed}
			if place == 0 {
				m.announced, m.lagging = true, 2
			}
			for rest := b; len(rest) > 0; rest = rest[min(len(rest), 1+noticeSize):] {
				from, encoded := (place+1+int(rest[0])%2)%3, rest[1:min(len(rest), 1+noticeSize)]
				n, err := parseNotice(encoded)
				if err != nil {
					continue
				}
				m.apply(from, n)
				if credits := m.peers[from].credits; !bytes.Equal(n.bytes(), encoded) || m.size < 0 || m.size > 8 || m.lagging < 0 || credits < 0 || credits > recvWindow {
					t.Fatalf("after %x: size %d, %d lagging, %d credits", encoded, m.size, m.lagging, credits)
				}
			}
		}
	})
}
