package connectx

import "github.com/pureverbs/pureverbs/tests/internal/connectx/ifc"

// The pages of capabilities.
const (
	capGeneral   = 0
	capEthernet  = 1
	capAtomic    = 3
	capRoCE      = 4
	capFlowTable = 7
)

// Limits that the device both claims and enforces.
const (
	gidTableSize    = 32
	pkeyTableSize   = 128
	logMaxObjects   = 16
	logMaxMkeys     = 24
	logMaxQueue     = 15 // blocks of a send queue, or entries of a receive queue
	logMaxEntries   = 22 // of a CQ or an EQ
	logMaxMessage   = 30
	logMaxKLMs      = 16
	maxIndirection  = 4
	maxReceiveWQE   = 512
	maxGroupMembers = 240
	minSourcePort   = 0xc000 // of RoCE v2
)

func bit(on bool) uint64 {
	if on {
		return 1
	}
	return 0
}

func capabilities(options Options) map[uint64][]byte {
	page := func(vs ifc.Values) []byte { return vs.Fill(make([]byte, pageSize)) }
	linkCaps := ethernetCaps
	if options.InfiniBand != nil {
		linkCaps = infiniBandCaps
	}
	return map[uint64][]byte{
		capGeneral: ifc.Values{
			ifc.CmdHCACapBF:               bit(!options.NoBlueFlame),
			ifc.CmdHCACapDCT:              bit(!options.NoDC),
			ifc.CmdHCACapPg:               bit(options.DMABuf),
			ifc.CmdHCACapUAR4K:            bit(options.UAR4K),
			ifc.CmdHCACapNumOfUARsPerPage: bit(options.UAR4K),
		}.Fill(linkCaps.Fill(page(verbsCaps))),
		capAtomic: page(ifc.Values{
			ifc.AtomicCapsSupportedAtomicReq8BEndiannessMode1: 1, // host order
			ifc.AtomicCapsAtomicOperations:                    3, // compare and swap, fetch and add
			ifc.AtomicCapsAtomicSizeQP:                        8,
			ifc.AtomicCapsAtomicSizeDC:                        8,
		}),
		capRoCE: page(ifc.Values{
			ifc.RoCECapL3Type: 7, ifc.RoCECapRoCEVersion: 5, ifc.RoCECapRoCEAddressTableSize: gidTableSize,
			ifc.RoCECapRRoCEDestUDPPort:   4791,
			ifc.RoCECapRRoCEMinSrcUDPPort: minSourcePort, ifc.RoCECapRRoCEMaxSrcUDPPort: 0xffff,
		}),
		capEthernet: page(ifc.Values{
			ifc.PerProtocolNetworkingOffloadCapsCsumCap:            1,
			ifc.PerProtocolNetworkingOffloadCapsVLANCap:            1,
			ifc.PerProtocolNetworkingOffloadCapsMaxLSOCap:          18,
			ifc.PerProtocolNetworkingOffloadCapsRSSIndTblCap:       8,
			ifc.PerProtocolNetworkingOffloadCapsSelfLbEnModifiable: 1,
			ifc.PerProtocolNetworkingOffloadCapsWQEInlineMode:      2,
		}),
		capFlowTable: flowTableCaps(),
	}
}

var verbsCaps = ifc.Values{
	ifc.CmdHCACapNumPorts: 1,
	ifc.CmdHCACapRC:       1, ifc.CmdHCACapUC: 1, ifc.CmdHCACapUD: 1, ifc.CmdHCACapAtomic: 1,
	ifc.CmdHCACapXRC: 1, // not modelled, but Linux 6.1 refuses a device without it

	ifc.CmdHCACapLogMaxQP: logMaxObjects, ifc.CmdHCACapLogMaxQPSz: logMaxQueue,
	ifc.CmdHCACapLogMaxSRQ: logMaxObjects, ifc.CmdHCACapLogMaxSRQSz: logMaxQueue, ifc.CmdHCACapLogMaxRMP: logMaxObjects,
	ifc.CmdHCACapLogMaxCQ: logMaxObjects, ifc.CmdHCACapLogMaxCQSz: logMaxEntries,
	ifc.CmdHCACapLogMaxEQ: 6, ifc.CmdHCACapLogMaxEQSz: logMaxEntries,
	ifc.CmdHCACapLogMaxPD: logMaxObjects, ifc.CmdHCACapLogMaxMsg: logMaxMessage,
	ifc.CmdHCACapLogMaxRaReqQP: 4, ifc.CmdHCACapLogMaxRaResQP: 4, ifc.CmdHCACapLocalCAAckDelay: 16,
	ifc.CmdHCACapLogMaxRaReqDC: 4, ifc.CmdHCACapLogMaxRaResDC: 4, ifc.CmdHCACapMaxWQESzSQDC: 1024,
	ifc.CmdHCACapMaxWQESzSQ: 1024, ifc.CmdHCACapMaxWQESzRQ: maxReceiveWQE,
	ifc.CmdHCACapLogMaxMCG: logMaxObjects, ifc.CmdHCACapMaxQPMCG: maxGroupMembers, ifc.CmdHCACapBlockLbMc: 1,

	ifc.CmdHCACapLogMaxMkey: logMaxMkeys, ifc.CmdHCACapLogMaxMrwSz: 64,
	ifc.CmdHCACapLogMaxKLMListSize: logMaxKLMs, ifc.CmdHCACapMaxIndirection: maxIndirection,
	ifc.CmdHCACapUMRExtendedTranslationOffset: 1, ifc.CmdHCACapImaicl: 1, // memory windows
	ifc.CmdHCACapRelaxedOrderingWrite: 1, ifc.CmdHCACapRelaxedOrderingWriteUMR: 1,
	ifc.CmdHCACapRelaxedOrderingRead: 1, ifc.CmdHCACapRelaxedOrderingReadUMR: 1,

	ifc.CmdHCACapCQEVersion: 1, ifc.CmdHCACapSctrDataCQE: 1, ifc.CmdHCACapCQModeration: 1, ifc.CmdHCACapCQResize: 1,
	ifc.CmdHCACapLogBFRegSize: 9, ifc.CmdHCACapUARSz: 4, ifc.CmdHCACapLogPgSz: 12,
	ifc.CmdHCACapDeviceFrequencyKHz: 1e6, ifc.CmdHCACapDeviceFrequencyMHz: 1e3,

	ifc.CmdHCACapVportCounters: 1, ifc.CmdHCACapMaxQPCnt: 255, ifc.CmdHCACapOutOfSeqCnt: 1,
	ifc.CmdHCACapRetransmissionQCounters: 1, ifc.CmdHCACapEnhancedErrorQCounters: 1,
}

// infiniBandCaps lets the kernel keep a sending QP 1 for each partition, as it does on hardware.
var infiniBandCaps = ifc.Values{ifc.CmdHCACapIBVirt: 1, ifc.CmdHCACapSetDETHSQPN: 1}

// ethernetCaps is the least that gets a network interface, which GIDs and link state come from.
var ethernetCaps = ifc.Values{
	ifc.CmdHCACapPortType: 1, ifc.CmdHCACapRoCE: 1,
	ifc.CmdHCACapEthNetOffloads: 1, ifc.CmdHCACapNICFlowTable: 1,
	ifc.CmdHCACapLogMaxTransportDomain: logMaxObjects, ifc.CmdHCACapLogMaxWQSz: logMaxQueue,
	ifc.CmdHCACapLogMaxRQ: logMaxObjects, ifc.CmdHCACapLogMaxSQ: logMaxObjects,
	ifc.CmdHCACapLogMaxTIR: logMaxObjects, ifc.CmdHCACapLogMaxTIS: logMaxObjects,
	ifc.CmdHCACapLogMaxRQT: logMaxObjects, ifc.CmdHCACapLogMaxRQTSize: 11, ifc.CmdHCACapLogMaxVLANList: 9,
	ifc.CmdHCACapLogMaxCurrentUCList: 7, ifc.CmdHCACapLogMaxCurrentMCList: 9,
}

func flowTableCaps() []byte {
	page := make([]byte, pageSize)
	ifc.Values{
		ifc.FlowTablePropLayoutFtSupport:                    1,
		ifc.FlowTablePropLayoutFlowModifyEn:                 1,
		ifc.FlowTablePropLayoutModifyRoot:                   1,
		ifc.FlowTablePropLayoutIdentifiedMissTableMode:      1,
		ifc.FlowTablePropLayoutFlowTableModify:              1,
		ifc.FlowTablePropLayoutLogMaxFtSize:                 24,
		ifc.FlowTablePropLayoutMaxFtLevel:                   255,
		ifc.FlowTablePropLayoutLogMaxFtNum:                  logMaxObjects,
		ifc.FlowTablePropLayoutLogMaxDestination:            6,
		ifc.FlowTablePropLayoutLogMaxFlow:                   24,
		ifc.FlowTablePropLayoutFtFieldSupportOuterIPVersion: 1,
	}.Fill(ifc.FlowTableNICCapFlowTablePropertiesNICReceive.From(page))
	return page
}
