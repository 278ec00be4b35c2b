package uverbs

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
)

// Severity says how much a Finding matters.
type Severity uint8

const (
	// SeverityOK means that the check passed.
	SeverityOK Severity = iota
	// SeverityWarning means that RDMA works, but with a limit worth knowing.
	SeverityWarning
	// SeverityFailure means that RDMA does not work on what was checked.
	SeverityFailure
)

var severityNames = map[Severity]string{SeverityOK: "ok", SeverityWarning: "warning", SeverityFailure: "failure"}

// String returns "ok", "warning" or "failure".
func (s Severity) String() string { return nameOf(severityNames, s, "severity") }

// A Finding is the result of one check of [Diagnose].
type Finding struct {
	_ struct{}

	// Check names the check: "modules", "memlock", "cm", "name", "route", "driver", "cgroup", "node",
	// "permissions", "link", "namespace", "gid", "partition", "mtu", "loopback", "order", "firewall", "neighbor" or
	// "peer". docs/command.md#doctor explains each. Later releases may add others.
	Check    string
	Device   string // the device that was checked, or "" for the whole machine
	Port     int    // the port that was checked, or 0 for no single port
	Severity Severity
	Detail   string // what was found
	Remedy   string // what to do; "" for SeverityOK
}

// String returns the finding as one line.
func (f Finding) String() string {
	subject := f.Check
	if f.Device != "" {
		subject += " of " + f.Device
	}
	if f.Port != 0 {
		subject += " port " + strconv.Itoa(f.Port)
	}
	if f.Remedy == "" {
		return subject + ": " + f.Detail
	}
	return subject + ": " + f.Detail + "; " + f.Remedy
}

// A Report is the result of [Diagnose] or [DiagnoseHost].
type Report struct {
	_ struct{}

	// Findings has the result of every check, also of those that passed.
	Findings []Finding
	// Usable names the devices that passed, and that lead to the peer if one was given. A failure of one device
	// does not keep the others off this list.
	Usable []string
}

// Err returns nil if at least one device is usable. Otherwise its error matches [ErrNoDevice], and lists the
// failures.
func (r Report) Err() error {
	if len(r.Usable) > 0 {
		return nil
	}
	var failures []error
	for _, f := range r.Findings {
		if f.Severity == SeverityFailure {
			failures = append(failures, errors.New(f.String()))
		}
	}
	if len(failures) == 0 {
		return ErrNoDevice
	}
	return fmt.Errorf("%w: %w", ErrNoDevice, errors.Join(failures...))
}

// The values of Finding.Check.
const (
	checkModules     = "modules"
	checkMemlock     = "memlock"
	checkCM          = "cm"
	checkName        = "name"
	checkRoute       = "route"
	checkDriver      = "driver"
	checkCgroup      = "cgroup"
	checkNode        = "node"
	checkPermissions = "permissions"
	checkLink        = "link"
	checkNamespace   = "namespace"
	checkGID         = "gid"
	checkPartition   = "partition"
	checkMTU         = "mtu"
	checkLoopback    = "loopback"
	checkOrder       = "order"
	checkFirewall    = "firewall"
	checkNeighbor    = "neighbor"
	checkPeer        = "peer"
)

// A reporter adds findings about one subject to a report.
type reporter struct {
	report *Report
	device string
	port   int
}

// add appends a finding unless the report has it already, as when two addresses of the peer lead through one port.
func (s reporter) add(severity Severity, check, detail, remedy string) {
	finding := Finding{Check: check, Device: s.device, Port: s.port, Severity: severity, Detail: detail, Remedy: remedy}
	if !slices.Contains(s.report.Findings, finding) {
		s.report.Findings = append(s.report.Findings, finding)
	}
}

func (s reporter) pass(check, detail string)         { s.add(SeverityOK, check, detail, "") }
func (s reporter) warn(check, detail, remedy string) { s.add(SeverityWarning, check, detail, remedy) }
func (s reporter) fail(check, detail, remedy string) { s.add(SeverityFailure, check, detail, remedy) }
