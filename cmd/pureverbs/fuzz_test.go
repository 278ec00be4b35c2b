package main

import (
	"net"
	"slices"
	"strconv"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/spf13/cobra"
)

// FuzzCommandLine parses and checks any command line, but runs none.
func FuzzCommandLine(f *testing.F) {
	for _, line := range []string{
		"bench write_bw -s 1M -n 100 -l 10 -Q 5 -c uc host", "bench atomic_lat -A cmp_and_swap -D 4 -f 1 --json", "bench send_bw -FT5",
		"cast --members m --rank 1 --algorithm tree --timeout 1s f", "counters -d a,b -i 0.5 -n 2", "demo -d a", "devices -v --json", "doctor [fe80::1%a]:1",
		"link add a b", "link delete a", "pingpong --transport ud -g 1 -s 1K [::1]", "pingpong --srq -q 3 -r 9",
		"rping -c -a ::1 -I b -S 30 -C 1 -vV", "topo -n 3 --load", "help link add", "--version", "completion zsh", "--\x1b[2J",
	} {
		f.Add(line)
	}
	f.Fuzz(func(t *testing.T, line string) {
		if strings.Contains(line, cobra.ShellCompRequestCmd) {
			return // it is cobra's, and writes to the process's own standard error
		}
		var stdout, stderr strings.Builder
		root := newRoot(&stdout, &stderr)
		disarm(root)
		status := runRoot(t.Context(), root, strings.Split(line, " "))
		message, ended := strings.CutSuffix(stderr.String(), "\n")
		if status != 0 && (status != exitUsage || stdout.Len() > 0 || !ended || !isPrintable(message)) {
			t.Errorf("status %d, with the output %q and the error %q", status, &stdout, &stderr)
		}
	})
}

func disarm(cmd *cobra.Command) {
	if cmd.RunE != nil {
		cmd.RunE = func(*cobra.Command, []string) error { return nil }
	}
	for _, child := range cmd.Commands() {
		disarm(child)
	}
}

func isPrintable(text string) bool {
	return utf8.ValidString(text) && !slices.ContainsFunc([]rune(text), func(r rune) bool { return !strconv.IsPrint(r) })
}

func TestHostAsPeopleTypeIt(t *testing.T) {
	for text, want := range map[string]string{
		"node1\r": "node1", "[fe80::1%eth0]": "fe80::1%eth0", "::1": "::1", "10.0.0.1": "10.0.0.1",
		"": "", "[]": "", "a:1": "", "[::1]:1": "", "[::1": "", "::1::": "", "a b": "",
	} {
		if got, err := parseHost(text); got != want || (err == nil) != (want != "") {
			t.Errorf("%q gives %q, %v", text, got, err)
		}
	}
}

// FuzzText gives one text to each function that reads an address or writes to a terminal.
func FuzzText(f *testing.F) {
	for _, text := range []string{"node1", " [fe80::1%eth0]:80\r", "10.0.0.1:7", "[::1]", "\"\x1b[2J\xff\u202e\ufffd"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if safe := printable(text); !isPrintable(safe) || isPrintable(text) && safe != text {
			t.Errorf("it prints as %q", safe)
		}
		if host, err := parseHost(text); err == nil {
			if again, _, err := net.SplitHostPort(net.JoinHostPort(host, "1")); again != host || host == "" {
				t.Errorf("the host %q is dialled as %q, %v", host, again, err)
			}
		}
		if peer, err := parsePeer([]string{text}); err == nil && peer == "" {
			t.Error("it is taken for no peer at all")
		}
	})
}
