//go:build kernel

package sockets

import (
	"errors"
	"io"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
)

func run(t testing.TB, line string) string {
	t.Helper()
	words := strings.Fields(line)
	output, err := exec.Command(words[0], words[1:]...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", line, err, output)
	}
	return string(output)
}

func TestPacketLoss(t *testing.T) {
	a, b := testbed.Pair(t)
	if !testbed.Guest() || !testbed.CanCut(a, b) {
		t.Skip("the packets cross no link")
	}
	if testing.Short() {
		t.Skip("retransmission takes seconds")
	}
	drops := func() string {
		return strings.Join(regexp.MustCompile(`dropped [1-9]\d*`).FindAllString(run(t, "tc -s qdisc show"), -1), ", ")
	}
	before := drops()
	transfer(t, a, b, 2<<20, func() {
		for _, link := range []string{"veth0", "veth1"} {
			run(t, "tc qdisc replace dev "+link+" root handle 1: netem loss 2%")
			// Removing the qdisc could fail the connection manager's queue pair, as in testbed.Cut.
			t.Cleanup(func() { run(t, "tc qdisc change dev "+link+" root handle 1: netem loss 0%") })
		}
	})
	if drops() == before {
		t.Errorf("no packet was lost; the counts are still %q", before)
	}
}

func TestAutoFallsBackWhenLockedMemoryRunsOut(t *testing.T) {
	if testing.Short() {
		t.Skip("it starts a process and makes a dozen streams")
	}
	t.Parallel()
	testbed.InChild(t, func() {
		const limit, nobody = 8 << 20, 65534
		a, b := testbed.Pair(t)
		expect.OK(t, errors.Join(syscall.Setrlimit(unix.RLIMIT_MEMLOCK, &syscall.Rlimit{Cur: limit, Max: limit}), syscall.Setuid(nobody)))
		pd, err := a.Device.NewPD()
		expect.OK(t, err)
		_, err = pd.Alloc(limit/4*3, 0) // so that a quarter of the streams will do
		expect.OK(t, err)
		listener := listen(t, b, "auto")
		for streams := 0; ; streams += 2 { // this process pays for both ends
			client, server := connect(t, a, "auto", listener)
			data := testbed.Pattern(1000, 2)
			_, writeErr := client.Write(data)
			clear(data)
			_, err := io.ReadFull(server, data)
			expect.OK(t, errors.Join(writeErr, err))
			testbed.Check(t, data, 2)
			if why := client.Fallback(); why != nil {
				if t.Logf("%d streams, and then: %v", streams, why); streams < 8 || !strings.Contains(why.Error(), "locked-memory") {
					t.Fail()
				}
				return
			}
		}
	})
}
