package main

import (
	"errors"
	"math"
	"net"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/check"
	"github.com/pureverbs/pureverbs/internal/launcher"
	"github.com/pureverbs/pureverbs/uverbs"
)

const checkHelp = "Test every RDMA port of each host against its counterpart on every other host. Run it once on each host.\n" +
	"Alone, it tests each port against itself and against the host's next port.\n\n" +
	"Each pair connects in every way that both ends have, runs every operation and compares every byte, posts from\n" +
	"many threads at once, and measures latency and bandwidth. The hosts keep in step over TCP, so a broken rail or\n" +
	"host does not stop the rest. Give all ranks the same flags, apart from --rank and -d. Rank 0 prints the report,\n" +
	"and every rank exits with status 1 if anything has failed.\n\n"

func newCheckCommand() *cobra.Command {
	var (
		config  check.Config
		devices []string
		path    uverbs.Path
		asJSON  bool
	)
	cmd := &cobra.Command{
		Use:     "check",
		Short:   "Test the fabric between all hosts, and say what is wrong with it",
		Long:    checkHelp + membershipHelp,
		Example: "  pureverbs check\n  srun --ntasks-per-node 1 --cpus-per-task 16 pureverbs check --min-gbps 180\n  pureverbs check --members nodes.txt --rank 0 --quick --json",
	}
	membership := addMembershipFlags(cmd)
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		switch settings := config.Settings; {
		case settings.Timeout < check.MinTimeout || settings.Timeout > check.MaxTimeout:
			return usageErrorf("--timeout must be between %v and %v", check.MinTimeout, check.MaxTimeout)
		case settings.Duration < 0:
			return usageErrorf("--duration must not be negative")
		case config.Wait <= 0 || config.Wait > maxCheckWait:
			return usageErrorf("--wait must be positive, and at most %v", maxCheckWait)
		}
		return errors.Join(namedArgs()(cmd, args), membership.validate())
	}
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		job, members, err := membership.resolve()
		if errors.Is(err, launcher.ErrNoLauncher) {
			job, err = launcher.Job{Size: 1}, nil
		}
		if err != nil {
			return err
		}
		config.Job, config.Names, config.Host, config.Progress = job, hostNames(members), check.ThisHost(version()), cmd.ErrOrStderr()
		config.Settings.TrafficClass, config.Settings.ServiceLevel, config.Settings.PKey = path.TrafficClass, path.ServiceLevel, path.PKey
		return runCheck(cmd, config, devices, asJSON)
	}
	flags := cmd.Flags()
	flags.FuncP("device", "d", "test only the devices or interfaces in this `LIST`, separated by commas (default: all)", func(list string) error {
		names := strings.FieldsFunc(list, func(r rune) bool { return r == ',' || r == ' ' })
		if len(names) == 0 {
			return errors.New("want the name of a device")
		}
		devices = append(devices, names...)
		return nil
	})
	flags.BoolVar(&config.Settings.Quick, "quick", false, "test each host against only two others")
	flags.Func("min-gbps", "fail a rail that carries less than `N` Gb/s in either direction", func(text string) (err error) {
		config.Limits.MinGbps, err = strconv.ParseFloat(strings.TrimSpace(text), 64)
		if err != nil || !(config.Limits.MinGbps >= 0) || math.IsInf(config.Limits.MinGbps, 0) {
			return errors.New("want a number of Gb/s, such as 90 or 22.5")
		}
		return nil
	})
	config.Limits.MinPercent, config.Limits.MinSoftwarePercent = 60, 20
	addNumberFlag(cmd, "min-percent", "", 0, 100, "fail a rail below `N` percent of the median bandwidth of its kind (default 60, and 20 on software devices)", func(n int) {
		config.Limits.MinPercent, config.Limits.MinSoftwarePercent = n, n
	})
	flags.DurationVar(&config.Settings.Duration, "duration", 200*time.Millisecond, "run each stress test and each measurement for this `TIME`")
	flags.DurationVar(&config.Settings.Timeout, "timeout", 10*time.Second, "give up on a test or a host that makes no progress for this `TIME`")
	flags.DurationVar(&config.Wait, "wait", time.Minute, "start without the ranks that have not come after this `TIME`")
	addPathFlags(cmd, &path)
	flags.BoolVar(&asJSON, "json", false, "print the report as JSON, with versions and firmware")
	return cmd
}

const maxCheckWait = 24 * time.Hour

// hostNames drops the ports from the members' addresses.
func hostNames(members map[int]string) map[int]string {
	names := map[int]string{}
	for rank, address := range members {
		names[rank], _, _ = net.SplitHostPort(address) // the report calls a host without a name by its rank
	}
	return names
}

func runCheck(cmd *cobra.Command, config check.Config, devices []string, asJSON bool) error {
	ports, closePorts := check.OpenPorts(devices, config.Settings.PKey)
	config.Ports, config.Chosen = ports, len(devices) > 0
	report, err := check.Run(cmd.Context(), config)
	if report != nil {
		write := writeCheckReport
		if asJSON {
			write = writeJSON[*check.Report]
		}
		err = errors.Join(err, write(cmd.OutOrStdout(), report))
	}
	if errors.Is(err, check.ErrStuck) {
		return err // closing the device would hang too
	}
	return errors.Join(err, closePorts())
}
