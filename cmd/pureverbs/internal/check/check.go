// Package check tests the RDMA fabric between all hosts of a job, and reports what is wrong with it.
//
// The ranks keep in step at a meeting over TCP, which works when RDMA does not. In each round every host
// tests its rails to one other host, with package pairtest. One rank, the reporter, collects the results.
// docs/wire.md has the protocol, and docs/check.md the report.
package check

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/pairtest"
	"github.com/pureverbs/pureverbs/internal/launcher"
	"github.com/pureverbs/pureverbs/uverbs"
)

// Config holds one rank's settings.
type Config struct {
	Job launcher.Job
	// Wait is how long the ranks wait for each other to start.
	Wait time.Duration
	// Settings count only on the reporter, which passes them on.
	Settings Settings
	Limits   Limits

	Host Host
	// Ports are those to test. If Chosen is set, the user has named them, and one that is unusable is a failure.
	Ports  []*pairtest.Port
	Chosen bool
	// Names has, by rank, what to call a host that never comes.
	Names map[int]string
	// Progress is told how far the check is, if it is a terminal or the job has a launcher.
	Progress io.Writer
}

// Settings say how the pairs are tested. Timeout and Duration are as in pairtest.Config.
type Settings struct {
	Timeout      time.Duration `json:"timeout_ns"`
	Duration     time.Duration `json:"duration_ns"`
	Quick        bool          `json:"quick"`
	TrafficClass uint8         `json:"traffic_class"`
	ServiceLevel uint8         `json:"service_level"`
	PKey         uint16        `json:"pkey"`
}

// The range of Settings.Timeout. Below it, a device's shortest wait for an acknowledgement no longer fits.
const (
	MinTimeout = time.Second
	MaxTimeout = time.Hour
)

func (s Settings) pairConfig(progress func(float64)) pairtest.Config {
	path := uverbs.Path{TrafficClass: s.TrafficClass, ServiceLevel: s.ServiceLevel, PKey: s.PKey}
	return pairtest.Config{Timeout: s.Timeout, Duration: s.Duration, Path: path, Progress: progress}
}

// Limits say which rails are too slow. A zero field sets no limit.
type Limits struct {
	MinGbps float64 `json:"min_gbps"`
	// MinPercent is of the median of the rails of the same kind.
	MinPercent int `json:"min_percent"`
	// MinSoftwarePercent takes its place for software devices, whose speed varies with the load of the processors.
	MinSoftwarePercent int `json:"min_software_percent"`
}

var (
	// ErrFailed means that the check has run to its end, and has found a failure.
	ErrFailed = errors.New("the check has failed")
	// ErrStuck means that this rank has stopped testing, because its device hangs. Closing the device may hang too.
	ErrStuck = errors.New("a call to the RDMA driver has not returned")
)

// Run does one rank's part. The reporter, which is the lowest rank that has come, gets the report, and the others nil.
// If the report has a failure, every rank also gets an ErrFailed. A check that is cut short gives its cause, and a report of the finished rounds.
func Run(ctx context.Context, config Config) (*Report, error) {
	start := time.Now()
	sayWaiting(config)
	m, err := join(ctx, config)
	if err != nil {
		return nil, err
	}
	defer m.close()
	report, err := m.check(ctx, start)
	if m.isStuck() {
		err = errors.Join(err, m.stuck[config.Job.Rank])
	}
	return report, err
}

func (m *member) check(ctx context.Context, start time.Time) (*Report, error) {
	var (
		report *Report
		own    verdict
	)
	outcome, err := m.runRounds(ctx)
	judge := func() {
		report = outcome.report(m.config)
		report.Seconds = time.Since(start).Seconds()
		own.Failures = len(report.Failures)
	}
	if err != nil {
		if outcome != nil && m.reports() {
			outcome.interruption = cmp.Or(context.Cause(ctx), err)
			judge()
		}
		return report, err
	}
	var verdicts []*verdict
	err = m.onReporter(ctx, judge)
	if err == nil {
		verdicts, err = exchange(ctx, m, own)
	}
	switch {
	case report != nil && !report.OK:
		return report, fmt.Errorf("%w; the report lists %s", ErrFailed, count(own.Failures, "failure"))
	case err != nil || report != nil:
		return report, err
	case verdicts[m.reporter].Failures > 0:
		return nil, fmt.Errorf("%w; the report of rank %d lists %s", ErrFailed, m.reporter, count(verdicts[m.reporter].Failures, "failure"))
	}
	return nil, nil
}

func count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}
