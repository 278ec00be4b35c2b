package perftest

import (
	"fmt"
	"testing"
)

func TestOutputPrintsOneFigureForEachSize(t *testing.T) {
	for _, c := range []struct {
		test   Test
		figure Figure
		want   func(Result) float64
	}{
		{Test{Verb: Write}, BandwidthFigure, func(r Result) float64 { return r.Bandwidth.Average }},
		{Test{Verb: Send}, MessageRateFigure, func(r Result) float64 { return r.Bandwidth.MessageRate }},
		{Test{Write, true}, LatencyFigure, func(r Result) float64 { return r.Latency.Average }},
	} {
		p := succeed(t, options(c.test, func(o *Options) { o.Figure, o.QPs, o.RxDepth, o.Size = c.figure, 1, 8, 64 }))
		for _, e := range []*end{&p.server, &p.client} {
			if got, want := e.table.String(), fmt.Sprintf("%.6f\n", c.want(e.report.Results[0])); got != want {
				t.Errorf("%v: the %s prints %q, want %q", c.test, e.role, got, want)
			}
		}
	}
}
