// Command guest runs a command or Go tests on a real Linux kernel with RDMA
// devices, in a throwaway QEMU guest. See docs/testing.md.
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

Runs a command, or the tests of Go packages, as root on one of Debian's kernels.
The programs of cmd, examples and tests/internal/peers are on the guest's PATH. Only
writes under the current directory reach the host.

With --hosts, each of several guests runs the command or the tests, with RANK,
SIZE and RAILS in its environment. "barrier NAME" waits for the other hosts, and
"crash" cuts the power of its own.

The exit status is the command's; 124 means a time-out, and 125 that the guest
could not start, died, or had its kernel or device report a fault.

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
