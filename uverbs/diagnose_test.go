package uverbs

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/sim"
)

// The tests of `pureverbs doctor` provoke findings on real kernels. These cover
// machines that a guest cannot be made into.

// relisted is a machine whose list of devices has been edited.
type relisted struct {
	kernel.System
	edit func([]kernel.Device) []kernel.Device
}

func (r relisted) Devices() ([]kernel.Device, error) {
	devices, err := r.System.Devices()
	return r.edit(devices), err
}

func diagnosedMachine(t *testing.T) *sim.Device {
	t.Helper()
	var fabric sim.Fabric
	machine, err := fabric.NewDevice(netip.MustParseAddr("10.0.0.1"))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if usage := fabric.Usage(); usage != (sim.Usage{}) {
			t.Errorf("Diagnose left %+v", usage)
		}
	})
	return machine
}

func wantFinding(t *testing.T, report Report, usable bool, severity Severity, check, text string) {
	t.Helper()
	if !slices.ContainsFunc(report.Findings, func(f Finding) bool {
		return f.Severity == severity && f.Check == check && strings.Contains(f.String(), text)
	}) {
		t.Errorf("no %v of %s with %q in %v", severity, check, text, report.Findings)
	}
	for _, f := range report.Findings {
		if (f.Remedy == "") != (f.Severity == SeverityOK) {
			t.Errorf("%v has the remedy %q", f.Severity, f.Remedy)
		}
	}
	if err := report.Err(); usable && err != nil || !usable && (!errors.Is(err, ErrNoDevice) || !strings.Contains(err.Error(), text)) {
		t.Errorf("usable should be %v, but Err is %v", usable, err)
	}
}

// inVRF is a machine whose interfaces are all in one VRF.
type inVRF struct{ kernel.System }

func (v inVRF) Links() ([]kernel.Link, error) {
	vrf := kernel.Link{Index: 99, VRF: true}
	links, err := v.System.Links()
	for i := range links {
		links[i].Master = vrf.Index
	}
	return append(links, vrf), err
}

// The device reaches itself here, as rxe does on Linux 7.3.
func TestDiagnoseSoftwareInAVRF(t *testing.T) {
	machine := diagnosedMachine(t)
	wantFinding(t, diagnose(t.Context(), inVRF{machine}, kernel.Setup{}), false, SeverityFailure, checkLoopback, "is in a VRF")
	wantFinding(t, diagnose(t.Context(), inVRF{machine}, kernel.Setup{}, machine.Addr()), false, SeverityFailure, checkLoopback, "is in a VRF")
}

func TestDiagnoseHealthyMachine(t *testing.T) {
	machine := diagnosedMachine(t)
	wantFinding(t, diagnose(t.Context(), machine, kernel.Setup{}, netip.Addr{}), true, SeverityOK, checkLoopback, "intact")
	wantFinding(t, diagnose(t.Context(), machine, kernel.Setup{}, machine.Addr()), true, SeverityOK, checkPeer, "10.0.0.1 answered")
	wantFinding(t, diagnose(t.Context(), machine, kernel.Setup{}), true, SeverityOK, checkCM, "listened on 10.0.0.1")
	wantFinding(t, diagnose(t.Context(), machine, kernel.Setup{}, netip.MustParseAddr("10.9.9.9")), false, SeverityFailure, checkRoute, "ip route add")
}

func TestDiagnoseWithoutDevices(t *testing.T) {
	empty := relisted{diagnosedMachine(t), func([]kernel.Device) []kernel.Device { return nil }}
	for text, setup := range map[string]kernel.Setup{
		"0000:3b:00.0; run `modprobe mlx5_ib`": {Sysfs: true, Core: true, Unclaimed: []string{"0000:3b:00.0"}},
		"is loaded, but lists no device":       {Sysfs: true, Core: true},
		"(ib_core) is not loaded":              {Sysfs: true},
		"modules: ":                            {},
	} {
		wantFinding(t, diagnose(t.Context(), empty, setup, netip.Addr{}), false, SeverityFailure, checkModules, text)
	}
}

func TestDiagnoseOtherDriver(t *testing.T) {
	other := kernel.Device{Name: "iwp0s6", Driver: "cxgb4", DriverID: abi.DriverCXGB4}
	for _, keep := range []int{0, 1} {
		machine := relisted{diagnosedMachine(t), func(devices []kernel.Device) []kernel.Device { return append(devices[:keep], other) }}
		wantFinding(t, diagnose(t.Context(), machine, kernel.Setup{}, netip.Addr{}), keep > 0, SeverityFailure, checkDriver, "iwp0s6: its driver is cxgb4")
		if report := diagnose(t.Context(), machine, kernel.Setup{}); strings.Contains(fmt.Sprint(report.Findings), "link add") != (keep == 0) {
			t.Errorf("Soft-RoCE is the remedy only without a usable device, but with %d: %v", keep, report.Findings)
		}
	}
}

func TestDiagnoseForbiddenDeviceOnTheRoute(t *testing.T) {
	inner := diagnosedMachine(t)
	machine := relisted{inner, func(devices []kernel.Device) []kernel.Device {
		devices[0].Err = &kernel.SetupError{Cause: fs.ErrPermission, Remedy: "ask nicely"}
		return devices
	}}
	wantFinding(t, diagnose(t.Context(), machine, kernel.Setup{}, inner.Addr()), false, SeverityFailure, checkPermissions, "permission denied; ask nicely")
}

func TestDiagnoseMemlock(t *testing.T) {
	machine := diagnosedMachine(t)
	for limit, severity := range map[uint64]Severity{4 << 10: SeverityFailure, 8 << 20: SeverityWarning, 4 << 30: SeverityOK} {
		machine.SetLockLimit(limit)
		wantFinding(t, diagnose(t.Context(), machine, kernel.Setup{}, netip.Addr{}), severity != SeverityFailure, severity, checkMemlock, "can register")
	}
}

func TestDiagnoseCancelled(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	wantFinding(t, diagnose(ctx, diagnosedMachine(t), kernel.Setup{}, netip.Addr{}), false, SeverityFailure, checkLoopback, "canceled")
}

func TestDiagnoseEachEFA(t *testing.T) {
	for did, config := range map[string]sim.EFA{": wrote, read and sent": {}, ": read and sent": {NoWrites: true}, ": sent": {NoReads: true, NoInterrupts: true}} {
		machine, err := new(sim.Fabric).NewEFA(netip.MustParseAddr("10.0.0.1"), config)
		if err != nil {
			t.Fatal(err)
		}
		report := diagnose(t.Context(), machine, kernel.Setup{})
		wantFinding(t, report, true, SeverityOK, checkLoopback, did)
		wantFinding(t, report, true, SeverityWarning, checkOrder, "package transfer")
		wantFinding(t, report, true, SeverityWarning, checkFirewall, "to and from the group itself")
	}
}
