package main

import (
	"encoding"
	"fmt"
	"io"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/check"
	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/perftest"
	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/portcounters"
	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/railbench"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/uverbs"
)

const interfaceRecord = "testdata/interface.txt"

// jsonOutputs has what each subcommand gives to writeJSON.
var jsonOutputs = map[string]reflect.Type{
	"bench TEST":     reflect.TypeFor[perftest.Report](),
	"bench transfer": reflect.TypeFor[railbench.Report](),
	"check":          reflect.TypeFor[check.Report](),
	"counters":       reflect.TypeFor[portcounters.Report](),
	"demo":           reflect.TypeFor[demoReport](),
	"devices":        reflect.TypeFor[[]listedDevice](),
	"doctor":         reflect.TypeFor[reportJSON](),
	"topo":           reflect.TypeFor[topology](),
	"version":        reflect.TypeFor[build](),
}

func TestInterfaceIsAsRecorded(t *testing.T) {
	content, err := os.ReadFile(interfaceRecord)
	expect.OK(t, err)
	var recorded []string
	for line := range strings.Lines(string(content)) {
		if line = strings.TrimSpace(line); line != "" && line[0] != '#' {
			recorded = append(recorded, line)
		}
	}
	actual := append(describeCommand(t, newRoot(io.Discard, io.Discard)),
		fmt.Sprint("status failure ", exitFailure), fmt.Sprint("status usage ", exitUsage), fmt.Sprint("status signal+", exitSignal))
	if gone := without(recorded, actual); gone != "" {
		t.Errorf("scripts rely on these, so bring them back:\n%s", gone)
	}
	if added := without(actual, recorded); added != "" {
		t.Errorf("these are new; to promise them for ever, add them to %s:\n%s", interfaceRecord, added)
	}
}

func without(lines, others []string) string {
	return strings.Join(slices.DeleteFunc(slices.Clone(lines), func(line string) bool { return slices.Contains(others, line) }), "\n")
}

func describeCommand(t *testing.T, cmd *cobra.Command) (lines []string) {
	path := strings.TrimPrefix(cmd.CommandPath(), "pureverbs ")
	for _, name := range append([]string{cmd.Use}, cmd.Aliases...) {
		lines = append(lines, "command "+strings.TrimSuffix(path, cmd.Name())+name)
	}
	if strings.HasPrefix(path, "bench ") && path != "bench transfer" {
		path = "bench TEST" // one function gives all their flags
	}
	for _, flag := range collect(cmd.Flags().VisitAll) {
		if isMissing(flag) || strings.HasPrefix(path, "completion") {
			continue // it is only there to be refused, or is cobra's
		}
		line := "flag " + path + " --" + flag.Name
		if flag.Shorthand != "" {
			line += " -" + flag.Shorthand
		}
		if flag.NoOptDefVal == "" {
			line += strings.TrimSuffix(" VALUE="+flag.DefValue, "=")
		}
		if lines = append(lines, line); flag.Name != "json" {
			continue
		}
		if jsonOutputs[path] == nil {
			t.Fatalf("%s has --json, but no entry in jsonOutputs", path)
		}
		lines = append(lines, describeJSON(t, "json "+path+" $", jsonOutputs[path], "")...)
	}
	for _, child := range cmd.Commands() {
		for _, line := range describeCommand(t, child) {
			if !slices.Contains(lines, line) {
				lines = append(lines, line)
			}
		}
	}
	return lines
}

func collect[T any](visit func(func(T))) (all []T) {
	visit(func(item T) { all = append(all, item) })
	return all
}

var jsonKey = regexp.MustCompile(`^[a-z][a-z0-9]*(_[a-z0-9]+)*$`)

func describeJSON(t *testing.T, path string, typ reflect.Type, options string) (lines []string) {
	if typ.Kind() == reflect.Pointer {
		typ = typ.Elem()
	}
	kind := "number"
	switch {
	case typ.Kind() == reflect.String || strings.Contains(options, "string") || typ.Implements(reflect.TypeFor[encoding.TextMarshaler]()):
		kind = "string"
	case typ.Kind() == reflect.Bool:
		kind = "boolean"
	case typ.Kind() == reflect.Slice:
		kind, lines = "array", describeJSON(t, path+"[]", typ.Elem(), "")
	case typ.Kind() == reflect.Map:
		kind, lines = "object", describeJSON(t, path+".*", typ.Elem(), "")
	case typ.Kind() == reflect.Struct:
		kind = "object"
		for _, field := range reflect.VisibleFields(typ) {
			key, options, _ := strings.Cut(field.Tag.Get("json"), ",")
			if field.Anonymous {
				continue
			}
			if len(field.Index) > 1 {
				options += ",omitempty" // behind an embedded pointer
			}
			if !jsonKey.MatchString(key) {
				t.Errorf("%s.%s has the key %q, which is not in snake case", typ, field.Name, key)
			}
			lines = append(lines, describeJSON(t, path+"."+key, field.Type, options)...)
		}
	}
	if strings.Contains(options, "omit") {
		kind += " optional"
	}
	return append([]string{path + " " + kind}, lines...)
}

func TestEveryLimitAndFeatureIsListed(t *testing.T) {
	checkListed(t, listLimits)
	checkListed(t, listFeatures)
}

// checkListed sets each field of a From in turn, and wants it alone in the To.
func checkListed[From uverbs.DeviceAttr | uverbs.Features, To any](t *testing.T, list func(From) *To) {
	for field := range reflect.TypeFor[From]().Fields() {
		if !field.IsExported() {
			continue
		}
		var from From
		value := reflect.ValueOf(true)
		if field.Type.Kind() != reflect.Bool {
			value = reflect.ValueOf(7).Convert(field.Type)
		}
		reflect.ValueOf(&from).Elem().FieldByIndex(field.Index).Set(value)
		var set []string
		for listed, got := range reflect.ValueOf(*list(from)).Fields() {
			if got.Equal(value) {
				set = append(set, listed.Name)
			}
		}
		if !slices.Equal(set, []string{field.Name}) {
			t.Errorf("%s is listed as %v", field.Name, set)
		}
	}
}
