// Package metrics offers the counters of pureverbs to Prometheus.
//
// It is a module of its own, so that programs without Prometheus do not depend on its client.
// They can read the same numbers from TotalStats in the packages qp, socket, group, transfer and s3rdma.
//
// Each metric is named pureverbs_PACKAGE_NAME, and is the sum over the whole process, including what has been closed.
// The only label is "cause", on errors, failed handshakes, rail failures and fallbacks. Its values are
// a small fixed set. A cause appears when it is first counted, except that "other" is always there,
// so that a sum over the causes exists from the start.
package metrics

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/s3rdma"
	"github.com/pureverbs/pureverbs/socket"
	"github.com/pureverbs/pureverbs/transfer"
)

// NewCollector returns a collector of all the process's counters. It reads them when it is
// scraped, and costs nothing in between. It opens no device, and so works on a host without RDMA.
func NewCollector() prometheus.Collector {
	return prometheus.CollectorFunc(func(out chan<- prometheus.Metric) {
		emitter{out, "qp"}.qp(qp.TotalStats())
		emitter{out, "socket"}.socket(socket.TotalStats())
		emitter{out, "group"}.group(group.TotalStats())
		emitter{out, "transfer"}.transfer(transfer.TotalStats())
		emitter{out, "s3rdma"}.s3rdma(s3rdma.TotalStats())
	})
}

// An emitter sends the metrics of one package. It must send each of them every
// time, because the collector describes itself by what it collects.
type emitter struct {
	out       chan<- prometheus.Metric
	subsystem string
}

func (e emitter) describe(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc(prometheus.BuildFQName("pureverbs", e.subsystem, name), help, labels, nil)
}

func (e emitter) gauge(name string, value int, help string) {
	e.out <- prometheus.MustNewConstMetric(e.describe(name, help), prometheus.GaugeValue, float64(value))
}

func (e emitter) counter(name string, value uint64, help string) {
	e.out <- prometheus.MustNewConstMetric(e.describe(name, help), prometheus.CounterValue, float64(value))
}

func (e emitter) seconds(name string, value time.Duration, help string) {
	e.out <- prometheus.MustNewConstMetric(e.describe(name, help), prometheus.CounterValue, value.Seconds())
}

func (e emitter) byCause(name string, counts map[string]uint64, help string) {
	const always = "other"
	desc := e.describe(name, help, "cause")
	e.out <- prometheus.MustNewConstMetric(desc, prometheus.CounterValue, float64(counts[always]), always)
	for cause, count := range counts {
		if cause != always {
			e.out <- prometheus.MustNewConstMetric(desc, prometheus.CounterValue, float64(count), cause)
		}
	}
}
