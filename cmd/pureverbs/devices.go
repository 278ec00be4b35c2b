package main

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/rendezvous"
	"github.com/pureverbs/pureverbs/internal/routing"
	"github.com/pureverbs/pureverbs/uverbs"
)

const devicesHelp = `List the RDMA devices. Each is opened, and one that cannot be has the state "unusable", with
the reason after the table. A machine without devices gives an empty list and status 0.

--json prints an array with an object for each device. Its "numa_node" is -1 if unknown, and
an unusable device has an "error" and is not "active". With -v it also has all counters, and not
only those above zero, and its "limits" and "features" have the fields of uverbs.DeviceAttr
and uverbs.Features, as in "max_qps" and "atomics".`

func newDevicesCommand() *cobra.Command {
	var verbose, asJSON bool
	cmd := &cobra.Command{
		Use:   "devices",
		Short: "List the RDMA devices",
		Long:  devicesHelp,
		Args:  namedArgs(),
		RunE: func(cmd *cobra.Command, _ []string) error {
			infos, err := uverbs.Devices()
			if err != nil {
				return err
			}
			devices := make([]listedDevice, len(infos))
			for i, info := range infos {
				devices[i] = listDevice(info, verbose)
			}
			switch {
			case asJSON:
				return writeJSON(cmd.OutOrStdout(), devices)
			case len(devices) == 0:
				_, err := fmt.Fprintln(cmd.ErrOrStderr(), "There is no RDMA device. `pureverbs doctor` says how to get one.")
				return err
			case verbose:
				return writeDeviceDetails(cmd.OutOrStdout(), devices)
			}
			return writeDeviceTable(cmd.OutOrStdout(), devices)
		},
	}
	cmd.Flags().BoolVarP(&verbose, "verbose", "v", false, "add each device's ports, GIDs, partitions, counters, limits and features")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

type listedDevice struct {
	Name     string `json:"name"`
	Driver   string `json:"driver"`
	GUID     string `json:"guid"`
	Firmware string `json:"firmware"`
	Node     string `json:"device_node"`
	PCI      string `json:"pci"`
	NUMANode int    `json:"numa_node"`
	Netdev   string `json:"netdev"`
	Active   bool   `json:"active"`
	Error    string `json:"error,omitempty"`

	Transports []string        `json:"transports,omitempty"`
	Ports      []listedPort    `json:"ports,omitempty"`
	Limits     *listedLimits   `json:"limits,omitempty"`
	Features   *listedFeatures `json:"features,omitempty"`
}

type listedPort struct {
	Number    int               `json:"number"`
	State     string            `json:"state"`
	LinkLayer string            `json:"link_layer"`
	MTU       int               `json:"mtu"`
	MaxMTU    int               `json:"max_mtu"`
	Gbps      float64           `json:"gbps"`
	LID       uint16            `json:"lid"`
	GIDs      []listedGID       `json:"gids"`
	PKeys     []listedPKey      `json:"pkeys"`
	Counters  map[string]uint64 `json:"counters"`
}

type listedGID struct {
	Index   int        `json:"index"`
	Address netip.Addr `json:"address"`
	Type    string     `json:"type"`
	Netdev  string     `json:"netdev"`
}

type listedPKey struct {
	Index int    `json:"index"`
	Key   uint16 `json:"key"`
	Full  bool   `json:"full_member"`
}

// listDevice opens the device even for a short listing, since only that shows whether its driver will do.
func listDevice(info uverbs.DeviceInfo, verbose bool) listedDevice {
	g := info.GUID
	listed := listedDevice{
		Name: info.Name, Driver: info.Driver, Firmware: info.Firmware, Node: info.Node, PCI: info.PCI,
		NUMANode: info.NUMANode, Netdev: info.Netdev, Active: info.Active,
		GUID: fmt.Sprintf("%04x:%04x:%04x:%04x", g>>48, uint16(g>>32), uint16(g>>16), uint16(g)),
	}
	err := info.Err
	if err == nil {
		err = listed.examine(verbose)
	}
	if err != nil {
		listed.Active, listed.Error = false, err.Error()
	}
	return listed
}

func (l *listedDevice) examine(verbose bool) error {
	dev, err := uverbs.Open(l.Name)
	if err != nil {
		return err
	}
	if verbose {
		err = l.addDetails(dev)
	}
	return cmp.Or(err, dev.Close())
}

// isEmpty reports whether gid is an unused entry of an InfiniBand table, which has a subnet prefix but no GUID.
func isEmpty(gid uverbs.GID) bool {
	raw := gid.Addr.As16()
	return gid.Type == uverbs.GIDInfiniBand && [8]byte(raw[8:]) == [8]byte{}
}

func (l *listedDevice) addDetails(dev *uverbs.Device) error {
	attr, err := dev.Attr()
	if err != nil {
		return err
	}
	l.Limits, l.Features = listLimits(attr), listFeatures(dev.Features())
	for _, transport := range []uverbs.Transport{uverbs.RC, uverbs.UC, uverbs.UD, uverbs.SRD, uverbs.DCI, uverbs.DCT} {
		if dev.Supports(transport) {
			l.Transports = append(l.Transports, transport.String())
		}
	}
	for number := 1; number <= attr.Ports; number++ {
		port, portErr := dev.Port(number)
		gids, gidErr := dev.GIDs(number)
		if err := cmp.Or(portErr, gidErr); err != nil {
			return err
		}
		listed := listedPort{
			Number: number, State: port.State.String(), LinkLayer: rendezvous.LinkLayer(dev, port),
			MTU: port.MTU, MaxMTU: port.MaxMTU, Gbps: port.Gbps, LID: port.LID, GIDs: []listedGID{}, PKeys: []listedPKey{}, Counters: map[string]uint64{},
		}
		for _, gid := range slices.DeleteFunc(gids, isEmpty) {
			listed.GIDs = append(listed.GIDs, listedGID{gid.Index, gid.Addr, gid.Type.String(), gid.Netdev})
		}
		// A container may hide these two, and the device works without.
		keys, _ := dev.PKeys(number)
		counters, _ := dev.Counters(number)
		for index, key := range keys {
			if key&^routing.FullMember != 0 {
				listed.PKeys = append(listed.PKeys, listedPKey{index, key, key&routing.FullMember != 0})
			}
		}
		maps.Copy(listed.Counters, counters)
		l.Ports = append(l.Ports, listed)
	}
	return nil
}

func (l *listedDevice) state() string {
	switch {
	case l.Error != "":
		return "unusable"
	case l.Active:
		return "active"
	}
	return "down"
}

func (l *listedDevice) numaNode() string {
	if l.NUMANode < 0 {
		return "-"
	}
	return strconv.Itoa(l.NUMANode)
}

func orDash(text string) string { return cmp.Or(text, "-") }

func writeDeviceTable(w io.Writer, devices []listedDevice) error {
	rows := [][]string{{"NAME", "DRIVER", "STATE", "NETDEV", "GUID", "PCI", "NUMA"}}
	for _, d := range devices {
		rows = append(rows, []string{d.Name, orDash(d.Driver), d.state(), orDash(d.Netdev), d.GUID, orDash(d.PCI), d.numaNode()})
	}
	for _, d := range devices {
		if d.Error != "" {
			rows = append(rows, nil, []string{d.Name + ": " + d.Error})
		}
	}
	return writeTable(w, rows)
}

func writeDeviceDetails(w io.Writer, devices []listedDevice) error {
	var rows [][]string
	row := func(name, value string) { rows = append(rows, []string{"  " + name, orDash(value)}) }
	for i, d := range devices {
		if i > 0 {
			rows = append(rows, nil)
		}
		rows = append(rows, []string{d.Name})
		row("state", strings.TrimSuffix(d.state()+": "+d.Error, ": "))
		row("driver", d.Driver)
		row("firmware", d.Firmware)
		row("GUID", d.GUID)
		row("device node", d.Node)
		row("netdev", d.Netdev)
		row("PCI", d.PCI)
		row("NUMA node", d.numaNode())
		if d.Limits == nil {
			continue
		}
		var features []string
		for field, value := range reflect.ValueOf(*d.Features).Fields() {
			if value.Bool() {
				features = append(features, field.Name)
			}
		}
		row("transports", strings.Join(d.Transports, ", "))
		row("features", strings.Join(features, ", "))
		for field, value := range reflect.ValueOf(*d.Limits).Fields() {
			if strings.HasSuffix(field.Name, "ID") {
				row(field.Name, fmt.Sprintf("%#x", value))
			} else {
				row(field.Name, fmt.Sprint(value))
			}
		}
		for _, port := range d.Ports {
			row(fmt.Sprint("port ", port.Number), fmt.Sprintf("%s, %s, %g Gb/s, MTU %d of %d, LID %d", port.State, port.LinkLayer, port.Gbps, port.MTU, port.MaxMTU, port.LID))
			for _, gid := range port.GIDs {
				row(fmt.Sprint("  GID ", gid.Index), strings.TrimSuffix(fmt.Sprintf("%v, %s, %s", gid.Address, gid.Type, gid.Netdev), ", "))
			}
			for _, pkey := range port.PKeys {
				membership := "limited"
				if pkey.Full {
					membership = "full"
				}
				row(fmt.Sprint("  PKey ", pkey.Index), fmt.Sprintf("%#04x, %s member", pkey.Key, membership))
			}
			for _, name := range slices.Sorted(maps.Keys(port.Counters)) {
				if value := port.Counters[name]; value != 0 {
					row("  "+name, strconv.FormatUint(value, 10))
				}
			}
		}
	}
	return writeTable(w, rows)
}
