package launcher

import (
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/test/expect"
)

// variables returns a getenv for NAME=VALUE words, of which the last counts.
func variables(words string) func(string) string {
	values := map[string]string{}
	for word := range strings.SplitSeq(words, " ") {
		name, value, _ := strings.Cut(word, "=")
		values[name] = value
	}
	return func(name string) string { return values[name] }
}

const (
	slurm    = "SLURM_JOB_ID=7 SLURM_STEP_ID=2 SLURM_PROCID=1 SLURM_NTASKS=9 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NODELIST=n[03-04] SLURM_JOB_NODELIST=n[01-04] "
	torchrun = "TORCHELASTIC_RUN_ID=none RANK=2 WORLD_SIZE=3 MASTER_ADDR=t0 MASTER_PORT=29500 "
	mpirun   = "9.0;tcp://10.0.0.1,10.1.0.1:47143;tcp6://[fd00::1]:33111"
	openMPI4 = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=5 OMPI_COMM_WORLD_LOCAL_RANK=0 PMIX_NAMESPACE=10 " +
		"OMPI_MCA_orte_hnp_uri=" + mpirun + " OMPI_MCA_orte_local_daemon_uri=" + mpirun + " "
	openMPI5   = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=5 OMPI_COMM_WORLD_LOCAL_RANK=0 PMIX_NAMESPACE=prterun-gpu-1-4242@1 PMIX_HOSTNAME=gpu-1.site "
	mpich      = "PMI_RANK=1 PMI_SIZE=2 PMI_FD=6 MPI_LOCALNRANKS=1 "
	kubernetes = "JOB_COMPLETION_INDEX=11 WORLD_SIZE=12 HOSTNAME=train-2-11.workers.ns.svc.cluster.local "
)

func TestEachLauncherIsRead(t *testing.T) {
	for _, c := range []struct{ name, env, want string }{
		{"Slurm", slurm, "Slurm 1/4 [n03] false"},
		{"Slurm, with rank 1 first", slurm + "SLURM_NODEID=0 SLURM_LOCALID=0", "Slurm 1/4 [n03] true"},
		{"Slurm with PMI-2", slurm + "PMI_RANK=1 PMI_SIZE=4 PMI_FD=9", "Slurm 1/4 [n03] false"},
		{"Slurm, with a script that exports RANK", slurm + "RANK=1 WORLD_SIZE=4", "Slurm 1/4 [n03] false"},
		{"a batch script with one task", "SLURM_PROCID=0 SLURM_NTASKS=1", "Slurm 0/1 [] true"},
		{"torchrun", torchrun, "torchrun 2/3 [t0] false"},
		{"torchrun under srun", slurm + torchrun, "torchrun 2/3 [t0] false"},
		{"torchrun's variables from a file with CRLF", "RANK=0\r WORLD_SIZE=2\r MASTER_ADDR=[fd00::1]\r MASTER_PORT=1\r", "torchrun 0/2 [fd00::1] true"},
		{"Open MPI 4", openMPI4, "Open MPI 2/5 [10.0.0.1 10.1.0.1 fd00::1] true"},
		{"Open MPI 4 on another host", openMPI4 + "OMPI_COMM_WORLD_RANK=0 OMPI_MCA_orte_local_daemon_uri=9.1", "Open MPI 0/5 [10.0.0.1 10.1.0.1 fd00::1] false"},
		{"Open MPI 4 on a login host", openMPI4 + "OMPI_COMM_WORLD_RANK=0 OMPI_MCA_orte_local_daemon_uri=9.1 OMPI_MCA_ess_base_num_procs=4 OMPI_MCA_orte_num_nodes=3 " +
			"OMPI_MCA_orte_node_regex=login,node[3:9-10],node[3:11]x@0(4)", "Open MPI 0/5 [10.0.0.1 10.1.0.1 fd00::1 node009] true"},
		{"Open MPI on one host", openMPI5 + "OMPI_COMM_WORLD_LOCAL_SIZE=5", "Open MPI 2/5 [127.0.0.1] false"},
		{"Open MPI 5", openMPI5, "Open MPI 2/5 [gpu-1] true"},
		{"Open MPI 5 on another host", openMPI5 + "PMIX_HOSTNAME=gpu-10", "Open MPI 2/5 [gpu-1] false"},
		{"Open MPI in an allocation", slurm + openMPI5, "Open MPI 2/5 [gpu-1 n01] false"},
		{"Open MPI with MASTER_ADDR", openMPI4 + "MASTER_ADDR=m", "Open MPI 2/5 [m] false"},
		{"Kubernetes", kubernetes, "Kubernetes 11/12 [train-2-0.workers.ns.svc.cluster.local] false"},
		{"Kubernetes on the host's network", kubernetes + "HOSTNAME=node MASTER_ADDR=m", "Kubernetes 11/12 [m] false"},
	} {
		job, err := FromEnv(variables(c.env), Job{})
		if err == nil && job.locate != nil {
			err = job.locate(t.Context(), &job)
		}
		got := fmt.Sprintf("%s %d/%d %v %v", job.Launcher, job.Rank, job.Size, append([]string{job.Meeting}, job.otherHosts...), job.isHub())
		if err != nil || got != c.want {
			t.Errorf("%s gives %s, %v; want %s", c.name, got, err, c.want)
		}
	}
}

func TestJobsOnTheSameHostsHaveDifferentIDs(t *testing.T) {
	var seen []string
	for _, env := range []string{
		slurm, slurm + "SLURM_JOB_ID=8", slurm + "SLURM_STEP_ID=3", torchrun, torchrun + "MASTER_PORT=29501", torchrun + "TORCHELASTIC_RUN_ID=b",
		openMPI4, openMPI4 + "OMPI_MCA_orte_hnp_uri=9.0;tcp://10.0.0.1:47144", openMPI5, openMPI5 + "PMIX_NAMESPACE=prterun-gpu-1-4243@1",
		kubernetes, kubernetes + "HOSTNAME=other-11",
	} {
		job, err := FromEnv(variables(env), Job{})
		if err != nil || slices.Contains(seen, job.ID) {
			t.Errorf("%s gives the ID %q, %v", env, job.ID, err)
		}
		seen = append(seen, job.ID)
	}
}

func TestWhatIsWrongIsNamed(t *testing.T) {
	for env, complaint := range map[string]string{
		"":                      "no launcher",
		"RANK=1 SIZE=2":         "no launcher",
		slurm + "SLURM_PROCID=": "SLURM_PROCID is not set",
		slurm + "SLURM_STEP_NUM_TASKS= SLURM_NTASKS=":      "neither SLURM_STEP_NUM_TASKS nor SLURM_NTASKS is set",
		slurm + "SLURM_STEP_ID=":                           "start the program with srun",
		slurm + "SLURM_STEP_ID=4294967290":                 "not a step with tasks",
		slurm + "SLURM_JOB_ID=":                            "SLURM_JOB_ID",
		slurm + "SLURM_STEP_NODELIST= SLURM_JOB_NODELIST=": "SLURM_STEP_NODELIST",
		slurm + "SLURM_STEP_NODELIST=n[1":                  `SLURM_STEP_NODELIST is "n[1", which is not a list`,
		slurm + "SLURM_PROCID=4":                           "ranks 0 to 3",
		torchrun + "MASTER_ADDR=":                          "MASTER_ADDR is not set",
		torchrun + "MASTER_ADDR=tcp://t0":                  "MASTER_ADDR: the meeting point",
		torchrun + "MASTER_PORT=":                          "MASTER_PORT is not set",
		torchrun + "RANK=-1":                               `RANK is "-1"`,
		torchrun + "WORLD_SIZE=0":                          "between 1 and",
		torchrun + "WORLD_SIZE=2000000000":                 "between 1 and",
		"WORLD_SIZE=2 MASTER_ADDR=a":                       "RANK is not set",
		"RANK=0 MASTER_ADDR=a":                             "WORLD_SIZE is not set",
		openMPI4 + "OMPI_COMM_WORLD_SIZE=":                 "OMPI_COMM_WORLD_SIZE is not set",
		openMPI4 + "PMIX_NAMESPACE=":                       "PMIX_NAMESPACE",
		openMPI4 + "OMPI_MCA_orte_hnp_uri=":                "mpirun -x MASTER_ADDR",
		mpich + "PMI_FD=":                                  "PMI_FD is not set",
		slurm + mpich + "PMI_RANK=":                        "PMI_RANK is not set",
		kubernetes + "WORLD_SIZE=":                         "WORLD_SIZE is not set; set it in the pod's template",
		kubernetes + "HOSTNAME=node1":                      "MASTER_ADDR is not set",
	} {
		_, err := FromEnv(variables(env), Job{})
		expect.Error(t, err, fault.ErrInvalid, complaint)
	}
}

func TestGivenFieldsReplaceVariables(t *testing.T) {
	for _, env := range []string{"SLURM_PROCID=1", "OMPI_COMM_WORLD_RANK=1", "PMI_RANK=1", "TORCHELASTIC_RUN_ID=a RANK=1", "JOB_COMPLETION_INDEX=1"} {
		job, err := FromEnv(variables(env), Job{Size: 3, Meeting: "m:1", ID: "id"})
		if err != nil || job.Rank != 1 || job.Size != 3 || job.Meeting != "m:1" || job.ID != "id" || job.locate != nil {
			t.Errorf("%s gives %+v, %v", env, job, err)
		}
	}
}

func TestHostLists(t *testing.T) {
	for list, want := range map[string]string{
		"node[01-04,7]":         "node01 node02 node03 node04 node7",
		"a,b[8-10]-ib, c\r\n":   "a b8-ib b9-ib b10-ib c",
		"r[1-2]n[098-100]":      "r1n098 r1n099 r1n100 r2n098 r2n099 r2n100",
		"10.0.0.[1, 3] x.site.": "10.0.0.1 10.0.0.3 x.site.",
	} {
		if hosts, err := ExpandHostList(list); err != nil || strings.Join(hosts, " ") != want {
			t.Errorf("%q gives %v, %v", list, hosts, err)
		}
	}
	for list, complaint := range map[string]string{
		"": "not a list", "n[": "not a list", "n]1[": "not a list", "n[]": "not a list", "n[[1]]": "not a list", "n[a-b]": "not a list", "a/b": "not a list",
		"n[2-1]": "ends before", "n[0-999999999999]": "more than", "n[1-999]x[1-999]": "more than", strings.Repeat("n[1]", 1<<16): "not a list",
	} {
		_, err := ExpandHostList(list)
		expect.Text(t, err, complaint)
	}
}

func FuzzHostList(f *testing.F) {
	f.Add("node[01-04,7],r[1-2]n[3]\u2003\xff")
	f.Fuzz(func(t *testing.T, list string) {
		hosts, err := ExpandHostList(list)
		if err != nil {
			return
		}
		if again, err := ExpandHostList(strings.Join(hosts, ",")); !slices.Equal(again, hosts) {
			t.Errorf("%v reads again as %v, %v", hosts, again, err)
		}
	})
}

// The replies are those of MPICH 4.0.2's mpiexec, against which tests/e2e/launchers runs.
func TestConversationWithHydra(t *testing.T) {
	const start = "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0\ncmd=my_kvsname kvsname=kvs_1_0_6_a\ncmd=barrier_out\n"
	ask := func(replies string) (hydraAnswer, error) {
		return converse(struct {
			io.Reader
			io.Writer
		}{strings.NewReader(replies), io.Discard}, 1, "b")
	}
	if answer, err := ask(start + "cmd=get_result rc=0 msg=success value=a\ncmd=finalize_ack\n"); err != nil || answer != (hydraAnswer{"kvs_1_0_6_a", "a"}) {
		t.Errorf("the answer is %v, %v", answer, err)
	}
	_, err := ask(start + "cmd=get_result rc=-1 msg=key_not_found value=unknown\n")
	expect.Text(t, err, "key_not_found")
	_, err = ask(start)
	expect.Error(t, err, io.ErrUnexpectedEOF)
}

func TestMeetingPointAsPeopleTypeIt(t *testing.T) {
	for text, want := range map[string]string{
		" Node1\r": "Node1:0", "node1:7000": "node1:7000", "fd00::1": "[fd00::1]:0", "[fd00::1]": "[fd00::1]:0", "[fe80::1%eth0]:1": "[fe80::1%eth0]:1",
		"a:0": ":0", "a:": ":0", ":1": ":0", "0.0.0.0": ":0", "a b": ":0", "a:65536": ":0", "a,b": ":0",
	} {
		host, port, err := splitMeeting(text)
		if got := net.JoinHostPort(host, fmt.Sprint(port)); got != want || (err != nil) != (want == ":0") {
			t.Errorf("%q gives %s, %v", text, got, err)
		}
	}
}
