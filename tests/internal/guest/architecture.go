package guest

import (
	"maps"
	"slices"
)

// hostArch is the only architecture on which guests can be started.
const hostArch = "amd64"

// An architecture is the part of a boot that depends on the guest's CPU.
type architecture struct {
	qemu        string
	gcc         string
	board       string // QEMU's -machine, unless the device needs another
	emulatedCPU string
	kernelArgs  []string
	// emulationArgs keep the kernel from what QEMU emulates wrongly.
	emulationArgs []string
	stage         string // of tests/run: it installs qemu and gcc
}

// architectures has an entry for each value of Config.Arch, which Go and Debian spell alike.
var architectures = map[string]architecture{
	"amd64": {
		qemu:  "qemu-system-x86_64",
		gcc:   "gcc",
		board: "q35,sata=off,smbus=off,i8042=off",
		// With erms the kernel copies by "rep movsb", which is emulated byte by byte.
		emulatedCPU: "max,la57=off,erms=off",
		kernelArgs:  []string{"console=ttyS0", "reboot=t", "no_timer_check", "tsc=reliable"},
		// QEMU 7.2 can leave garbage in the flags after cmpxchg16b, on which the kernel's allocator dies of a double fault.
		// 141 is that instruction's feature. The CPU keeps it, because Open MPI cannot do without.
		emulationArgs: []string{"clearcpuid=141"},
		stage:         "packages",
	},
	"arm64": {
		qemu:  "qemu-system-aarch64",
		gcc:   "aarch64-linux-gnu-gcc",
		board: "virt,gic-version=3",
		// A server's core with the atomics of Armv8.1, but without pointer authentication, which is slow to emulate.
		emulatedCPU: "neoverse-n1",
		kernelArgs:  []string{"console=ttyAMA0", "kpti=0"},
		stage:       "arm64-guest",
	},
}

// Architectures lists the CPU architectures that a guest can have.
func Architectures() []string {
	return slices.Sorted(maps.Keys(architectures))
}
