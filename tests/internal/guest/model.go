package guest

import (
	"fmt"
	"os"
	"regexp"
	"strconv"

	"github.com/pureverbs/pureverbs/tests/internal/pci"
)

// modelMachine returns a machine with the cards of a device model on its PCI bus.
func modelMachine(c Config, bus *pci.Bus) *machine {
	return &machine{
		// On q35, newer QEMUs ask KVM to route the proxy's interrupt pin even when
		// they emulate. microvm's own firmware leaves the guest without PCI.
		board:              "microvm,pcie=on,rtc=on",
		qemuArgs:           append([]string{"-bios", "qboot.rom"}, bus.Args(firstFile)...),
		files:              bus.Files,
		sharedMemory:       true,
		emulateOnOneThread: true,
		kernelArgs:         []string{fmt.Sprint("tsc_early_khz=", timestampKHz(c))},
		stop:               bus.Stop,
	}
}

var bogoMIPS = regexp.MustCompile(`(?m)^bogomips\s*: ([\d.]+)`)

// timestampKHz returns the rate of the guest's time-stamp counter. On a busy host
// the kernel fails to measure it, and then hangs, as microvm has no other clock.
// An emulated CPU reads the host's counter, and on x86 BogoMIPS is twice its MHz.
func timestampKHz(c Config) int {
	info, _ := os.ReadFile("/proc/cpuinfo") // without it, guess as below
	if m := bogoMIPS.FindSubmatch(info); m != nil && !c.CountInstructions {
		if bogo, err := strconv.ParseFloat(string(m[1]), 64); err == nil {
			return int(bogo * 1000 / 2)
		}
	}
	return 1e6 // QEMU counts nanoseconds
}
