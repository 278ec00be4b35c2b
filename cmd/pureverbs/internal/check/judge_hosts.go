package check

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/pairtest"
)

// addHosts lists every rank, and adds a failure for each that could not do its part.
func (r *Report) addHosts(o *outcome, names map[int]string) {
	identities := map[string]bool{}
	for rank, intro := range o.introductions {
		var host Host
		if o.hosts[rank] != nil {
			host = *o.hosts[rank]
		}
		host.Rank, host.Name = rank, cmp.Or(host.Name, names[rank], fmt.Sprint("rank ", rank))
		if risen := o.counters[rank]; risen != nil {
			for i := range host.Ports {
				host.Ports[i].RisenErrors = (*risen)[host.Ports[i].Name]
			}
		}
		var detail, remedy string
		switch {
		case intro == nil:
			host.State, detail = StateAbsent, fmt.Sprint(o.absent[rank])
			remedy = "see its output; give it the same members as rank 0, and a rank of its own; raise --wait if it only starts late"
		case intro.Version != wireVersion:
			host.State, detail = StateVersion, fmt.Sprintf("it speaks version %d of the protocol, and the others %d", intro.Version, wireVersion)
			remedy = "run the same pureverbs on every host"
		case o.absent[rank] != nil:
			host.State, detail = StateGone, fmt.Sprintf("its remaining rails were not tested: %v", o.absent[rank])
			remedy = "see whether the host is up, and its output and kernel log; raise --timeout if it is only overloaded"
		case identities[intro.Identity]:
			host.State = StateDuplicate
		case !intro.Usable:
			host.State, detail, remedy = StateNoDevice, portErrors(host.Ports), "run `pureverbs doctor` on that host"
		default:
			host.State = StateTested
		}
		if intro != nil {
			identities[intro.Identity] = true
		}
		r.Hosts = append(r.Hosts, host)
		if remedy != "" {
			r.Failures = append(r.Failures, Finding{Cause: pairtest.Cause(host.State), Suspect: new(r.end(rank, "")), Detail: detail, Remedy: remedy})
		}
	}
}

func portErrors(ports []Port) string {
	var texts []string
	for _, port := range ports {
		texts = append(texts, strings.TrimPrefix(port.Name+": "+port.Error, ": "))
	}
	return strings.Join(texts, "; ")
}

// judgePorts reports what no rail's result shows: ports that are unusable or missing, and the counters that rose.
func (r *Report) judgePorts() {
	blamed, owners, tested := map[End]bool{}, map[string]int{}, 0
	for _, f := range r.Failures {
		if f.Suspect != nil {
			blamed[*f.Suspect] = true
		}
	}
	for _, host := range r.Hosts {
		if host.State != StateTested {
			continue
		}
		tested++
		for _, port := range host.Ports {
			owners[port.Name]++
			end := r.end(host.Rank, port.Name)
			if unusable := (Finding{Cause: pairtest.CauseDown, Suspect: &end, Detail: port.Error}); port.Error != "" && !blamed[end] {
				if host.Chosen {
					unusable.Remedy = "run `pureverbs doctor` on that host"
					r.Failures = append(r.Failures, unusable)
				} else {
					r.Warnings = append(r.Warnings, unusable)
				}
			}
			if len(port.RisenErrors) > 0 {
				r.Warnings = append(r.Warnings, Finding{Cause: causeCounters, Suspect: &end, Detail: describeCounters(port)})
			}
		}
	}
	usual := slices.DeleteFunc(slices.Sorted(maps.Keys(owners)), func(name string) bool { return 2*owners[name] <= tested })
	for _, host := range r.Hosts {
		if host.State != StateTested || host.Chosen || len(host.Ports) >= len(usual) {
			continue
		}
		missing := slices.DeleteFunc(slices.Clone(usual), func(name string) bool {
			return slices.ContainsFunc(host.Ports, func(p Port) bool { return p.Name == name })
		})
		r.Warnings = append(r.Warnings, Finding{
			Cause: causeMissing, Suspect: new(r.end(host.Rank, "")), Detail: fmt.Sprintf("it lacks %s, which most hosts have", strings.Join(missing, ", ")),
			Remedy: "see `pureverbs devices` and the kernel log on that host",
		})
	}
}

// judgeUntestedPorts warns of each working port that is in no rail, which would otherwise seem to have passed.
func (r *Report) judgeUntestedPorts() {
	tested, hasRail := map[End]bool{}, make([]bool, len(r.Hosts))
	for i := range r.Rails {
		for _, end := range []End{r.Rails[i].A, r.Rails[i].B} {
			tested[end], hasRail[end.Rank] = true, true
		}
	}
	for _, host := range r.Hosts {
		for _, port := range host.Ports {
			// A host without any rail is a duplicate, or a failure explains it.
			if end := r.end(host.Rank, port.Name); host.State == StateTested && hasRail[host.Rank] && port.Error == "" && !tested[end] {
				r.Warnings = append(r.Warnings, Finding{
					Cause: causeUntested, Suspect: &end, Detail: "the port works, but none of the host's partners has offered a port on its network",
					Remedy: "compare `pureverbs devices` and -d on the hosts",
				})
			}
		}
	}
}

// minCPUs is the fewest that surely are on two cores. srun gives a task one core unless it is told otherwise.
const minCPUs = 3

// judgeProcessors warns once if the threads of a host with a card have taken turns, so that they could not race.
func (r *Report) judgeProcessors() {
	confined := slices.DeleteFunc(slices.Clone(r.Hosts), func(h Host) bool {
		return h.State != StateTested || h.CPUs == 0 || h.CPUs >= minCPUs || !slices.ContainsFunc(h.Ports, func(p Port) bool { return !p.isSoftware() })
	})
	if len(confined) > 0 {
		r.Warnings = append(r.Warnings, Finding{
			Cause: causeProcessors,
			Detail: fmt.Sprintf(`the test "many threads" proves little on %s with fewer than %d CPUs for the check; %s has %d`,
				count(len(confined), "host"), minCPUs, confined[0].Name, confined[0].CPUs),
			Remedy: "give each rank more, as with `srun --cpus-per-task 16` or `mpirun --bind-to none`",
		})
	}
}

func describeCounters(port Port) string {
	var texts []string
	for _, change := range port.RisenErrors {
		texts = append(texts, fmt.Sprintf("%s rose by %d (%s)", change.Name, change.Increase, change.Meaning))
	}
	return strings.Join(texts, "; ")
}
