// Command guest runs a command or Go tests on a real Linux kernel with RDMA
// devices, in a throwaway QEMU guest. See docs/testing.md.
//
// To add a kind of device, write a function that returns a machine, and list it in tests/internal/guest/machine.go.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/pureverbs/pureverbs/tests/internal/guest"
)

const usage = `Usage:
  go run ./tests/guest [flags] [--] COMMAND [ARG...]
  go run ./tests/guest test [flags] PACKAGE... [-- TEST FLAGS]

Runs a command, or the tests of Go packages, as root on one of Debian's kernels:
6.12 and 6.1 are Debian 12's, and 5.10 is Debian 11's. "newest" is the latest in
trixie-backports when it is first fetched; a number such as 7.3 works while that
suite has it. Kernels come from the host's Debian mirror, and are not installed.

The command runs in the current directory, with no input, and with its standard
error joined to its output. It sees the host's files and may write anywhere, but
only writes under the current directory reach the host. modprobe works, and
libibverbs has only the providers of rxe and of the guest's kind of device. An
arm64 guest is an emulated Neoverse N1 with rxe. It sees only the checkout and a
small root of arm64 packages, and needs what "tests/run arm64-guest" installs.

The programs of cmd, examples and tests/internal/peers are built on the host, and
are on the guest's PATH. "test" builds test binaries, which are static unless
--race is given, and runs them in one boot, each in its package's directory. A
test binary prints its goroutines and fails after three quarters of the time left.

Devices, as named in PUREVERBS_TEST_DEVICES and PUREVERBS_TEST_ADDRS:
  rxe   rxe0 and rxe1 at 10.77.0.1 and 10.77.0.2, on veth0 and veth1, a pair with
        MTU 4200; also fd77::1, fd77::2, fe80::ff:fe00:1 and fe80::ff:fe00:2.
        GID 0 is link-local, 1 is IPv4, and 2 is in fd77::
  mlx5  mlx5_0 at 10.78.0.1 and fd78::1 on eth0; see go doc ./tests/internal/connectx
  efa   efa_0 and efa_1, without addresses; see go doc ./tests/internal/efa

With --hosts, each of several guests runs the command or the tests, with RANK,
SIZE and RAILS in its environment. The host of rank R is called nodeR:
  mgmt   10.76.0.(R+1)/24  nodeR        MTU 1500  no RDMA device
  rail0  10.77.0.(R+1)/24  nodeR-rail0  MTU 4200  rxe0
  rail1  10.77.1.(R+1)/24  nodeR-rail1  MTU 4200  rxe1, with --rails 2
Each network is a switch that learns MAC addresses and carries VLAN tags. The hosts
share the current directory, and each has its own $TMPDIR. The commands start
together, and every host stays up until all have ended. "barrier NAME" waits for
every host that has not crashed, and fails if one has finished its command or is
at another barrier. "crash" cuts its own host's power, which counts as status 0.

The exit status is the command's, or the highest of all hosts. 124 means a time-out,
and 125 that the guest could not start, died, or had its kernel or device report a
fault. In those cases the kernel's console is printed. ("go run" prints the status,
and itself exits with 1.)

Where /dev/kvm can be opened, the first run tries for up to 10 seconds to boot with
it, and writes the outcome to ~/.cache/pureverbs/kvm. Without KVM, or with a model,
the guest is emulated, and its wall time is too noisy to compare speed by: use
--count-instructions for that.

Flags:
`

const (
	exitUsage   = 2
	exitTimeout = 124
	exitFault   = 125
)

// request is what the command line asks for.
type request struct {
	config    guest.Config
	buildOnly bool
	console   bool
	trace     bool
	lockstep  bool
	cards     int
	test      bool
	args      []string // the command, or the packages to test
	testFlags []string
}

func (r *request) flagSet() *flag.FlagSet {
	c := &r.config
	flags := flag.NewFlagSet("guest", flag.ContinueOnError)
	flags.StringVar(&c.Kernel, "kernel", "6.12", "kernel `series`: "+guest.Kernels+"; hosts take those of a comma-separated list in turn")
	flags.IntVar(&c.Hosts, "hosts", 1, "`number` of separate guests, up to 4")
	flags.IntVar(&c.Rails, "rails", 0, "`number` of networks with RDMA between the hosts: 1 or 2 (default 1)")
	flags.StringVar(&c.Arch, "arch", "amd64", "CPU `architecture`: "+strings.Join(guest.Architectures(), " or "))
	flags.StringVar(&c.Device, "device", "rxe", "`kind` of RDMA device: "+strings.Join(guest.Devices(), " or "))
	flags.IntVar(&c.CPUs, "cpus", 0, "`number` of CPUs (default 2)")
	flags.IntVar(&c.MemoryMiB, "memory", 0, "memory in `MiB` (default 2048, or 1024 for each of several hosts)")
	flags.BoolVar(&c.NUMA, "numa", false, "split CPUs and memory into two NUMA nodes")
	flags.BoolVar(&c.CountInstructions, "count-instructions", false, "one CPU, whose clock advances 1 ns for each instruction")
	flags.BoolVar(&c.Emulate, "emulate", false, "do not use KVM even where it works")
	flags.DurationVar(&c.Timeout, "timeout", 10*time.Minute, "time limit of the guest, such as 90s")
	flags.BoolVar(&c.Race, "race", false, "build with the race detector")
	flags.BoolVar(&r.buildOnly, "build-only", false, "fetch and build, but do not boot")
	flags.Func("tags", "comma-separated build `tags`; tests also get \"kernel\" and the kind of device", func(list string) error {
		c.Tags = strings.FieldsFunc(list, func(r rune) bool { return r == ',' || r == ' ' })
		return nil
	})
	flags.BoolVar(&r.console, "console", false, "print the kernel's whole log on standard error")
	r.addModelFlags(flags)
	flags.Usage = func() {
		fmt.Fprint(flags.Output(), usage)
		flags.PrintDefaults()
	}
	return flags
}

// parse reads the command line, and explains on complaints what is wrong with it.
func parse(args []string, complaints io.Writer) (*request, error) {
	r := new(request)
	flags := r.flagSet()
	flags.SetOutput(complaints)
	if err := flags.Parse(args); err != nil {
		return nil, err
	}
	rest := flags.Args()
	if len(rest) == 0 {
		flags.Usage()
		return nil, errors.New("no command")
	}
	if rest[0] != "test" || slices.Contains(args[:len(args)-len(rest)], "--") {
		r.args = rest
		return r, nil
	}
	r.test, rest = true, rest[1:]
	if i := slices.Index(rest, "--"); i >= 0 {
		rest, r.testFlags = rest[:i], rest[i+1:]
	}
	for { // flags may stand before or after the packages
		if err := flags.Parse(rest); err != nil {
			return nil, err
		}
		if flags.NArg() == 0 {
			return r, nil
		}
		r.args, rest = append(r.args, flags.Arg(0)), flags.Args()[1:]
	}
}

func (r *request) run() (int, error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if r.console {
		r.config.Console = os.Stderr
	}
	r.applyModelFlags()
	var job *guest.Job
	var err error
	if r.test {
		job, err = guest.Tests(ctx, r.config, r.args, r.testFlags)
	} else {
		job, err = guest.Command(ctx, r.config, r.args)
	}
	if err != nil {
		return 0, err
	}
	defer job.Close()
	if r.buildOnly {
		return 0, nil
	}
	return job.Run(ctx)
}

func main() {
	r, err := parse(os.Args[1:], os.Stderr)
	if errors.Is(err, flag.ErrHelp) {
		return
	} else if err != nil {
		os.Exit(exitUsage)
	}
	status, err := r.run()
	if err != nil {
		fmt.Fprintln(os.Stderr, "guest:", err)
		status = exitFault
		if errors.Is(err, guest.ErrTimeout) {
			status = exitTimeout
		}
	}
	os.Exit(status)
}
