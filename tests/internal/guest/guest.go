// Package guest runs commands and Go tests on a real Linux kernel with RDMA
// devices, in a throwaway QEMU guest that has no network, or in a cluster of
// guests that are joined only to each other.
//
// The guest sees the host's files, or on arm64 a small root of its own, through
// an overlay, so its writes vanish with it. Only the working directory is
// written through to the host.
package guest

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/pureverbs/pureverbs/tests/internal/connectx"
	"github.com/pureverbs/pureverbs/tests/internal/efa"
)

// ErrTimeout means that the guest was stopped at its time limit.
var ErrTimeout = errors.New("timed out")

// Config describes a guest. The zero value is Linux 6.12 on amd64 with two rxe devices.
type Config struct {
	Kernel            string        // a series of Linux, as in Kernels; for a cluster, a comma-separated list that the hosts take in turn
	Hosts             int           // 2 to 4 for a cluster of separate guests
	Rails             int           // a cluster's networks with RDMA: 1, the default, or 2
	Arch              string        // one of Architectures
	Device            string        // kind of RDMA device, one of Devices
	CPUs              int           // 2 by default
	MemoryMiB         int           // 2048 by default, and 1024 for each host of a cluster
	NUMA              bool          // split CPUs and memory into two nodes
	CountInstructions bool          // one CPU, whose clock advances 1 ns for each instruction
	Emulate           bool          // do not use KVM even where it works
	Timeout           time.Duration // from boot to the command's end; 10 minutes by default
	Tags              []string      // build tags; tests also get those of TestTags
	Race              bool          // build the tests, or the command, with the race detector
	BuildGently       bool          // build at low priority, as another guest is running
	Dir               string        // working directory, inside the module; the current one by default
	Output            io.Writer     // the command's standard output and error; os.Stdout by default
	Console           io.Writer     // if set, gets the kernel's whole log as it is written

	// PackageFlags has further flags for the tests of single packages, by their directory as in "./qp".
	PackageFlags map[string][]string

	Model connectx.Options // the variant of the device "mlx5"
	EFA   efa.Options      // the variant of the device "efa"
}

// complete fills in the defaults and refuses what no guest can be.
func (c *Config) complete() error {
	c.Kernel = cmp.Or(strings.ToLower(c.Kernel), defaultSeries)
	c.Arch = cmp.Or(strings.ToLower(c.Arch), hostArch)
	c.Device = cmp.Or(strings.ToLower(c.Device), "rxe")
	if c.isCluster() {
		c.Rails, c.MemoryMiB = cmp.Or(c.Rails, 1), cmp.Or(c.MemoryMiB, 1024)
	}
	c.MemoryMiB = cmp.Or(c.MemoryMiB, 2048)
	c.Timeout = cmp.Or(c.Timeout, 10*time.Minute)
	if c.CountInstructions {
		c.CPUs = cmp.Or(c.CPUs, 1)
	}
	c.CPUs = cmp.Or(c.CPUs, 2)
	if c.Output == nil {
		c.Output = os.Stdout
	}
	if err := c.checkHosts(); err != nil {
		return err
	}
	switch {
	case machines[c.Device] == nil:
		return fmt.Errorf("no device %q: choose %s", c.Device, strings.Join(Devices(), " or "))
	case !slices.Contains(Architectures(), c.Arch):
		return fmt.Errorf("no architecture %q: choose %s", c.Arch, strings.Join(Architectures(), " or "))
	case c.Device != "rxe" && c.Arch != hostArch:
		return fmt.Errorf("the model of %s attaches through x-pci-proxy-dev, which QEMU lacks for %s: use the device rxe", c.Device, c.Arch)
	case c.Device != "mlx5" && c.Model != (connectx.Options{}):
		return fmt.Errorf("the options of the ConnectX model need the device mlx5, not %s", c.Device)
	case c.Device != "efa" && c.EFA != (efa.Options{}):
		return fmt.Errorf("the options of the EFA model need the device efa, not %s", c.Device)
	case c.Device == "efa" && c.Kernel != "6.12" && c.Kernel != "6.1":
		return fmt.Errorf("the efa driver is built with the host's compiler, which suits the kernels 6.12 and 6.1, not %s", c.Kernel)
	case c.CPUs < 1:
		return fmt.Errorf("a guest cannot have %d CPUs", c.CPUs)
	case c.MemoryMiB < 256:
		return fmt.Errorf("%d MiB of memory is too little: give at least 256", c.MemoryMiB)
	case c.Timeout < 0:
		return fmt.Errorf("the time limit %v is negative", c.Timeout)
	case c.CountInstructions && c.CPUs != 1:
		return fmt.Errorf("instructions are counted on one CPU, not %d", c.CPUs)
	case c.NUMA && c.CPUs < 2:
		return errors.New("two NUMA nodes need at least two CPUs")
	}
	dir, err := filepath.Abs(c.Dir)
	if err == nil {
		c.Dir, err = filepath.EvalSymlinks(dir)
	}
	return err
}

func (c *Config) isCluster() bool { return c.Hosts > 1 }

// series lists the kernels that the hosts take in turn.
func (c *Config) series() []string { return splitList(c.Kernel) }

func splitList(list string) []string {
	return strings.FieldsFunc(list, func(r rune) bool { return r == ',' || r == ' ' })
}

// checkHosts refuses a number of hosts, or rails or kernels for them, that cannot be had.
func (c *Config) checkHosts() error {
	const maxHosts, maxRails = 4, 2
	series := c.series()
	unknown := func(series string) bool {
		_, known := suiteOf(series)
		return !known
	}
	switch {
	case len(series) == 0 || slices.ContainsFunc(series, unknown):
		return fmt.Errorf("no kernel %q: choose %s", c.Kernel, Kernels)
	case c.Hosts < 0 || c.Hosts > maxHosts:
		return fmt.Errorf("a cluster has 2 to %d hosts, not %d", maxHosts, c.Hosts)
	case len(series) > max(c.Hosts, 1):
		return fmt.Errorf("%d kernels need at least as many hosts", len(series))
	case !c.isCluster() && c.Rails != 0:
		return errors.New("rails need a cluster: ask for 2 or more hosts")
	case c.Rails < 0 || c.Rails > maxRails:
		return fmt.Errorf("a cluster has 1 or %d rails, not %d", maxRails, c.Rails)
	case c.isCluster() && c.Device != "rxe":
		return fmt.Errorf("a cluster's rails have the device rxe, not %s", c.Device)
	case c.isCluster() && c.CountInstructions:
		return errors.New("instructions are counted on one host, as the clocks of several would drift apart")
	}
	return nil
}

// TestTags returns the build tags that tell tests what kind of guest they are in.
func (c *Config) TestTags() []string {
	tags := []string{kernelTestTag, cmp.Or(c.Device, "rxe")}
	if c.isCluster() {
		tags = append(tags, "cluster")
	}
	if c.Model.InfiniBand != nil {
		tags = append(tags, "infiniband")
	}
	return tags
}

// A Job is a command with everything that it needs fetched and built.
type Job struct {
	config   Config
	kernels  []*kernel
	root     string // the guest's "/"
	checkout string
	cache    string
	dir      string // the guest's jobMount
	script   string // runs the command
	token    string // marks the end of the command's output
}

// jobMount is where the guest finds the job's directory. Unlike the user's
// cache, it is open to processes that have dropped their privileges.
const jobMount = "/run/job"

// Command prepares a job that runs a command, with the project's programs on its PATH.
func Command(ctx context.Context, config Config, argv []string) (*Job, error) {
	if len(argv) == 0 {
		return nil, errors.New("no command to run")
	}
	return newJob(ctx, config, func(j *Job) error {
		j.script = "exec " + shellWords(argv...)
		return j.buildPrograms(ctx, argv[0], config.Race)
	})
}

// Tests prepares a job that runs the tests of packages, one after the other and
// each in its directory. Packages and flags are spelled as for go test.
func Tests(ctx context.Context, config Config, packages, flags []string) (*Job, error) {
	return newJob(ctx, config, func(j *Job) error {
		if err := j.buildTests(ctx, packages, flags); err != nil {
			return err
		}
		return j.buildPrograms(ctx, "", false)
	})
}

func newJob(ctx context.Context, config Config, build func(*Job) error) (*Job, error) {
	if err := config.complete(); err != nil {
		return nil, err
	}
	if err := checkHost(config.Arch); err != nil {
		return nil, err
	}
	checkout, err := ModuleRoot(config.Dir)
	if err != nil {
		return nil, err
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		return nil, err
	}
	j := &Job{config: config, checkout: checkout, cache: filepath.Join(cache, "pureverbs"), token: rand.Text()}
	for _, series := range config.series() {
		k, err := openKernel(ctx, j.cache, series, config.Arch)
		if err != nil {
			return nil, fmt.Errorf("fetch Linux %s: %w", series, err)
		}
		j.kernels = append(j.kernels, k)
	}
	if config.Device == "efa" {
		if err := j.kernels[0].addDriver(ctx, j.cache, efaDriver, config.BuildGently); err != nil {
			return nil, fmt.Errorf("build the efa driver: %w", err)
		}
	}
	if j.root, err = openRoot(ctx, j.cache, config.Arch); err != nil {
		return nil, fmt.Errorf("fetch a root for %s: %w", config.Arch, err)
	}
	if j.dir, err = scratchDir(j.cache); err != nil {
		return nil, err
	}
	if err := build(j); err != nil {
		return nil, errors.Join(err, j.Close())
	}
	return j, nil
}

// Run boots a guest, runs the job and returns its exit status. If the guest
// times out or dies, or its kernel or device reports a fault, the error says so
// and holds the end of the kernel's console. A cluster runs the job on every host,
// and its status is the highest of theirs.
func (j *Job) Run(ctx context.Context) (int, error) {
	if j.config.isCluster() {
		return j.runCluster(ctx)
	}
	m, err := machines[j.config.Device](j.config)
	if err != nil {
		return 0, err
	}
	status, err := j.bootAlone(ctx, m, !m.emulateOnOneThread && j.usesKVM(ctx))
	if m.stop != nil {
		err = errors.Join(err, m.stop())
	}
	return status, err
}

// Close removes the job's files.
func (j *Job) Close() error {
	return os.RemoveAll(j.dir)
}
