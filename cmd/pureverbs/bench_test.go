package main

import (
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/pureverbs/pureverbs/internal/test/expect"
)

func TestBenchRefusals(t *testing.T) {
	for line, text := range map[string]string{
		"write_bw -R":                       "perftest's --rdma_cm (-R) is not supported; leave it out at both ends",
		"write_bw -FT5":                     "perftest's --tos (-T) is not supported; use --tclass",
		"send_bw --use_cuda=0":              "perftest's --use_cuda is not supported",
		"send_bw --out_json":                "use --json",
		"send_bw --nosuch":                  "unknown flag: --nosuch",
		"send_bw -c xrc":                    "perftest's XRC is not supported",
		"send_bw -c tcp":                    "want RC, UC, UD",
		"send_lat -n 4":                     "from 5 to 100000000",
		"send_bw -s 1T":                     "64K or 1M",
		"send_bw -m 1500":                   "-m must be",
		"send_bw -n 10 -l 3":                "-n (10) must be a multiple of -l (3)",
		"send_bw -l 200":                    "-l (200) must be at most -t (128)",
		"send_bw -l 10 -Q 4":                "-l (10) must be a multiple of -Q (4)",
		"send_bw -D 2 --events":             "-D and -e",
		"send_bw --duration=2 --all":        "-D and -a",
		"send_bw -D 2 -f 1":                 "twice the margin",
		"send_bw -H":                        "-H is only for latency",
		"send_bw -A cmp_and_swap":           "-A is only for atomic",
		"send_bw -o 2":                      "-o is only for",
		"send_lat --bidirectional":          "-b is only for bandwidth",
		"send_lat --qp 2":                   "-q above 1 is only for bandwidth",
		"send_lat --post_list 2":            "-l above 1 is only for bandwidth",
		"send_lat -N":                       "-N is only for bandwidth",
		"write_lat -e":                      "-e is not for write",
		"read_bw --rx-depth 2":              "-r above 1 is not for read",
		"write_bw --out 2":                  "--out is ambiguous: it starts --out_json, --out_json_file, --output, --outs",
		"write_bw --run_inf":                "perftest's --run_infinitely is not supported",
		"write_bw --output latency":         "must be bandwidth or message_rate",
		"read_lat --output bandwidth":       "must be latency",
		"read_lat --output all":             "want bandwidth, message_rate or latency",
		"send_bw --output bandwidth --json": "cannot be combined",
		"write_bw -D 4 --cpu_util":          "--cpu_util is not supported",
		"write_bw -b --report-both":         "--report-both is not supported",
		"write_bw -w 90":                    "--limit_bw (-w) is not supported",
		"send_bw --recv_post_list 2":        "--recv_post_list is not supported",
		"write_bw --connection ud":          "-c UD is only for send",
		"read_bw -c UC":                     "-c UC is only for",
		"read_lat --inline_size 0":          "-I is only for",
		"atomic_bw --size 16":               "-s must be 8",
		"atomic_bw -A xor":                  "want FETCH_AND_ADD or CMP_AND_SWAP",
		"ib_atomic_lat -a":                  "-a is not for atomic",
		"send_bw localhost 2":               `unexpected argument "2"`,
		"send_bw localhost:1":               "give that with -p",
		"send_bw --loopback localhost":      "takes no HOST",
		"WRITE_BW --loopback":               `unknown test "WRITE_BW"; choose one of send_bw, write_bw`,
		"--loopback write_bw":               "name the test before its flags",
		"transfer -s 1G -n 1000":            "must take from 1 to",
		"transfer --loopback localhost":     "takes no HOST",
		"write_bandwidth":                   "unknown command",
	} {
		got := execute(t.Context(), strings.Fields("bench "+line)...)
		got.want(t, exitUsage, text)
	}
}

func TestBenchLoopbackNeedsARealDevice(t *testing.T) {
	got := execute(t.Context(), "bench", "send_bw", "--loopback", "-d", "nosuch0")
	if got.want(t, exitFailure); got.stdout != "" {
		t.Errorf("it printed results:\n%s", got.stdout)
	}
}

func TestBenchTakesWhatPerftestTakes(t *testing.T) {
	for _, line := range []string{
		"write_bw --report_gbit --iter=2000000000 --dur 4 --outp message_rate",
		"write_lat -q 1 -l 1 -t 8 -Q 1 -r 64 -I 1024 --report_gbits --output=latency --report-h",
		"read_lat -r 1 -o 0 -m 0 -w 90 --perform_warm_up --latency_gap 0",
		"send_bw --cpu_util --report-both --recv_post_list=1 -L 64 --use_old_post_send --retry_count 7 --ipv6-addr ::1",
		"send_bw --client -B 02:00:00:00:00:01 --vlan_pcp 3 --promisc",
	} {
		// Only a command line that was accepted gets as far as the device.
		args := strings.Fields("bench " + line + " --ib-d nosuch0")
		execute(t.Context(), args...).want(t, exitFailure, "no usable RDMA device")
	}
	execute(t.Context(), "bench", "send_bw", "--hel").want(t, 0, "Usage:")
}

// TestOurFlagsSpoilNoPrefix holds when flags are added that the C programs lack.
func TestOurFlagsSpoilNoPrefix(t *testing.T) {
	bench, _, err := newBenchCommand().Find([]string{"write_bw"})
	expect.OK(t, err)
	for cmd, ours := range map[*cobra.Command]string{
		bench:                "device json loopback report-histogram",
		newPingpongCommand(): "device gid-index srq timeout transport",
	} {
		theirs := slices.DeleteFunc(collect(cmd.Flags().VisitAll), func(flag *pflag.Flag) bool {
			return slices.Contains(strings.Fields(ours), flag.Name)
		})
		for _, flag := range theirs {
			for length := len(flag.Name); length > 0; length-- {
				prefix := flag.Name[:length]
				rival := func(other *pflag.Flag) bool { return other != flag && strings.HasPrefix(other.Name, prefix) }
				if length < len(flag.Name) && (slices.ContainsFunc(theirs, rival) || prefix == "h") {
					break
				}
				got := cmd.Flags().Lookup(prefix)
				if got == nil || got != flag && !slices.Contains(flag.Annotations[spellingOf], got.Name) {
					t.Errorf("%s: --%s does not stand for --%s", cmd.Name(), prefix, flag.Name)
				}
			}
		}
	}
}
