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
			remedy = "see its output; raise --wait if it only starts late"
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

func describeCounters(port Port) string {
	var texts []string
	for _, change := range port.RisenErrors {
		texts = append(texts, fmt.Sprintf("%s rose by %d (%s)", change.Name, change.Increase, change.Meaning))
	}
	return strings.Join(texts, "; ")
}
