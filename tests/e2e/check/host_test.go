//go:build kernel && !cluster

package check

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/tests/internal/process"
	"github.com/pureverbs/pureverbs/uverbs"
)

func devices() []string { return strings.Split(os.Getenv("PUREVERBS_TEST_DEVICES"), ",") }

func hostname(t *testing.T) string {
	name, err := os.Hostname()
	expect.OK(t, err)
	return name
}

// testsOfTheDevice returns those that only some kinds of device and network have.
func testsOfTheDevice(t *testing.T) []string {
	node := testbed.One(t)
	if !node.Device.Supports(uverbs.RC) {
		return []string{"SRD operations"}
	}
	tests := slices.Clone(orderedTests)
	if node.Device.Supports(uverbs.DCI) {
		tests = append(tests, "DCI operations")
	}
	if node.Addr.IsValid() {
		tests = append(tests, "connection manager")
	}
	return tests
}

// betweenCards runs two ranks, on the guest's first device and on its last. It returns the report of the first.
func betweenCards(t *testing.T, status int, flags string) report {
	t.Helper()
	names := devices()
	if len(names) < 2 {
		t.Skip("the guest has one card")
	}
	start := func(rank int, device string) *process.Process {
		return process.Start(t, fmt.Sprintf("%s --world-size 2 --meet 127.0.0.1 --rank %d -d %s %s", command, rank, device, flags))
	}
	first, second := start(0, names[0]), start(1, names[len(names)-1])
	r := parse(t, first.Wait(status))
	if output := second.Wait(status); output != "" {
		t.Errorf("rank 1 has printed %s", output)
	}
	return r
}

func TestCheckAlone(t *testing.T) {
	r := parse(t, process.Start(t, command).Wait(0))
	r.wantPassed(t, 2*len(devices())-1, testsOfTheDevice(t)...)
	info, host := testbed.One(t).Device.Info(), r.Hosts[0]
	kernel := strings.TrimSpace(testbed.Shell(t, "uname -r"))
	if port := host.Ports[0]; host.Kernel != kernel || host.Version == "" || port.Driver != info.Driver || port.Firmware != info.Firmware {
		t.Errorf("the host is %+v", host)
	}
}

func TestCheckBetweenCards(t *testing.T) {
	betweenCards(t, 0, "").wantPassed(t, 1, testsOfTheDevice(t)...)
}

func TestCheckPrintsARailBelowMinGbps(t *testing.T) {
	name := devices()[0]
	process.Start(t, "pureverbs check --duration 0 --min-gbps 1e6 -d nosuch,"+name).Wait(1,
		"Gb/s from row to column", "FAIL: slow", "failure: slow", name+" with itself", "--min-gbps is", "failure: down: "+hostname(t)+" nosuch", "FAILED: 0 of 1 rail")
}

// wantOneCorruptByteFound has the first card damage one byte of its nth long message. corrupt is that of the model's package control.
func wantOneCorruptByteFound(t *testing.T, corrupt func(card, n int) (bool, error), n int, remedy string) {
	_, err := corrupt(0, n)
	expect.OK(t, err)
	t.Cleanup(func() {
		if waiting, err := corrupt(0, 0); waiting || err != nil {
			t.Errorf("the model has damaged nothing: %v", err)
		}
	})
	r := betweenCards(t, 1, "")
	host, names := hostname(t), devices()
	last := names[len(names)-1]
	r.wantFailures(t, failure{fmt.Sprintf("corrupt: %s %s to %[1]s %[3]s", host, names[0], last), fmt.Sprintf("on %s %s: byte ", host, last), remedy})
}
