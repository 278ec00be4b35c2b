package kernel

import (
	"encoding/binary"
	"errors"
	"path/filepath"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/abi"
)

// nldevReply holds the attributes of one message. A missing one reads as zero.
type nldevReply map[uint16][]byte

func parseNLDevReply(message []byte) (nldevReply, error) {
	reply := nldevReply{}
	return reply, eachNLAttr(message, func(kind uint16, value []byte) { reply[kind] = value })
}

func (r nldevReply) text(attr uint16) string { return unix.ByteSliceToString(r[attr]) }

func (r nldevReply) number(attr uint16) uint64 {
	switch value := r[attr]; len(value) {
	case 1:
		return uint64(value[0])
	case 4:
		return uint64(binary.NativeEndian.Uint32(value))
	case 8:
		return binary.NativeEndian.Uint64(value)
	}
	return 0
}

// NLDevRequest sends a command of the RDMA netlink family, and returns the replies.
func NLDevRequest(command, flags int, attrs ...*nl.RtAttr) ([][]byte, error) {
	request := nl.NewNetlinkRequest(abi.NLNLDev<<nl.RDMA_NL_GET_CLIENT_SHIFT|command, flags)
	for _, attr := range attrs {
		request.AddData(attr)
	}
	return request.Execute(unix.NETLINK_RDMA, 0)
}

func nldevQuery(command, flags int, attrs ...*nl.RtAttr) ([]nldevReply, error) {
	messages, err := NLDevRequest(command, flags, attrs...)
	if err != nil {
		return nil, err
	}
	replies := make([]nldevReply, len(messages))
	for i, message := range messages {
		if replies[i], err = parseNLDevReply(message); err != nil {
			return nil, err
		}
	}
	return replies, nil
}

// eachNLAttr visits the attributes of a netlink message, or of a nested attribute.
// Package nl's parser panics if the last one lacks its padding.
func eachNLAttr(message []byte, visit func(kind uint16, value []byte)) error {
	for len(message) > 0 {
		var size int
		if len(message) >= unix.NLA_HDRLEN {
			size = int(binary.NativeEndian.Uint16(message))
		}
		if size < unix.NLA_HDRLEN || size > len(message) {
			return errors.New("the kernel sent a netlink attribute that does not fit its message")
		}
		visit(binary.NativeEndian.Uint16(message[2:])&nl.NLA_TYPE_MASK, message[unix.NLA_HDRLEN:size])
		padded := (size + unix.NLA_ALIGNTO - 1) &^ (unix.NLA_ALIGNTO - 1)
		message = message[min(padded, len(message)):]
	}
	return nil
}

// NLAttrsAt returns every value at the end of a path of nested attribute types.
func NLAttrsAt(messages [][]byte, path ...uint16) ([][]byte, error) {
	for _, want := range path {
		var inner [][]byte
		for _, m := range messages {
			err := eachNLAttr(m, func(kind uint16, value []byte) {
				if kind == want {
					inner = append(inner, value)
				}
			})
			if err != nil {
				return nil, err
			}
		}
		messages = inner
	}
	return messages, nil
}

func nldevQueryOne(command int, attrs ...*nl.RtAttr) (nldevReply, error) {
	replies, err := nldevQuery(command, 0, attrs...)
	if err != nil {
		return nil, err
	}
	if len(replies) == 0 {
		return nil, unix.ENOMSG
	}
	return replies[0], nil
}

func indexAttr(index int) *nl.RtAttr {
	return nl.NewRtAttr(abi.NLDevAttrDevIndex, nl.Uint32Attr(uint32(index)))
}

// isUnknownIndex recognizes the answer to a query about a device that has gone.
func isUnknownIndex(err error) bool { return errors.Is(err, unix.EINVAL) }

func netlinkName(index int) (string, error) {
	reply, err := nldevQueryOne(abi.NLDevCmdGet, indexAttr(index))
	return reply.text(abi.NLDevAttrDevName), err
}

func netlinkDevices() ([]Device, error) {
	replies, err := nldevQuery(abi.NLDevCmdGet, unix.NLM_F_DUMP)
	if err != nil {
		return nil, err
	}
	var devices []Device
	for _, reply := range replies {
		dev := Device{
			Index: int(reply.number(abi.NLDevAttrDevIndex)), Name: reply.text(abi.NLDevAttrDevName),
			GUID: reply.number(abi.NLDevAttrNodeGUID), Firmware: reply.text(abi.NLDevAttrFWVersion),
		}
		if err := errors.Join(netlinkNode(&dev), netlinkPorts(&dev)); err != nil {
			if _, err := netlinkName(dev.Index); isUnknownIndex(err) {
				continue
			}
			return nil, err
		}
		devices = append(devices, dev)
	}
	return devices, nil
}

// netlinkNode leaves dev.Node empty if there is none. Asking loads ib_uverbs.
func netlinkNode(dev *Device) error {
	reply, err := nldevQueryOne(abi.NLDevCmdGetChardev, indexAttr(dev.Index), nl.NewRtAttr(abi.NLDevAttrChardevType, nl.ZeroTerminated("uverbs")))
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EOPNOTSUPP) {
		return nil
	}
	if err != nil {
		return err
	}
	dev.Node, dev.Number = filepath.Join(nodeDir, reply.text(abi.NLDevAttrChardevName)), reply.number(abi.NLDevAttrChardev)
	dev.DriverID, dev.DriverABI = uint32(reply.number(abi.NLDevAttrUverbsDriverID)), int(reply.number(abi.NLDevAttrChardevABI))
	return nil
}

func netlinkPorts(dev *Device) error {
	const portActive = 4 // IB_PORT_ACTIVE
	replies, err := nldevQuery(abi.NLDevCmdPortGet, unix.NLM_F_DUMP, indexAttr(dev.Index))
	for _, reply := range replies {
		dev.Ports = append(dev.Ports, Port{
			Number: int(reply.number(abi.NLDevAttrPortIndex)), Active: reply.number(abi.NLDevAttrPortState) == portActive,
			Netdev: reply.text(abi.NLDevAttrNdevName), Ifindex: int(reply.number(abi.NLDevAttrNdevIndex)),
		})
	}
	return err
}

// exclusiveNamespaces reports whether each device is confined to one network namespace.
func exclusiveNamespaces() bool {
	reply, err := nldevQueryOne(abi.NLDevCmdSysGet)
	return err == nil && reply.number(abi.NLDevSysAttrNetNSMode) == 0
}
