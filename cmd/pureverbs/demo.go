package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/demo"
	"github.com/pureverbs/pureverbs/internal/bridge"
	"github.com/pureverbs/pureverbs/internal/sim"
	"github.com/pureverbs/pureverbs/uverbs"
)

const demoFormat = 1

// A demoReport is the outcome of demo. After a failure, Operations has those that came before it.
type demoReport struct {
	Format    int    `json:"format"`
	Device    string `json:"device"`
	Driver    string `json:"driver"`
	Netdev    string `json:"netdev"`
	InProcess bool   `json:"in_process"`
	// Fallback says why no real device was used.
	Fallback   string        `json:"fallback,omitempty"`
	OK         bool          `json:"ok"`
	Error      string        `json:"error,omitempty"`
	Operations []demo.Result `json:"operations"`
}

func newDemoCommand() *cobra.Command {
	var (
		name   string
		asJSON bool
	)
	cmd := &cobra.Command{
		Use:   "demo",
		Short: "Run every RDMA operation and check every byte",
		Long: "Run every RDMA operation between two queue pairs of one device, and check all of their memory\n" +
			"after each. An operation that the device lacks is listed as such. On EFA the other operations\n" +
			"run on SRD, its own reliable transport.\n\n" +
			"Without a usable device, demo runs on a simulated one inside the process, and says how to get\n" +
			"a real one. With -d it fails instead.\n\n" +
			"With --json, ok says whether every operation passed, and error why not. A script that needs a\n" +
			"real device must also check that in_process is false, or pass -d.",
		Example: "  pureverbs demo\n  pureverbs demo -d mlx5_0 --json",
		Args:    namedArgs(),
		RunE: func(cmd *cobra.Command, _ []string) error {
			out, report := cmd.OutOrStdout(), demoReport{Format: demoFormat, Operations: []demo.Result{}}
			device, err := report.open(name, !cmd.Flags().Changed("device"))
			if err == nil {
				if !asJSON {
					report.writeDevice(out) // now, since a broken device can take a while
				}
				err = report.run(cmd.Context(), device)
			}
			if !asJSON {
				return errors.Join(err, writeDemoResults(out, report.Operations, err == nil))
			}
			report.OK = err == nil
			if err != nil {
				report.Error = err.Error()
			}
			return errors.Join(err, writeJSON(out, report))
		},
	}
	addDeviceFlag(cmd, &name, "the first usable device, or else one in the process")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON, also after a failure")
	return cmd
}

// open opens a device, and notes which it is.
func (r *demoReport) open(name string, mayFallBack bool) (*uverbs.Device, error) {
	device, err := uverbs.Open(name)
	if err != nil && mayFallBack {
		r.InProcess, r.Fallback = true, oneLine(err)
		device, err = openInProcess()
	}
	if err != nil {
		return nil, err
	}
	info := device.Info()
	r.Device = info.Name
	if !r.InProcess { // the simulation's driver and interface are made up, and could pass for the host's
		r.Driver, r.Netdev = info.Driver, info.Netdev
	}
	return device, nil
}

func openInProcess() (*uverbs.Device, error) {
	machine, err := new(sim.Fabric).NewDevice(netip.AddrFrom4([4]byte{10, 0, 0, 1}))
	if err != nil {
		return nil, err
	}
	return bridge.Get[uverbs.Device, uverbs.PD, uverbs.CQ, uverbs.QP]().Open(machine, "")
}

// run closes the device.
func (r *demoReport) run(ctx context.Context, device *uverbs.Device) error {
	results, err := demo.Run(ctx, device)
	r.Operations = append(r.Operations, results...)
	return errors.Join(err, device.Close())
}

func (r *demoReport) writeDevice(out io.Writer) {
	if r.InProcess {
		fmt.Fprintf(out, "Device: in-process, with no kernel or hardware behind it\nTo get a real one: %s\n\n", r.Fallback)
		return
	}
	fmt.Fprintf(out, "Device: %s (%s)\n\n", printable(r.Device), printable(driverOnInterface(r.Driver, r.Netdev)))
}

func driverOnInterface(driver, netdev string) string {
	if netdev == "" {
		return driver
	}
	return driver + " on " + netdev
}

func writeDemoResults(out io.Writer, results []demo.Result, passed bool) error {
	if len(results) == 0 {
		return nil
	}
	rows, ran := [][]string{{"OPERATION", "BYTES", "RESULT"}}, 0
	for _, result := range results {
		row := []string{result.Operation, "-", "not on this device"}
		if result.Supported {
			row[1], row[2] = strconv.Itoa(result.Bytes), "ok"
			ran++
		}
		rows = append(rows, row)
	}
	if err := writeTable(out, rows); err != nil || !passed {
		return err
	}
	_, err := fmt.Fprintf(out, "\nAll %d passed, with every byte checked.\n", ran)
	return err
}
