//go:build kernel && cluster

package cluster

import (
	"bufio"
	"errors"
	"flag"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/internal/test/testgroup"
	"github.com/pureverbs/pureverbs/tests/internal/layers"
	"github.com/pureverbs/pureverbs/tests/internal/process"
	"github.com/pureverbs/pureverbs/uverbs"
)

var withSlurm = flag.Bool("slurm", false, "run a Slurm cluster, for which the host needs Debian's slurmctld, slurmd, slurm-client and munge")

// joinJob runs this host's members of a job that has no list of addresses, and checks the device that each takes.
func joinJob(t *testing.T, c *testbed.Cluster, perHost int, template group.Config, wantDevice string) {
	var configs []group.Config
	for local := range perHost {
		template.Rank, template.Size, template.Job = local*c.Size+c.Rank, perHost*c.Size, t.Name()
		configs = append(configs, template)
	}
	ctx := testbed.Context(t)
	testgroup.Each(t, configs, func(config group.Config) error {
		device, err := layers.Member(ctx, config)
		if err == nil && device != wantDevice {
			err = fmt.Errorf("member %d has taken %s, want %s", config.Rank, device, wantDevice)
		}
		return err
	})
}

// The second member of each host would take its turn on rail 1, which does not reach rail 0.
func TestJobSharesHostsAndARail(t *testing.T) {
	c := testbed.JoinCluster(t)
	takeDebianName(t, c)
	joinJob(t, c, 2, group.Config{Meeting: debianName(0)}, "rxe0")
}

func TestJobFollowsAMemberWithOneDevice(t *testing.T) {
	c := testbed.JoinCluster(t)
	config := group.Config{Meeting: c.Name(0)}
	if c.Rank == c.Size-1 {
		device, err := uverbs.Open("rxe1")
		expect.OK(t, err)
		defer device.Close()
		config.Device = device
	}
	joinJob(t, c, 1, config, "rxe1")
}

func TestJobAvoidsARailThatLosesEveryPacket(t *testing.T) {
	c := testbed.JoinCluster(t)
	if c.Rank == c.Size-1 {
		testbed.Configure(t, "tc qdisc add dev rail0 root netem loss 100%", "tc qdisc del dev rail0 root")
	}
	c.Barrier("cut")
	joinJob(t, c, 1, group.Config{Meeting: c.Name(0)}, "rxe1")
	c.Barrier("joined")
}

// The names and the hosts file are those that Kubernetes gives the pods of an indexed Job with a subdomain.
func TestJobWithTheVariablesOfKubernetes(t *testing.T) {
	c := testbed.JoinCluster(t)
	hosts, err := os.ReadFile("/etc/hosts")
	expect.OK(t, err)
	t.Cleanup(func() { expect.OK(t, os.WriteFile("/etc/hosts", hosts, 0o644)) })
	pods := fmt.Appendf(nil, "%v train-%d.workers.ns.svc.cluster.local train-%[2]d\n%v train-0.workers.ns.svc.cluster.local\n", c.Addr(c.Rank), c.Rank, c.Addr(0))
	expect.OK(t, os.WriteFile("/etc/hosts", append(pods, hosts...), 0o644))
	p := process.Start(t, fmt.Sprintf("env -u RANK JOB_COMPLETION_INDEX=%d HOSTNAME=train-%[1]d WORLD_SIZE=%d counter -below 1000", c.Rank, c.Size))
	if output := p.Wait(0); c.Rank == 0 && output != primesBelow1000 {
		t.Errorf("rank 0 prints %q", output)
	}
}

const primesBelow1000 = "168 primes below 1000\n"

// fewFiles goes before a launcher. A launcher may close every possible descriptor before
// it starts a program, and a guest's limit is a million.
const fewFiles = "prlimit --nofile=1024 "

// serveShell stands in for sshd, which guests lack. It returns a program that launchers can call in place of ssh.
func serveShell(t *testing.T, c *testbed.Cluster) (ssh string) {
	const port = "5140"
	listener, err := net.Listen("tcp", net.JoinHostPort(c.Addr(c.Rank).String(), port))
	expect.OK(t, err)
	var serving sync.WaitGroup
	t.Cleanup(func() {
		expect.OK(t, listener.Close())
		serving.Wait()
	})
	serving.Go(func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			serving.Go(func() {
				defer conn.Close()
				line, _ := bufio.NewReader(conn).ReadString('\n')
				cmd := exec.CommandContext(t.Context(), "sh", "-c", fewFiles+"sh -c \"$0\"", line)
				cmd.Stdout, cmd.Stderr = conn, conn
				_ = cmd.Run() // the launcher reports what went wrong
			})
		}
	})
	// The path must be the same on all hosts, because Open MPI's daemons look for the program too.
	ssh = filepath.Join(os.TempDir(), "remote-shell")
	t.Cleanup(func() { expect.OK(t, os.Remove(ssh)) })
	script := "#!/bin/bash\nwhile [[ $1 == -* ]]; do shift; done\nexec 3<>/dev/tcp/$1/" + port + "\nshift\necho \"$*\" >&3\nexec cat <&3\n"
	expect.OK(t, os.WriteFile(ssh, []byte(script), 0o700))
	c.Barrier("serving")
	return ssh
}

// castDirectory has rank 0, which runs on the host first, send a directory. Its path is the same on all hosts, and its storage is not.
func castDirectory(t *testing.T, c *testbed.Cluster, first int, launch string) {
	const size, seed = 100_000, 5
	dir := filepath.Join(os.TempDir(), t.Name())
	t.Cleanup(func() { expect.OK(t, os.RemoveAll(dir)) })
	file := filepath.Join(dir, "sub", "file")
	if c.Rank == first {
		expect.OK(t, errors.Join(os.MkdirAll(filepath.Dir(file), 0o700), os.WriteFile(file, testbed.Pattern(size, seed), 0o600)))
	}
	c.Barrier("written")
	if c.Rank == 0 {
		process.Start(t, launch+" pureverbs cast "+dir).Wait(0)
	}
	c.Barrier("cast")
	content, err := os.ReadFile(file)
	if err != nil || len(content) != size {
		t.Fatalf("the copy has %d bytes: %v", len(content), err)
	}
	testbed.Check(t, content, seed)
}

// hostList names each host with a suffix, the last host first.
func hostList(c *testbed.Cluster, suffix string) string {
	var hosts []string
	for rank := c.Size - 1; rank >= 0; rank-- {
		hosts = append(hosts, c.Name(rank)+suffix)
	}
	return strings.Join(hosts, ",")
}

func openMPI(t *testing.T, c *testbed.Cluster) string {
	return fewFiles + "mpirun.openmpi --allow-run-as-root --bind-to none --mca oob_tcp_if_include mgmt --mca plm_rsh_no_tree_spawn 1 --mca plm_rsh_agent " + serveShell(t, c)
}

func TestLaunchedByOpenMPI(t *testing.T) {
	c := testbed.JoinCluster(t)
	mpirun := openMPI(t, c)
	if c.Rank == 0 {
		process.Start(t, fmt.Sprintf("%s -H %s -n %d counter -below 1000", mpirun, hostList(c, ":2")+" --map-by node", c.Size+1)).Wait(0, primesBelow1000)
	}
	c.Barrier("counted")
}

func TestOpenMPIOnAHostWithoutRanks(t *testing.T) {
	c := testbed.JoinCluster(t)
	if c.Size < 3 {
		t.Skip("it needs three hosts")
	}
	mpirun := fmt.Sprintf("%s -H %s,%s -n 2", openMPI(t, c), c.Name(c.Size-1), c.Name(1))
	if c.Rank == 0 {
		process.Start(t, mpirun+" halo -steps 2").Wait(0, "checksum")
		process.Start(t, mpirun+" -x MASTER_ADDR="+c.Name(c.Size-1)+" halo -steps 2").Wait(0, "checksum")
	}
	c.Barrier("run")
}

// Rank 0 does not run on the host of mpiexec.
func TestLaunchedByMPICH(t *testing.T) {
	c := testbed.JoinCluster(t)
	castDirectory(t, c, c.Size-1, fewFiles+fmt.Sprintf("mpiexec.hydra -launcher rsh -launcher-exec %s -hosts %s -n %d", serveShell(t, c), hostList(c, ""), c.Size+1))
}

func TestLaunchedBySlurm(t *testing.T) {
	if !*withSlurm {
		t.Skip("it needs -slurm")
	}
	c := testbed.JoinCluster(t)
	dir := filepath.Join(os.TempDir(), "slurm")
	nodes := fmt.Sprintf("node[0-%d]", c.Size-1)
	settings := strings.NewReplacer("DIR", dir, "NODES", nodes, ";", "\n").Replace(
		"ClusterName=guests;SlurmctldHost=node0;SlurmUser=root;AuthInfo=socket=DIR/munge;StateSaveLocation=DIR/state;SlurmdSpoolDir=DIR/spool;" +
			"SlurmctldPidFile=DIR/slurmctld.pid;SlurmdPidFile=DIR/slurmd.pid;ProctrackType=proctrack/pgid;MpiDefault=none;MailProg=/bin/true;" +
			"SelectType=select/cons_tres;SelectTypeParameters=CR_CPU;SlurmdParameters=config_overrides;MessageTimeout=60;ReturnToService=2;" +
			"NodeName=NODES CPUs=4;PartitionName=all Nodes=NODES Default=YES;")
	expect.OK(t, errors.Join(os.Mkdir(dir, 0o755), os.WriteFile(dir+"/slurm.conf", []byte(settings), 0o644), os.WriteFile(dir+"/key", testbed.Pattern(128, 1), 0o600),
		os.WriteFile(dir+"/cgroup.conf", []byte("CgroupPlugin=cgroup/v1\n"), 0o644)))
	t.Setenv("SLURM_CONF", dir+"/slurm.conf")
	munge := process.Start(t, strings.ReplaceAll("/usr/sbin/munged -F -f --key-file DIR/key --socket DIR/munge --pid-file DIR/munge.pid --seed-file DIR/seed", "DIR", dir))
	munge.AwaitText("work thread")
	if c.Rank == 0 {
		process.Start(t, fewFiles+"/usr/sbin/slurmctld -D").AwaitText("Running as primary controller")
	}
	c.Barrier("controller")
	process.Start(t, fewFiles+"/usr/sbin/slurmd -D").AwaitText("started on")
	srun := fewFiles + fmt.Sprintf("srun -N %d -n %d", c.Size, c.Size+1)
	castDirectory(t, c, 0, srun)
	if c.Rank == 0 {
		// Two jobs share the hosts, one of them with the variables of PMI-2 besides Slurm's.
		counter, halo := process.Start(t, srun+" --mpi=pmi2 counter -below 1000"), process.Start(t, srun+" halo -steps 2")
		counter.Wait(0, primesBelow1000)
		halo.Wait(0, "checksum")
		expect.OK(t, os.WriteFile(dir+"/order", []byte("node1\nnode0\nnode1\n"), 0o644))
		process.Start(t, fewFiles+"env SLURM_HOSTFILE="+dir+"/order srun -n 3 --distribution=arbitrary counter -below 1000").Wait(0, primesBelow1000)
		process.Start(t, fewFiles+"sbatch --wait -n 2 -o "+dir+"/output --wrap counter").Wait(1)
		if output, err := os.ReadFile(dir + "/output"); !strings.Contains(string(output), "start the program with srun") {
			t.Errorf("without srun, a batch script prints %q, %v", output, err)
		}
	}
	c.Barrier("done")
}
