package metrics

import (
	"fmt"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/pureverbs/pureverbs/internal/test/expect"
)

// mapping sets each field of a package's Stats in turn, and returns a line for the one series that shows it.
func mapping[Stats any](t *testing.T, subsystem string, emit func(emitter, Stats)) (lines []string) {
	for field := range reflect.TypeFor[Stats]().Fields() {
		if !field.IsExported() {
			continue
		}
		var stats Stats
		switch value := reflect.ValueOf(&stats).Elem().FieldByIndex(field.Index); field.Type {
		case reflect.TypeFor[map[string]uint64]():
			value.Set(reflect.ValueOf(map[string]uint64{"timeout": 7}))
		case reflect.TypeFor[time.Duration]():
			value.SetInt(int64(7 * time.Second))
		default:
			value.Set(reflect.ValueOf(7).Convert(field.Type))
		}
		registry := prometheus.NewPedanticRegistry()
		registry.MustRegister(prometheus.CollectorFunc(func(out chan<- prometheus.Metric) { emit(emitter{out, subsystem}, stats) }))
		families, err := registry.Gather()
		expect.OK(t, err)
		var shown []string
		for _, family := range families {
			for _, series := range family.GetMetric() {
				if value := series.GetCounter().GetValue() + series.GetGauge().GetValue(); value == 7 {
					shown = append(shown, fmt.Sprintf("%s.%s %s %v", subsystem, field.Name, family.GetName(), family.GetType()))
				}
			}
		}
		if len(shown) != 1 {
			t.Errorf("%s.Stats.%s shows in %q, want one series", subsystem, field.Name, shown)
		}
		lines = append(lines, shown...)
	}
	return lines
}

func TestNamesAreAsRecorded(t *testing.T) {
	const record = "testdata/names.txt"
	got := slices.Concat(mapping(t, "qp", emitter.qp), mapping(t, "socket", emitter.socket), mapping(t, "group", emitter.group),
		mapping(t, "transfer", emitter.transfer), mapping(t, "s3rdma", emitter.s3rdma))
	content, err := os.ReadFile(record)
	expect.OK(t, err)
	recorded := strings.FieldsFunc(string(content), func(r rune) bool { return r == '\r' || r == '\n' })
	for _, line := range recorded {
		if !slices.Contains(got, line) {
			t.Errorf("dashboards rely on this, so bring it back: %s", line)
		}
	}
	for _, line := range got {
		if !slices.Contains(recorded, line) {
			t.Errorf("this is new; to promise it for ever, add it to %s: %s", record, line)
		}
	}
}
