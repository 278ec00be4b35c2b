package guest

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// kernelArgs make a dead guest end QEMU, and skip what only slows a boot.
var kernelArgs = []string{
	"panic=-1", "oops=panic", "mitigations=off", "cryptomgr.notests", "rodata=off",
	"initcall_blacklist=tracer_init_tracefs,trace_eval_init,init_kprobe_trace,ftrace_check_for_weak_functions",
}

// qemuArgs is QEMU's command line. The console goes to its standard output,
// and the command's output to the descriptor outputFile.
func (j *Job) qemuArgs(b boot, initramfs string, outputFile int) []string {
	m := b.machine
	logLevel := "loglevel=5" // warnings and worse
	if b.console != nil {
		logLevel = "loglevel=8"
	}
	arch := architectures[j.config.Arch]
	commandLine := slices.Concat(kernelArgs, arch.kernelArgs, m.kernelArgs, []string{logLevel})
	if !b.kvm && !j.config.CountInstructions { // counts are of the code that a real CPU runs
		commandLine = append(commandLine, arch.emulationArgs...)
	}
	return slices.Concat(
		[]string{
			"-nodefaults", "-no-user-config", "-display", "none", "-no-reboot",
			"-machine", cmp.Or(m.board, arch.board),
			"-kernel", b.kernel.image(), "-initrd", initramfs,
			"-append", strings.Join(commandLine, " "),
			"-chardev", "stdio,id=console,signal=off", "-serial", "chardev:console",
			"-chardev", fmt.Sprintf("file,id=output,path=/dev/fd/%d,append=on", outputFile),
			"-device", "virtio-serial-pci,max_ports=3", "-device", "virtserialport,chardev=output,nr=1",
		},
		cpuArgs(j.config, m, b.kvm),
		memoryArgs(j.config, m),
		shareArgs("root", j.root, "on"),
		shareArgs("checkout", j.checkout, "on"),
		shareArgs("job", j.dir, "on"),
		shareArgs("modules", b.kernel.modulesDir(), "on"),
		shareArgs("work", j.config.Dir, "off"),
		m.qemuArgs,
	)
}

func cpuArgs(c Config, m *machine, kvm bool) []string {
	// A socket for each CPU lets NUMA nodes divide them anywhere.
	args := []string{"-smp", fmt.Sprintf("%d,sockets=%[1]d", c.CPUs)}
	if kvm {
		return append(args, "-accel", "kvm", "-cpu", "host")
	}
	args = append(args, "-cpu", architectures[c.Arch].emulatedCPU)
	switch {
	case c.CountInstructions:
		return append(args, "-accel", "tcg", "-icount", "shift=0,sleep=off")
	case m.emulateOnOneThread:
		return append(args, "-accel", "tcg,thread=single")
	default:
		return append(args, "-accel", "tcg,thread=multi")
	}
}

func memoryArgs(c Config, m *machine) []string {
	backend := func(id string, size int) string {
		if m.sharedMemory {
			return fmt.Sprintf("memory-backend-memfd,id=%s,size=%dM,share=on", id, size)
		}
		return fmt.Sprintf("memory-backend-ram,id=%s,size=%dM", id, size)
	}
	args := []string{"-m", strconv.Itoa(c.MemoryMiB)}
	if !c.NUMA {
		return append(args, "-object", backend("ram", c.MemoryMiB), "-machine", "memory-backend=ram")
	}
	return append(args,
		"-object", backend("ram0", c.MemoryMiB/2),
		"-object", backend("ram1", c.MemoryMiB-c.MemoryMiB/2),
		"-numa", fmt.Sprintf("node,memdev=ram0,cpus=0-%d", c.CPUs/2-1),
		"-numa", fmt.Sprintf("node,memdev=ram1,cpus=%d-%d", c.CPUs/2, c.CPUs-1),
	)
}

func shareArgs(tag, path, readOnly string) []string {
	path = strings.ReplaceAll(path, ",", ",,")
	return []string{"-virtfs", fmt.Sprintf("local,mount_tag=%s,path=%s,readonly=%s,security_model=none,multidevs=remap", tag, path, readOnly)}
}
