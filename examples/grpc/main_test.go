package main

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/socket"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func TestStreaming(t *testing.T) {
	a, b := testbed.Pair(t)
	listener, err := (&socket.ListenConfig{Device: b.Device}).Listen(t.Context(), "auto", netip.AddrPortFrom(b.Addr, 0).String())
	expect.OK(t, err)
	server := newServer()
	go server.Serve(listener) //nolint:errcheck // Stop ends it
	defer server.Stop()

	var words, want []string
	for i := range 40 {
		words = append(words, strings.Repeat(fmt.Sprint("word", i), i*i*i/8))
		want = append(want, strings.Repeat(fmt.Sprint("WORD", i), i*i*i/8))
	}
	answers, err := call(testbed.Context(t), &socket.Dialer{Device: a.Device}, listener.Addr().String(), words)
	if err != nil || !slices.Equal(answers, want) {
		t.Errorf("got %d answers and %v, want the %d words in upper case", len(answers), err, len(words))
	}
}
