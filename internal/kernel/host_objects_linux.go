package kernel

import (
	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/abi"
)

// DeviceObjects is what `rdma resource` shows of one device.
type DeviceObjects struct {
	Index  uint32
	Name   string
	Counts map[string]uint64 // by kind, such as "ctx" or "qp"
}

// CountObjects returns how many objects the kernel holds for each device, over all processes.
// Package netlink's own query fails on an attribute that it does not know, and Linux 7.3 sends one.
func CountObjects() ([]DeviceObjects, error) {
	replies, err := nldevQuery(abi.NLDevCmdResGet, unix.NLM_F_DUMP)
	devices := make([]DeviceObjects, len(replies))
	for i, reply := range replies {
		devices[i] = DeviceObjects{Index: uint32(reply.number(abi.NLDevAttrDevIndex)), Name: reply.text(abi.NLDevAttrDevName)}
		if devices[i].Counts, err = parseSummary(reply[abi.NLDevAttrResSummary]); err != nil {
			return nil, err
		}
	}
	return devices, err
}

func parseSummary(summary []byte) (map[string]uint64, error) {
	entries, err := NLAttrsAt([][]byte{summary}, abi.NLDevAttrResSummaryEntry)
	if err != nil {
		return nil, err
	}
	counts := map[string]uint64{}
	for _, entry := range entries {
		fields, err := parseNLDevReply(entry)
		if err != nil {
			return nil, err
		}
		counts[fields.text(abi.NLDevAttrResSummaryEntryName)] = fields.number(abi.NLDevAttrResSummaryEntryCurr)
	}
	return counts, nil
}
