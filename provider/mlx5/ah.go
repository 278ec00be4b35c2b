package mlx5

import (
	"math/rand/v2"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/provider"
)

// An addressVector follows the control segment of a request on UD or DC.
type addressVector struct {
	key          abi.BE64 // a DC key, or a Q_Key in the first half
	qpn          abi.BE32
	rateAndLevel uint8
	pathBits     uint8
	lidOrPort    abi.BE16 // on RoCE v2, the UDP source port
	_            [4]byte
	mac          [6]byte
	trafficClass uint8
	hopLimit     uint8
	route        abi.BE32 // vectorHasGRH, source GID index and flow label
	gid          [16]byte
}

const (
	vectorExtended      = 1 << 31 // in qpn: the vector has all 48 bytes
	vectorHasGRH        = 1 << 30 // InfiniBand only; RoCE always has one
	vectorGIDIndexShift = 20
	flowLabelMask       = 1<<20 - 1
)

// NewAH has the kernel check the address and, on RoCE, find the neighbour's MAC.
func (c *context) NewAH(spec provider.AHSpec) (uint32, provider.Vector, error) {
	var resp abi.MLX5CreateAHResp
	handle, err := c.Kernel.CreateAH(spec.PD.Handle, spec.Attr, kernel.DriverData{Out: kernel.Bytes(&resp)})
	if err != nil {
		return 0, provider.Vector{}, err
	}
	var (
		attr   = &spec.Attr
		vector addressVector
		route  = uint32(attr.GRH.SGIDIndex)<<vectorGIDIndexShift | attr.GRH.FlowLabel&flowLabelMask
	)
	if spec.Ethernet {
		vector.rateAndLevel, vector.mac = attr.SL&7<<1, resp.DMAC
		if spec.GIDType == abi.GIDTypeRoCEV2 {
			vector.lidOrPort = abi.ToBE16(sourcePort(attr.GRH.FlowLabel & flowLabelMask))
		}
	} else {
		vector.rateAndLevel, vector.pathBits, vector.lidOrPort = attr.SL&0xf, attr.SrcPathBits&0x7f, abi.ToBE16(attr.DLID)
		route |= vectorHasGRH
	}
	vector.rateAndLevel |= rateCode(attr.StaticRate) << 4
	if attr.IsGlobal != 0 {
		vector.trafficClass, vector.hopLimit = attr.GRH.TrafficClass, attr.GRH.HopLimit
		vector.route, vector.gid = abi.ToBE32(route), attr.GRH.DGID
	}
	return handle, provider.Vector(kernel.Bytes(&vector)), nil
}

// rateCode translates a value of enum ibv_rate. The device has codes for the first
// generation of rates, so a later one is rounded up; 0 stands for no limit.
func rateCode(rate uint8) uint8 {
	const (
		gbps2, gbps30, gbps20, gbps60, gbps120           = 2, 4, 6, 8, 10
		gbps14, gbps56, gbps112, gbps25, gbps100, gbps28 = 11, 12, 13, 15, 16, 19
		gbps50                                           = 20
		codeOffset                                       = 5
	)
	switch rate {
	case gbps14:
		rate = gbps20
	case gbps25, gbps28:
		rate = gbps30
	case gbps50, gbps56:
		rate = gbps60
	case gbps100, gbps112:
		rate = gbps120
	}
	if rate < gbps2 || rate > gbps120 {
		return 0
	}
	return rate + codeOffset
}

// sourcePort returns the UDP port by which switches spread flows over paths: the
// label folded into 14 bits as the kernel does it, or any port if there is no label.
func sourcePort(flowLabel uint32) uint16 {
	const firstPort, portBits = 0xc000, 14
	if flowLabel == 0 {
		flowLabel = rand.Uint32N(1 << portBits)
	}
	return firstPort | uint16(flowLabel^flowLabel>>portBits)
}
