//go:build kernel && efa

package efa

import (
	"fmt"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/tests/internal/efa/control"
	"github.com/pureverbs/pureverbs/tests/internal/process"
)

func TestDevicesAndDemo(t *testing.T) {
	process.Start(t, "pureverbs devices -v").Wait(0, "efa_0", "efa_1", "active", "UD, SRD", "Unspecified", "fe80::8ef:a0ff:fe00:2")
	steps := 6
	if features := testbed.One(t).Device.Features(); features.Writes {
		steps = 10
	} else if features.Reads {
		steps = 7
	}
	process.Start(t, "pureverbs demo").Wait(0, "efa_0 (efa)", fmt.Sprintf("All %d passed", steps))
}

func TestDoctorPassesAndSaysWhatItCannotSee(t *testing.T) {
	process.Start(t, "pureverbs doctor").Wait(0, "all arrived intact", "package transfer", "security group", "RDMA works on efa_0, efa_1")
}

func TestSilenceIsBlamedOnTheSecurityGroup(t *testing.T) {
	for card := range 2 {
		expect.OK(t, control.Block(card, true))
		defer func() { expect.OK(t, control.Block(card, false)) }()
	}
	process.Start(t, "pureverbs doctor").Wait(1, "got no answer", "allows all traffic to and from the group itself")
	process.Start(t, "pureverbs bench send_lat -c SRD --loopback").Wait(1, "security group")
}

func TestDoctorNamesAnEFAWithoutItsDriver(t *testing.T) {
	address := strings.TrimSpace(testbed.Shell(t, "basename $(readlink /sys/class/infiniband/efa_0/device)"))
	testbed.Configure(t, "rmmod efa", "insmod /lib/modules/$(uname -r)/efa.ko")
	process.Start(t, "pureverbs doctor").Wait(1, "Elastic Fabric Adapter at "+address, "modprobe efa")
}

// Debian's perftest cannot write on SRD, so both ends are ours.
func TestBenchWrites(t *testing.T) {
	status, text := 0, " 65536 "
	if !testbed.One(t).Device.Features().Writes {
		status, text = 1, "has no write operations"
	}
	process.Start(t, "pureverbs bench write_bw -c SRD --loopback -n 20").Wait(status, text)
	process.Start(t, "pureverbs bench write_lat -c SRD --loopback -n 10 -s 64K").Wait(status, text)
}
