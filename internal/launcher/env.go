package launcher

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"

	"github.com/pureverbs/pureverbs/internal/fault"
)

// ErrNoLauncher means that no launcher has started this process.
var ErrNoLauncher = fault.Invalid("no launcher has started this process: none of SLURM_PROCID (srun), OMPI_COMM_WORLD_RANK (Open MPI), " +
	"PMI_RANK (MPICH), RANK with WORLD_SIZE (torchrun) and JOB_COMPLETION_INDEX (Kubernetes) is set")

// A launcher is the way in which one program describes a job.
type launcher struct {
	name    string
	started func(environment) bool
	rank    string
	sizes   []string // the first that is set counts
	// advice follows the name of a variable that is missing.
	advice string
	// describe fills in the Meeting and the ID of a job of several ranks, unless they are given.
	describe func(environment, *Job) error
}

const (
	passVariables = "pass the launcher's variables on, if a wrapper or a container stands in between"
	useSrun       = "start the program with srun, also inside sbatch or salloc"
	setTorch      = "start the program with torchrun, or set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT"
)

// launchers is in the order of nesting, innermost first: mpirun, for instance, inherits the variables of a Slurm allocation.
var launchers = []launcher{
	{"torchrun", anyOf("TORCHELASTIC_RUN_ID"), "RANK", []string{"WORLD_SIZE"}, setTorch, describeTorchrun},
	{"Open MPI", anyOf("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), "OMPI_COMM_WORLD_RANK", []string{"OMPI_COMM_WORLD_SIZE"}, passVariables, describeOpenMPI},
	{"MPICH", startedByHydra, "PMI_RANK", []string{"PMI_SIZE"}, passVariables + "; do not use mpiexec's -pmi-port", describeMPICH},
	{"Slurm", anyOf("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"), "SLURM_PROCID", []string{"SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"}, useSrun, describeSlurm},
	{"torchrun", imitatesTorchrun, "RANK", []string{"WORLD_SIZE"}, setTorch, describeTorchrun},
	{"Kubernetes", anyOf("JOB_COMPLETION_INDEX"), "JOB_COMPLETION_INDEX", []string{"WORLD_SIZE"},
		"set it in the pod's template to the Job's completions, which Kubernetes does not tell a pod", describeKubernetes},
}

func anyOf(names ...string) func(environment) bool {
	return func(e environment) bool { return e.first(names...) != "" }
}

// startedByHydra tells MPICH's mpiexec from `srun --mpi=pmi2`, which sets PMI_RANK too.
func startedByHydra(e environment) bool {
	return e.get("MPI_LOCALNRANKS") != "" || e.first("PMI_RANK", "PMI_SIZE") != "" && e.get("SLURM_PROCID") == ""
}

// imitatesTorchrun recognizes the programs and scripts that set torchrun's variables. RANK alone is too common a name to count.
func imitatesTorchrun(e environment) bool {
	if e.get("RANK") != "" {
		return e.first("WORLD_SIZE", "MASTER_ADDR") != ""
	}
	return e.get("WORLD_SIZE") != "" && e.get("MASTER_ADDR") != "" && e.get("JOB_COMPLETION_INDEX") == ""
}

// FromEnv returns the job that the launcher describes in the environment. getenv is usually os.Getenv.
// The Size, Meeting and ID of given, unless they are zero, replace the launcher's.
func FromEnv(getenv func(string) string, given Job) (Job, error) {
	for _, l := range launchers {
		e := environment{getenv, l.advice}
		if !l.started(e) {
			continue
		}
		job, err := l.read(e, given)
		if err != nil {
			return Job{}, fmt.Errorf("read the variables of %s: %w", l.name, err)
		}
		return job, nil
	}
	return Job{}, ErrNoLauncher
}

func (l launcher) read(e environment, given Job) (job Job, err error) {
	job = Job{Size: given.Size, Meeting: given.Meeting, ID: given.ID, Launcher: l.name}
	job.Rank, err = e.number(l.rank)
	if err == nil && job.Size == 0 {
		job.Size, err = e.number(l.sizes...)
	}
	if err == nil && job.Size > 1 && (job.Meeting == "" || job.ID == "") {
		err = l.describe(e, &job)
	}
	if err != nil {
		return job, err
	}
	return job, job.Check()
}

type environment struct {
	getenv func(string) string
	advice string
}

func (e environment) get(name string) string { return strings.TrimSpace(e.getenv(name)) }

// first returns the value of the first variable that is set.
func (e environment) first(names ...string) string {
	_, value, _ := e.require(names...)
	return value
}

// require returns the name and the value of the first variable that is set.
func (e environment) require(names ...string) (name, value string, err error) {
	for _, name := range names {
		if value := e.get(name); value != "" {
			return name, value, nil
		}
	}
	if len(names) > 1 {
		return "", "", fault.Invalid("neither %s is set; %s", strings.Join(names, " nor "), e.advice)
	}
	return "", "", fault.Invalid("%s is not set; %s", names[0], e.advice)
}

func (e environment) number(names ...string) (int, error) {
	name, value, err := e.require(names...)
	if err != nil {
		return 0, err
	}
	n, err := strconv.ParseUint(value, 10, 31)
	if err != nil {
		return 0, fault.Invalid("%s is %.40q, which is not a whole number from 0", name, value)
	}
	return int(n), nil
}

// useMasterAddr lets the user name the host of rank 0 with torchrun's variable, under launchers that may not know that host.
func (e environment) useMasterAddr(job *Job) error {
	if job.Meeting != "" || e.get("MASTER_ADDR") == "" {
		return nil
	}
	host, _, err := splitMeeting(e.get("MASTER_ADDR"))
	if err != nil {
		return fmt.Errorf("MASTER_ADDR: %w", err)
	}
	job.Meeting = host
	return nil
}

// describeTorchrun leaves MASTER_PORT alone, since torchrun's own store listens there, but no other running job can have
// that port on that host. TORCHELASTIC_RESTART_COUNT is not part of the ID, because each host counts only its own restarts.
func describeTorchrun(e environment, job *Job) error {
	if job.Meeting == "" {
		if _, _, err := e.require("MASTER_ADDR"); err != nil {
			return err
		}
	}
	if job.ID == "" {
		_, port, err := e.require("MASTER_PORT")
		if err != nil {
			return err
		}
		job.ID = "torchrun " + e.get("TORCHELASTIC_RUN_ID") + " " + port
	}
	return e.useMasterAddr(job)
}

// firstSpecialStep is the lowest of the IDs that Slurm keeps for steps without tasks, such as the shell of salloc.
const firstSpecialStep = 0xfffffff0

func describeSlurm(e environment, job *Job) error {
	// A batch script has SLURM_PROCID and SLURM_NTASKS too, and would wait for ever for the other ranks.
	_, step, err := e.require("SLURM_STEP_ID", "SLURM_STEPID")
	if err != nil {
		return err
	}
	if n, err := strconv.ParseUint(step, 10, 32); err != nil || n >= firstSpecialStep {
		return fault.Invalid("SLURM_STEP_ID is %.40q, which is not a step with tasks; %s", step, useSrun)
	}
	if job.ID == "" {
		_, id, err := e.require("SLURM_JOB_ID", "SLURM_JOBID")
		if err != nil {
			return err
		}
		job.ID = "slurm " + id + "." + step
	}
	if job.Meeting != "" {
		return nil
	}
	// With --distribution=arbitrary, the step's first host need not have rank 0.
	if node, local := e.get("SLURM_NODEID"), e.get("SLURM_LOCALID"); node != "" && local != "" {
		job.role = hubIf(node == "0" && local == "0")
	}
	job.Meeting, err = e.firstHost("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
	return err
}

func (e environment) firstHost(names ...string) (string, error) {
	name, list, err := e.require(names...)
	if err != nil {
		return "", err
	}
	hosts, err := ExpandHostList(list)
	if err != nil {
		return "", fault.Invalid("%s is %.80q, which %v", name, list, err)
	}
	return hosts[0], nil
}

func ownHostName() string {
	name, _ := os.Hostname() // the empty name matches no host
	return name
}

// describeMPICH asks mpiexec, whose variables name neither the job nor another host.
func describeMPICH(e environment, job *Job) error {
	if e.get("PMI_FD") == "" && job.ID != "" && e.get("MASTER_ADDR") != "" {
		return e.useMasterAddr(job)
	}
	fd, err := e.number("PMI_FD")
	if err != nil {
		return err
	}
	ownHost := cmp.Or(e.get("MPIR_CVAR_CH3_INTERFACE_HOSTNAME"), ownHostName())
	job.locate = func(ctx context.Context, job *Job) error {
		answer, err := askHydra(ctx, fd, job.Rank, ownHost)
		job.Meeting, job.ID = cmp.Or(job.Meeting, answer.host), cmp.Or(job.ID, "mpich "+answer.jobName)
		return err
	}
	return e.useMasterAddr(job)
}

// describeKubernetes relies on an indexed Job's pods being called JOB-INDEX.
func describeKubernetes(e environment, job *Job) error {
	if err := e.useMasterAddr(job); err != nil {
		return err
	}
	pod := cmp.Or(e.get("HOSTNAME"), ownHostName())
	label, _, _ := strings.Cut(pod, ".")
	name, indexed := strings.CutSuffix(label, "-"+strconv.Itoa(job.Rank))
	if job.Meeting != "" {
		// With hostNetwork the pod has the name of its node, which may also end in a number.
		job.ID = cmp.Or(job.ID, "kubernetes "+job.Meeting+" "+e.get("MASTER_PORT"))
		return nil
	}
	if !indexed {
		return fault.Invalid("MASTER_ADDR is not set, and HOSTNAME is %.80q, which does not end in -%d as that of an indexed Job's pod does; "+
			"set MASTER_ADDR to the address of the pod with index 0", pod, job.Rank)
	}
	job.ID = cmp.Or(job.ID, "kubernetes "+name)
	job.advice = "give the Job a headless Service and name that as the pods' subdomain, or set MASTER_ADDR to the address of the pod with index 0"
	job.locate = func(ctx context.Context, job *Job) error {
		job.Meeting = name + "-0" + domainOf(ctx, pod)
		return nil
	}
	return nil
}

// domainOf returns what follows the first label in a host's full name. For a pod with a subdomain, /etc/hosts has that name.
func domainOf(ctx context.Context, host string) string {
	if !strings.Contains(host, ".") {
		host, _ = net.DefaultResolver.LookupCNAME(ctx, host) // without a domain, the resolver's search list may still find the hub
	}
	host = strings.TrimSuffix(host, ".")
	if i := strings.IndexByte(host, '.'); i >= 0 {
		return host[i:]
	}
	return ""
}
