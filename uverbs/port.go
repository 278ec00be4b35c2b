package uverbs

import (
	"cmp"
	"fmt"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
)

// PortState is the logical state of a port. Only an active port carries data.
type PortState uint8

// The states of a port. In PortInit and PortArmed, an InfiniBand port waits for its subnet manager.
const (
	PortDown   PortState = abi.PortStateDown
	PortInit   PortState = abi.PortStateInit
	PortArmed  PortState = abi.PortStateArmed
	PortActive PortState = abi.PortStateActive
)

var portStateNames = map[PortState]string{PortDown: "down", PortInit: "initializing", PortArmed: "armed", PortActive: "active"}

// String returns the state as a word.
func (s PortState) String() string { return nameOf(portStateNames, s, "port state") }

func nameOf[T ~uint8](names map[T]string, value T, kind string) string {
	if name, known := names[value]; known {
		return name
	}
	return fmt.Sprintf("%s %d", kind, uint8(value))
}

// PortAttr holds the state and the limits of a port.
type PortAttr struct {
	_ struct{}

	Number     int // counted from 1
	State      PortState
	Ethernet   bool    // true on RoCE, and false on InfiniBand and EFA
	MTU        int     // the largest payload of a packet at present, in bytes
	MaxMTU     int     // the largest MTU that the hardware allows
	MaxMessage uint32  // the most bytes in one request, as the device states it
	Gbps       float64 // the data rate of all lanes together, or 0 if unknown
	LID        uint16  // the port's address within its subnet, on InfiniBand only
	PKeys      int     // how many entries the table of partition keys has
	NeedsGRH   bool    // whether every InfiniBand packet needs a global routing header, and so the peer's GID
}

var (
	laneGbps = map[uint32]float64{1: 2.5, 2: 5, 4: 10, 8: 10, 16: 14, 32: 25, 64: 50, 128: 100, 256: 200}
	lanes    = map[uint8]float64{1: 1, 2: 4, 4: 8, 8: 12, 16: 2}
)

// Port returns the state of a port. Ports are numbered from 1. The number 0 stands for the first active port, or
// for port 1 if none is active.
func (d *Device) Port(number int) (port PortAttr, err error) {
	err = d.node.do("query port", func() error {
		port, err = d.port(number)
		return err
	})
	return port, err
}

func (d *Device) port(number int) (PortAttr, error) {
	if number == 0 {
		for number = 1; number <= d.attr.Ports && d.attr.Ports > 1; number++ {
			if port, err := d.port(number); err != nil || port.State == PortActive {
				return port, err
			}
		}
		number = 1
	}
	if number < 1 || number > d.attr.Ports {
		return PortAttr{}, fault.Invalid("there is no port %d; the device has ports 1 to %d", number, d.attr.Ports)
	}
	resp, err := d.kernel.QueryPort(uint8(number))
	if err != nil {
		return PortAttr{}, err
	}
	base := &resp.LegacyResp
	return PortAttr{
		Number: number, State: PortState(base.State), Ethernet: base.LinkLayer == abi.LinkLayerEthernet,
		MTU: mtuBytes(base.ActiveMTU), MaxMTU: mtuBytes(base.MaxMTU), MaxMessage: base.MaxMsgSz,
		Gbps: laneGbps[cmp.Or(resp.ActiveSpeedEx, uint32(base.ActiveSpeed))] * lanes[base.ActiveWidth],
		LID:  base.LID, PKeys: int(base.PKeyTblLen), NeedsGRH: base.Flags&abi.QPFGRHRequired != 0,
	}, nil
}

// Counters returns a port's standard and hardware-specific counters, under the kernel's names. Port 0 stands for
// the first active port. Hardware counters may be some milliseconds old.
func (d *Device) Counters(port int) (counters map[string]uint64, err error) {
	err = d.node.do("read counters", func() error {
		attr, err := d.port(port)
		if err == nil {
			counters, err = d.kernel.System.Counters(d.kernel.Device, attr.Number)
		}
		return err
	})
	return counters, err
}
