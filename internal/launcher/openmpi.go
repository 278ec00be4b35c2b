package launcher

import (
	"cmp"
	"fmt"
	"net/netip"
	"regexp"
	"strconv"
	"strings"

	"github.com/pureverbs/pureverbs/internal/fault"
)

// No documented variable of Open MPI names the host of a rank. The variables that are read here are those with which
// mpirun and its daemons, one on each host, find each other. mpirun counts as the first daemon, even on a host without ranks.

const (
	mpirunURI    = "OMPI_MCA_orte_hnp_uri"
	nameRankZero = "name the host of rank 0 with `mpirun -x MASTER_ADDR=HOST`"
)

// prrteNamespace is how Open MPI 5 names a job: by the program, host and process ID of mpirun, and a number.
var prrteNamespace = regexp.MustCompile(`^(?:prterun|prte|mpirun|mpiexec)-(.+)-[0-9]+@[0-9]+$`)

func describeOpenMPI(e environment, job *Job) error {
	if job.ID == "" {
		_, namespace, err := e.require("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")
		if err != nil {
			return err
		}
		// Before version 5, only 16 bits of the namespace differ between runs of mpirun, but its URI is unique.
		job.ID = "openmpi " + namespace + " " + e.get(mpirunURI)
	}
	if err := e.useMasterAddr(job); err != nil || job.Meeting != "" {
		return err
	}
	if e.get("OMPI_COMM_WORLD_LOCAL_SIZE") == strconv.Itoa(job.Size) {
		job.Meeting = loopback.String()
		return nil
	}
	job.advice = "if no rank runs on the host of mpirun, " + nameRankZero
	hosts, besideMpirun := addressesIn(e.get(mpirunURI)), e.get(mpirunURI) == e.get("OMPI_MCA_orte_local_daemon_uri")
	if match := prrteNamespace.FindStringSubmatch(e.get("PMIX_NAMESPACE")); match != nil {
		hosts, besideMpirun = match[1:], sameHost(match[1], cmp.Or(e.get("PMIX_HOSTNAME"), ownHostName()))
	}
	// mpirun puts rank 0 on its own host if it uses that at all, and otherwise on the first of the others.
	if other := cmp.Or(e.firstAllocatedHost(), e.firstDaemonHost()); other != "" {
		hosts = append(hosts, other)
	} else if local := e.get("OMPI_COMM_WORLD_LOCAL_RANK"); local != "" {
		// The first rank beside mpirun is the hub, even if a rank file has put rank 0 elsewhere.
		job.role = hubIf(besideMpirun && local == "0")
	}
	if len(hosts) == 0 {
		return fault.Invalid("neither %s nor PMIX_NAMESPACE names the host of mpirun, and MASTER_ADDR is not set; %s", mpirunURI, nameRankZero)
	}
	job.Meeting, job.otherHosts = hosts[0], hosts[1:]
	return nil
}

// firstAllocatedHost returns the first host of the Slurm allocation in which mpirun runs, or "".
func (e environment) firstAllocatedHost() string {
	host, _ := e.firstHost("SLURM_JOB_NODELIST", "SLURM_NODELIST") // there need be no allocation
	return host
}

var (
	// paddedNumbers is how Open MPI 4 abbreviates hosts: node[3:9-10] stands for node009 and node010.
	paddedNumbers = regexp.MustCompile(`\[([0-9]{1,2}):([0-9,-]+)\]`)
	digits        = regexp.MustCompile(`[0-9]+`)
)

// firstDaemonHost returns the host that follows mpirun's in Open MPI 4's list of daemons.
// It returns "" if every daemon has ranks, since mpirun then has some too.
func (e environment) firstDaemonHost() string {
	daemons, daemonsErr := e.number("OMPI_MCA_ess_base_num_procs")
	used, usedErr := e.number("OMPI_MCA_orte_num_nodes")
	if daemonsErr != nil || usedErr != nil || daemons <= used {
		return ""
	}
	list, _, _ := strings.Cut(e.get("OMPI_MCA_orte_node_regex"), "@")
	hosts, err := ExpandHostList(paddedNumbers.ReplaceAllStringFunc(list, func(bracket string) string {
		match := paddedNumbers.FindStringSubmatch(bracket)
		width, _ := strconv.Atoi(match[1]) // the pattern admits only numbers that fit
		return "[" + digits.ReplaceAllStringFunc(match[2], func(number string) string { return fmt.Sprintf("%0*s", width, number) }) + "]"
	}))
	if err != nil || len(hosts) < 2 {
		return ""
	}
	return hosts[1]
}

// addressesIn returns the addresses of a URI such as 615186432.0;tcp://10.0.0.1,10.1.0.1:47143;tcp6://[fd00::1]:33111.
func addressesIn(uri string) (addrs []string) {
	for part := range strings.SplitSeq(uri, ";") {
		_, list, found := strings.Cut(part, "://")
		end := strings.LastIndexByte(list, ':')
		if !found || end < 0 {
			continue
		}
		for text := range strings.SplitSeq(list[:end], ",") {
			if addr, err := netip.ParseAddr(strings.Trim(text, "[]")); err == nil {
				addrs = append(addrs, addr.String())
			}
		}
	}
	return addrs
}

// sameHost compares two names, of which either may lack its domain.
func sameHost(a, b string) bool {
	a, b = strings.ToLower(a)+".", strings.ToLower(b)+"."
	return strings.HasPrefix(a, b) || strings.HasPrefix(b, a)
}
