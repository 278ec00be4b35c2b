package uverbs

import (
	"fmt"
	"slices"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/routing"
)

// rocePartitions is the table of every RoCE port.
var rocePartitions = routing.Partitions{0xffff}

// PKeys returns a port's table of InfiniBand partition keys, by index, up to the last entry that is in use. Port 0
// stands for the first active port.
//
// An unused entry is 0. The top bit of a key marks the port as a full member of the partition; two limited members
// cannot talk to each other. A RoCE port has only the key 0xffff.
func (d *Device) PKeys(port int) (keys []uint16, err error) {
	err = d.node.do("query partition keys", func() error {
		attr, err := d.port(port)
		if err == nil {
			keys, err = d.partitions(attr)
		}
		return err
	})
	return slices.Clone(keys), err
}

// partitions keeps a table until the device reports a change, because each entry costs a command to its firmware.
func (d *Device) partitions(port PortAttr) (routing.Partitions, error) {
	if port.Ethernet {
		return rocePartitions, nil
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if table := d.pkeys[port.Number]; table != nil {
		return table, nil
	}
	table, err := d.kernel.System.PKeys(d.kernel.Device, port.Number)
	if err != nil {
		return nil, fmt.Errorf("read the partition table from sysfs: %w", err)
	}
	if d.pkeys == nil {
		d.pkeys = map[int]routing.Partitions{}
	}
	d.pkeys[port.Number] = table
	return table, nil
}

func (d *Device) forgetPartitions() {
	d.mu.Lock()
	defer d.mu.Unlock()
	clear(d.pkeys)
}

// partitionIndex returns the entry of the port's table that attr selects.
func (d *Device) partitionIndex(port PortAttr, attr InitAttr) (int, error) {
	switch {
	case attr.PKeyIndex < 0 || attr.PKeyIndex >= max(port.PKeys, 1):
		return 0, fault.Invalid("PKeyIndex is %d, but the port has %d partition keys", attr.PKeyIndex, port.PKeys)
	case attr.PKeyIndex != 0 && attr.PKey != 0:
		return 0, fault.Invalid("PKey and PKeyIndex are both set; set only one of them")
	case attr.PKeyIndex != 0:
		return attr.PKeyIndex, nil
	}
	table, err := d.partitions(port)
	if attr.PKey == 0 {
		return table.Default(), nil // which is 0 where sysfs cannot be read
	}
	if err != nil {
		return 0, err
	}
	index := table.Index(attr.PKey)
	if index < 0 {
		return 0, fault.Invalid("PKey is %#04x, but port %d is only in the partitions %v; choose one of those, or have the subnet manager add it",
			attr.PKey, port.Number, table)
	}
	return index, nil
}

// pkey returns the key at an index of an InfiniBand port's table, or 0.
func (d *Device) pkey(port PortAttr, index int) uint16 {
	if table, _ := d.partitions(port); !port.Ethernet && index < len(table) {
		return table[index]
	}
	return 0
}

// enterPartition moves a queue pair in StateInit to the partition of key, unless that is 0.
func (q *QP) enterPartition(key uint16) error {
	if key == 0 {
		return nil
	}
	attr := q.init
	attr.PKey, attr.PKeyIndex = key, 0
	return q.toInit(attr)
}
