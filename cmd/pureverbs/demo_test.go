package main

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestDemoSaysWhereItRuns(t *testing.T) {
	texts := []string{"Device: in-process", "To get a real one: "}
	if device, err := uverbs.Open(""); err == nil {
		texts = []string{"Device: " + device.Name()}
		defer device.Close()
	}
	execute(t.Context(), "demo").want(t, 0, append(texts, "compare-swap", "every byte checked")...)
}

func TestDemoNeverFallsBackFromANamedDevice(t *testing.T) {
	got := execute(t.Context(), "demo", "-d", "nosuch0")
	got.want(t, exitFailure, uverbs.ErrNoDevice.Error())
	if strings.Contains(got.stdout, "Device:") {
		t.Errorf("it ran on another device:\n%s", got.stdout)
	}
}

func TestDemoJSON(t *testing.T) {
	got := execute(t.Context(), "demo", "--json")
	got.want(t, 0, "\"operations\": [\n    {\n      \"operation\": \"send\",\n      \"bytes\": ")
	report := decodeOutput[demoReport](t, got)
	simulated := strings.Contains(execute(t.Context(), "demo").stdout, "in-process")
	if !report.OK || report.Device == "" || report.InProcess != simulated || (report.Fallback != "") != simulated || !report.Operations[0].Supported {
		t.Errorf("got %+v", report)
	}
}

func TestDemoJSONNamesNoDriverOrInterfaceForTheSimulation(t *testing.T) {
	var report demoReport
	device, err := report.open("nosuch0", true)
	expect.OK(t, err)
	defer device.Close()
	if !report.InProcess || report.Driver != "" || report.Netdev != "" {
		t.Errorf("got %+v", report)
	}
}

func TestDemoJSONAfterAFailure(t *testing.T) {
	got := execute(t.Context(), "demo", "--json", "-d", "nosuch0")
	got.want(t, exitFailure)
	reason, err := json.Marshal(decodeOutput[demoReport](t, got).Error)
	expect.OK(t, err)
	want := `{
  "format": 1,
  "device": "",
  "driver": "",
  "netdev": "",
  "in_process": false,
  "ok": false,
  "error": ` + string(reason) + `,
  "operations": []
}
`
	if got.stdout != want || !strings.Contains(got.stdout, uverbs.ErrNoDevice.Error()) {
		t.Errorf("got %s, want %s", got.stdout, want)
	}
}
