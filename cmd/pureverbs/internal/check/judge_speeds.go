package check

import (
	"fmt"
	"slices"
	"strconv"
)

// latencyFactor is how many times the median a latency must be for a warning. Paths through more switches stay below it.
const latencyFactor = 4

// minMedianRails is the fewest rails whose median can fail one of them. With fewer, a rail far below it is a warning.
const minMedianRails = 3

// A kind is a set of rails that should be equally fast.
type kind struct {
	driver, linkLayer string
	// gbps is the link speed that most hosts have on a port of that name. A port's own speed would excuse a link that has trained down.
	gbps     float64
	loopback bool
}

// remedy is for a slow rail of this kind between two ports.
func (k kind) remedy(a, b Port) string {
	const onThePath = "look for other traffic or a rate limit on the path, for errors in the counters, and "
	switch gbps := min(a.Gbps, b.Gbps); {
	case gbps < k.gbps:
		return fmt.Sprintf("a link runs at %v Gb/s, and on most hosts at %v; reseat or replace its cable, and check the speed of its switch port", gbps, k.gbps)
	case a.isSoftware():
		return onThePath + "for busy processors, which do the work of a software device"
	}
	return onThePath + "with `lspci -vv` for a card on too few PCIe lanes"
}

// median returns the upper one, so that of two rails the slower stands out. It sorts values.
func median(values []float64) float64 {
	slices.Sort(values)
	return values[len(values)/2]
}

// judgeSpeeds fails the rails that are below a limit, and warns of a high latency.
func (r *Report) judgeSpeeds() {
	ports, linkSpeeds := map[End]Port{}, map[string][]float64{}
	for _, host := range r.Hosts {
		for _, port := range host.Ports {
			ports[r.end(host.Rank, port.Name)] = port
			if port.Error == "" {
				linkSpeeds[port.Name] = append(linkSpeeds[port.Name], port.Gbps)
			}
		}
	}
	usualSpeed := map[string]float64{}
	for name, speeds := range linkSpeeds {
		usualSpeed[name] = median(speeds)
	}
	kinds := map[kind][]*Rail{}
	var order []kind
	for i := range r.Rails {
		rail := &r.Rails[i]
		k := kind{ports[rail.A].Driver, ports[rail.A].LinkLayer, min(usualSpeed[rail.A.Port], usualSpeed[rail.B.Port]), rail.A == rail.B}
		if rail.GbpsAToB > 0 && rail.GbpsBToA > 0 {
			if kinds[k] == nil {
				order = append(order, k)
			}
			kinds[k] = append(kinds[k], rail)
		}
	}
	for _, k := range order {
		var bandwidths, latencies []float64
		for _, rail := range kinds[k] {
			bandwidths, latencies = append(bandwidths, rail.GbpsAToB, rail.GbpsBToA), append(latencies, -rail.Latency)
		}
		usualGbps, usualLatency := median(bandwidths), -median(latencies)
		for _, rail := range kinds[k] {
			minPercent := r.Limits.MinPercent
			if ports[rail.A].isSoftware() || ports[rail.B].isSoftware() {
				minPercent = r.Limits.MinSoftwarePercent
			}
			r.judgeBandwidth(rail, usualGbps, minPercent, len(kinds[k]), k.remedy(ports[rail.A], ports[rail.B]))
			if usualLatency > 0 && rail.Latency > latencyFactor*usualLatency && len(rail.Failures) == 0 {
				r.Warnings = append(r.Warnings, Finding{
					Cause: causeLatency, Pairs: []Pair{rail.pair()}, Detail: fmt.Sprintf("the latency is %s µs, and the median %s", figure(rail.Latency), figure(usualLatency)),
					Remedy: "look for other traffic on the path, and for busy or sleeping processors on the hosts",
				})
			}
		}
	}
}

func (r *Report) judgeBandwidth(rail *Rail, usualGbps float64, minPercent, rails int, remedy string) {
	from, to, gbps := rail.A, rail.B, rail.GbpsAToB
	if rail.GbpsBToA < gbps {
		from, to, gbps = to, from, rail.GbpsBToA
	}
	detail := fmt.Sprintf("%v sends %s Gb/s to %v, ", from, figure(gbps), to)
	percent := 100 * gbps / usualGbps
	comparison := fmt.Sprintf("which is %.0f%% of the median of %s", percent, figure(usualGbps))
	switch standsOut := percent < float64(minPercent); {
	case standsOut && rails >= minMedianRails:
		detail += comparison
	case gbps < r.Limits.MinGbps:
		detail += fmt.Sprintf("and --min-gbps is %v", r.Limits.MinGbps)
	case standsOut:
		r.Warnings = append(r.Warnings, Finding{Cause: causeSlow, Pairs: []Pair{rail.pair()}, Detail: detail + comparison, Remedy: remedy})
		return
	default:
		return
	}
	rail.Failures = append(rail.Failures, RailFailure{"bandwidth", causeSlow, detail, remedy, from})
	rail.Passed = slices.DeleteFunc(slices.Clone(rail.Passed), func(test string) bool { return test == "bandwidth" })
}

// figure writes a measurement with three significant digits, or as a whole number if it has more.
func figure(value float64) string {
	decimals := 0
	for scaled := value; scaled > 0 && scaled < 99.95 && decimals < 6; scaled *= 10 {
		decimals++
	}
	return strconv.FormatFloat(value, 'f', decimals, 64)
}
