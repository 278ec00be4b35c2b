package main

import (
	"fmt"
	"runtime"
	"strings"
	"testing"
)

func TestVersion(t *testing.T) {
	got := execute(t.Context(), "version")
	got.want(t, 0, runtime.Version(), runtime.GOARCH)
	if flag := execute(t.Context(), "--version"); flag != got {
		t.Errorf("--version gives %+v, version %+v", flag, got)
	}
	want := fmt.Sprintf("{\n  \"format\": 1,\n  \"version\": %q,\n  \"go\": %q,\n  \"os\": %q,\n  \"arch\": %q\n}\n",
		strings.Fields(got.stdout)[1], runtime.Version(), runtime.GOOS, runtime.GOARCH)
	if asJSON := execute(t.Context(), "version", "--json"); asJSON != (outcome{stdout: want}) {
		t.Errorf("--json gives %+v, want %s", asJSON, want)
	}
}
