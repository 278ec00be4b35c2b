package kernel

import (
	"github.com/vishvananda/netlink/nl"

	"github.com/pureverbs/pureverbs/abi"
)

func managementFailed(dev Device, port int) bool {
	// The kernel tells the ports' queue pairs of number 1 apart by the top byte.
	const managementQPN, portShift = 1, 24
	reply, err := nldevQueryOne(abi.NLDevCmdResQPGet, indexAttr(dev.Index), nl.NewRtAttr(abi.NLDevAttrPortIndex, nl.Uint32Attr(uint32(port))),
		nl.NewRtAttr(abi.NLDevAttrResLQPN, nl.Uint32Attr(managementQPN|uint32(port)<<portShift)))
	return err == nil && reply.number(abi.NLDevAttrResState) == abi.QPStateErr
}
