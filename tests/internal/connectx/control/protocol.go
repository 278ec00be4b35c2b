// Package control lets a test inside a guest steer and observe the ConnectX model.
//
// The channel is a virtio serial port. Each call sends one line of JSON, a
// [Request], and reads one, a [Reply]. Any number of goroutines and processes
// may call at once. In a guest without the model every call returns an error.
//
// Cards are numbered as their devices are: card 1 is mlx5_1. No two cards use
// the same QP number or memory key, so those need no card beside them.
package control

import (
	"net/netip"
	"time"
)

// PortName is the name of the guest's virtio serial port.
const PortName = "connectx.control"

// AllQPs stands in for a QP number where a call can cover every card.
const AllQPs = 0

// A Verb says what a request asks for.
type Verb string

// The verbs, one for each function of this package.
const (
	VerbInject     Verb = "inject"
	VerbFatal      Verb = "fatal"
	VerbHalted     Verb = "halted"
	VerbDelay      Verb = "delay"
	VerbRecord     Verb = "record"
	VerbRecorded   Verb = "recorded"
	VerbCounters   Verb = "counters"
	VerbMisuse     Verb = "misuse"
	VerbPath       Verb = "path"
	VerbPaths      Verb = "paths"
	VerbRegions    Verb = "regions"
	VerbUARs       Verb = "uars"
	VerbLimitUARs  Verb = "limit-uars"
	VerbPartitions Verb = "partitions"
	VerbLink       Verb = "link"
	VerbCorrupt    Verb = "corrupt"
)

// A Request is a line from the guest to the model.
type Request struct {
	Verb     Verb     `json:"verb"`
	QPN      uint32   `json:"qpn,omitzero"`
	On       bool     `json:"on,omitzero"`
	Syndrome uint8    `json:"syndrome,omitzero"`
	Vendor   uint8    `json:"vendor,omitzero"`
	Card     int      `json:"card,omitzero"`
	Number   int      `json:"number,omitzero"`
	PKeys    []uint16 `json:"pkeys,omitzero"`
}

// A Reply is the model's answer to a request.
type Reply struct {
	WasOn     bool      `json:"wasOn,omitzero"`
	Halted    bool      `json:"halted,omitzero"`
	Recording Recording `json:"recording,omitzero"`
	Counts    Counts    `json:"counts,omitzero"`
	Misuse    []string  `json:"misuse,omitzero"`
	Paths     []Path    `json:"paths,omitzero"`
	Regions   []Region  `json:"regions,omitzero"`
	Number    int       `json:"number,omitzero"`
}

// A Recording holds the raw WQEs of one QP, oldest first.
type Recording struct {
	// Sends are as the device saw them at the doorbell: unwrapped, and as long
	// as their control segments say.
	Sends [][]byte `json:"sends"`
	// Receives are as the device saw them when it consumed or flushed them: one
	// whole stride each, which for an SRQ starts with the 16-byte link.
	Receives [][]byte `json:"receives"`
}

// Counts are totals since the QP was created or the guest started.
type Counts struct {
	Doorbells  uint64 `json:"doorbells"`  // send doorbells, with or without BlueFlame
	BlueFlames uint64 `json:"blueFlames"` // doorbells that carried a copy of the WQE
	Requests   uint64 `json:"requests"`   // send WQEs that doorbells announced
	RNRNaks    uint64 `json:"rnrNaks"`    // attempts that found no receive posted
	Timeouts   uint64 `json:"timeouts"`   // attempts that nobody answered

	// The rest are counted for the whole device only.

	Interrupts       uint64 `json:"interrupts"`
	StaleArms        uint64 `json:"staleArms"`     // ignored, as software had not seen the last event
	LateDoorbells    uint64 `json:"lateDoorbells"` // ignored, as the queue had been reset or destroyed
	DroppedDatagrams uint64 `json:"droppedDatagrams"`
}

// A Path is what a connected QP puts into its packets, and how long it waits for answers.
type Path struct {
	Card      int    `json:"card"`
	QPN       uint32 `json:"qpn"`
	RemoteQPN uint32 `json:"remoteQPN"`

	// SourceIndex and Source name the source GID. On InfiniBand without a GRH, it is the port's own.
	SourceIndex int        `json:"sourceIndex"`
	Source      netip.Addr `json:"source"` // an IPv4 GID is unmapped
	// Destination is the destination GID. It is not valid on InfiniBand without a GRH.
	Destination    netip.Addr `json:"destination"`
	DestinationLID uint16     `json:"destinationLID"` // InfiniBand only
	RoCEv2         bool       `json:"roceV2"`

	PKey         uint16 `json:"pkey"`
	ServiceLevel uint8  `json:"serviceLevel"` // InfiniBand only
	VLAN         uint16 `json:"vlan"`         // 0 without a tag
	Priority     uint8  `json:"priority"`     // Ethernet only; on the wire only inside a tag
	TrafficClass uint8  `json:"trafficClass"`
	DSCP         uint8  `json:"dscp"` // RoCE v2 only
	HopLimit     uint8  `json:"hopLimit"`
	FlowLabel    uint32 `json:"flowLabel"`

	MTU        int           `json:"mtu"`        // in bytes
	AckTimeout time.Duration `json:"ackTimeout"` // of one attempt; 0 is endless
	RetryCount int           `json:"retryCount"`
}

// A Region is registered memory.
type Region struct {
	Card            int    `json:"card"`
	Key             uint32 `json:"key"`
	Address         uint64 `json:"address"` // its iova
	Length          uint64 `json:"length"`
	RemoteWrite     bool   `json:"remoteWrite"`
	RelaxedOrdering bool   `json:"relaxedOrdering"`
}
