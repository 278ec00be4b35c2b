package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/pureverbs/pureverbs/uverbs"
)

func newDoctorCommand() *cobra.Command {
	var (
		asJSON bool
		peer   string
	)
	cmd := &cobra.Command{
		Use:   "doctor [PEER]",
		Short: "Check whether RDMA will work here, and say how to fix it",
		Long: "Check modules, device nodes, permissions, locked memory, cgroups, the network\n" +
			"namespace, links, GIDs, partitions and MTUs. Move data over a queue pair connected\n" +
			"to itself, and make a connection through the connection manager.\n" +
			"With PEER, a host name or an IP address, check the way that a dial of it takes;\n" +
			"the peer need not run anything. A link-local PEER needs its zone, as in fe80::1%eth0.\n" +
			"No other program is run.\n\n" +
			"--json prints \"ok\", the \"usable\" devices, and the \"findings\", each of which has a\n" +
			"\"severity\" of ok, warning or failure.\n\n" +
			"The exit status is 0 if a device passes, and 1 if none does.",
		Example: "  pureverbs doctor\n  pureverbs doctor node7\n  pureverbs doctor 192.0.2.7 --json",
		Args: func(cmd *cobra.Command, args []string) (err error) {
			if len(args) > 1 {
				return namedArgs("PEER")(cmd, args)
			}
			peer, err = parsePeer(args)
			return err
		},
		RunE: func(cmd *cobra.Command, _ []string) error {
			report := diagnose(cmd.Context(), peer)
			if err := cmd.Context().Err(); err != nil {
				return err
			}
			write := writeReport
			if asJSON {
				write = writeReportJSON
			}
			if err := write(cmd.OutOrStdout(), report); err != nil {
				return err
			}
			if report.Err() != nil {
				return errors.New("RDMA will not work until the failures in the report are fixed")
			}
			return nil
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

func diagnose(ctx context.Context, peer string) uverbs.Report {
	if peer == "" {
		return uverbs.Diagnose(ctx, netip.Addr{})
	}
	return uverbs.DiagnoseHost(ctx, peer)
}

// parsePeer also takes a host as other commands want it: in brackets, or with a port.
func parsePeer(args []string) (string, error) {
	if len(args) == 0 {
		return "", nil
	}
	peer := strings.TrimSpace(args[0])
	if host, _, err := net.SplitHostPort(peer); err == nil {
		peer = host
	}
	peer, err := parseHost(peer)
	if err != nil || strings.Contains(peer, "/") {
		return "", usageErrorf("%q is not a host name or an IP address: give one such as node7, 192.0.2.7 or fe80::1%%eth0", args[0])
	}
	return peer, nil
}

func writeReport(w io.Writer, report uverbs.Report) error {
	var rows [][]string
	for _, f := range report.Findings {
		subject := f.Device
		if f.Port > 1 {
			subject += fmt.Sprintf("/%d", f.Port)
		}
		rows = append(rows, []string{f.Severity.String(), subject, f.Check, f.Detail})
		if f.Remedy != "" {
			rows = append(rows, []string{"", "", "", "fix: " + f.Remedy})
		}
	}
	if len(report.Usable) > 0 {
		verdict := "RDMA works on " + strings.Join(report.Usable, ", ")
		if slices.ContainsFunc(report.Findings, func(f uverbs.Finding) bool { return f.Severity == uverbs.SeverityWarning }) {
			verdict += ", as far as the warnings above allow"
		}
		rows = append(rows, nil, []string{verdict + "."})
	}
	return writeTable(w, rows)
}

type reportJSON struct {
	OK       bool          `json:"ok"`
	Usable   []string      `json:"usable"`
	Findings []findingJSON `json:"findings"`
}

type findingJSON struct {
	Check    string `json:"check"`
	Device   string `json:"device,omitempty"`
	Port     int    `json:"port,omitempty"`
	Severity string `json:"severity"`
	Detail   string `json:"detail"`
	Remedy   string `json:"remedy,omitempty"`
}

func writeReportJSON(w io.Writer, report uverbs.Report) error {
	out := reportJSON{OK: report.Err() == nil, Usable: append([]string{}, report.Usable...)}
	for _, f := range report.Findings {
		out.Findings = append(out.Findings, findingJSON{f.Check, f.Device, f.Port, f.Severity.String(), f.Detail, f.Remedy})
	}
	return writeJSON(w, out)
}
