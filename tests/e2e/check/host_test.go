//go:build kernel

package check

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/tests/internal/checkreport"
	"github.com/pureverbs/pureverbs/tests/internal/process"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func devices() []string { return strings.Split(os.Getenv("PUREVERBS_TEST_DEVICES"), ",") }

func twoCards(t *testing.T) []string {
	if len(devices()) < 2 {
		t.Skip("the guest has one card")
	}
	return devices()[:2]
}

// slow leaves a test to the stage exhaustive.
func slow(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes seconds under emulation")
	}
}

// hostname returns what the report calls a rank of this guest.
func hostname(t *testing.T, rank int) string {
	name, err := os.Hostname()
	expect.OK(t, err)
	if name == "(none)" {
		return fmt.Sprint("rank ", rank)
	}
	return name
}

// testsOfTheDevice returns those that only some kinds of device and network have.
func testsOfTheDevice(t *testing.T) []string {
	node := testbed.One(t)
	if !node.Device.Supports(uverbs.RC) {
		return []string{"SRD operations"}
	}
	tests := slices.Clone(checkreport.OrderedTests)
	if node.Device.Supports(uverbs.DCI) {
		tests = append(tests, "DCI operations")
	}
	if node.Addr.IsValid() {
		tests = append(tests, "connection manager")
	}
	return tests
}

// betweenCards runs two ranks, on the guest's first device and on its second. It returns the report of the first.
func betweenCards(t *testing.T, status int) checkreport.Report {
	t.Helper()
	names := twoCards(t)
	start := func(rank int, device string) *process.Process {
		return process.Start(t, fmt.Sprintf("%s --world-size 2 --meet 127.0.0.1 --rank %d -d %s", checkreport.Command, rank, device))
	}
	first, second := start(0, names[0]), start(1, names[1])
	r := checkreport.Parse(t, first.Wait(status))
	if output := second.Wait(status); output != "" {
		t.Errorf("rank 1 has printed %s", output)
	}
	return r
}

func TestCheckAlone(t *testing.T) {
	slow(t)
	r := checkreport.Parse(t, process.StartContext(t.Context(), t, checkreport.Command).Wait(0))
	r.WantPassed(t, 2*len(devices())-1, testsOfTheDevice(t)...)
	info, host := testbed.One(t).Device.Info(), r.Hosts[0]
	kernel := strings.TrimSpace(testbed.Shell(t, "uname -r"))
	if port := host.Ports[0]; host.Kernel != kernel || host.Version == "" || port.Driver != info.Driver || port.Firmware != info.Firmware {
		t.Errorf("the host is %+v", host)
	}
}

func TestCheckBetweenCards(t *testing.T) {
	betweenCards(t, 0).WantPassed(t, 1, testsOfTheDevice(t)...)
}

func TestCheckPrintsARailBelowMinGbps(t *testing.T) {
	slow(t)
	name := devices()[0]
	process.Start(t, "pureverbs check --duration 0 --min-gbps 1e6 -d nosuch,"+name).Wait(1,
		"Gb/s from row to column", "FAIL: slow", "failure: slow", name+" with itself", "--min-gbps is", "failure: down: "+hostname(t, 0)+" nosuch", "FAILED: 0 of 1 rail")
}

func TestCheckShowsProgressOnATerminal(t *testing.T) {
	slow(t)
	output := testbed.Shell(t, `mkdir -p /dev/pts; mountpoint -q /dev/pts || mount -t devpts devpts /dev/pts
		TERM=xterm script -qec "stty cols 80; pureverbs check --min-percent 0 -d `+devices()[0]+`" /dev/null`)
	if !strings.Contains(output, "\rchecking 1 host in 1 round [=") || !strings.Contains(output, "PASSED: 1 of 1 rail") {
		t.Errorf("the terminal shows %q", output)
	}
}

// wantOneCorruptByteFound has the first card damage one byte of its nth long message. corrupt is that of the model's package control.
func wantOneCorruptByteFound(t *testing.T, corrupt func(card, n int) (bool, error), n int, remedy string) {
	slow(t)
	names := twoCards(t)
	first, second := hostname(t, 0)+" "+names[0], hostname(t, 1)+" "+names[1]
	_, err := corrupt(0, n)
	expect.OK(t, err)
	t.Cleanup(func() {
		if waiting, err := corrupt(0, 0); waiting || err != nil {
			t.Errorf("the model has damaged nothing: %v", err)
		}
	})
	r := betweenCards(t, 1)
	r.WantFailures(t, checkreport.Failure{Heading: "corrupt: " + first + " to " + second, Detail: "on " + second + ": byte ", Remedy: remedy})
}
