package perftest

import "github.com/pureverbs/pureverbs/cmd/pureverbs/internal/rendezvous"

// A Report is what one end knows after a test. Its JSON form is the output of --json.
type Report struct {
	Test     string   `json:"test"`
	Role     Role     `json:"role"`
	Settings Settings `json:"settings"`

	Local  []Address `json:"local"`
	Remote []Address `json:"remote"`
	// Results has one element for each size that this end measured or was told of.
	Results []Result `json:"results"`
}

// Settings are the options in force, with their defaults filled in.
type Settings struct {
	Device        string  `json:"device"`
	Port          int     `json:"port"`
	LinkLayer     string  `json:"link_layer"`
	GIDIndex      *int    `json:"gid_index,omitempty"`
	PKeyIndex     *int    `json:"pkey_index,omitempty"` // on InfiniBand
	Connection    string  `json:"connection"`
	MTU           int     `json:"mtu"`
	QPs           int     `json:"qps"`
	TxDepth       int     `json:"tx_depth"`
	RxDepth       int     `json:"rx_depth"`
	PostList      int     `json:"post_list"`
	CQMod         int     `json:"cq_mod"`
	Inline        int     `json:"inline_size"`
	Reads         int     `json:"outstanding_reads"`
	AtomicType    string  `json:"atomic_type,omitempty"`
	Bidirectional bool    `json:"bidirectional"`
	Events        bool    `json:"events"`
	Duration      float64 `json:"duration_sec,omitempty"`
	Margin        float64 `json:"margin_sec,omitempty"`
	Unit          string  `json:"bandwidth_unit,omitempty"`
	PeerVersion   float64 `json:"peer_version"`
}

// A Result is a row of the table. It has either Bandwidth or Latency.
type Result struct {
	Bytes      uint64     `json:"bytes"`
	Iterations uint64     `json:"iterations"`
	Bandwidth  *Bandwidth `json:"bandwidth,omitempty"`
	Latency    *Latency   `json:"latency,omitempty"`
}

// Bandwidth is in the unit that Settings names.
type Bandwidth struct {
	Peak        float64 `json:"peak,omitempty"` // 0 if it was not measured
	Average     float64 `json:"average"`
	MessageRate float64 `json:"mpps"`
}

// Latency is in microseconds: half a round trip for sends and writes, and a whole one for the rest.
type Latency struct {
	Average       float64 `json:"average_usec"`
	*Distribution         // of a counted test
	// PerSecond is the number of round trips, in a timed test.
	PerSecond float64  `json:"tps,omitempty"`
	Histogram []Bucket `json:"histogram"`
}

// A Distribution holds the figures that need every sample.
type Distribution struct {
	Min       float64 `json:"min_usec"`
	Max       float64 `json:"max_usec"`
	Typical   float64 `json:"median_usec"`
	Deviation float64 `json:"stdev_usec"`
	P99       float64 `json:"p99_usec"`
	P999      float64 `json:"p99_9_usec"`
}

// A Bucket counts the latencies from From up to but not including To.
type Bucket struct {
	From  float64 `json:"from_usec"`
	To    float64 `json:"to_usec"`
	Count uint64  `json:"count"`
}

// The values of -A.
const (
	FetchAddName    = "FETCH_AND_ADD"
	CompareSwapName = "CMP_AND_SWAP"
)

// describe fills in the report but for its results, and prints the head of the table.
func (s *session) describe() error {
	r := &s.report
	r.Test, r.Results = s.Test.String(), []Result{}
	for i := range s.lanes {
		r.Local, r.Remote = append(r.Local, s.lanes[i].local), append(r.Remote, s.lanes[i].remote)
	}
	r.Settings = Settings{
		Device: s.host.device.Name(), Port: s.host.port.Number, LinkLayer: rendezvous.LinkLayer(s.host.device, s.host.port), Connection: s.connection().name,
		MTU: s.MTU, QPs: s.QPs, TxDepth: s.TxDepth, RxDepth: s.RxDepth, PostList: s.PostList, CQMod: s.CQMod, Inline: s.Inline, Reads: s.Reads,
		Bidirectional: s.Bidirectional, Events: s.Events, PeerVersion: s.version,
	}
	if r.Settings.LinkLayer == "InfiniBand" {
		attr, err := s.lanes[0].qp.Query()
		if err != nil {
			return err
		}
		r.Settings.PKeyIndex = new(attr.PKeyIndex)
	}
	if s.host.sendsGID {
		r.Settings.GIDIndex = new(s.source.Index)
	}
	if s.Duration > 0 {
		r.Settings.Duration, r.Settings.Margin = s.Duration.Seconds(), s.Margin.Seconds()
	}
	if !s.Test.Latency {
		r.Settings.Unit, _ = s.unit()
	}
	if s.Test.Verb == Atomic {
		r.Settings.AtomicType = map[bool]string{false: FetchAddName, true: CompareSwapName}[s.CompareSwap]
	}
	s.printHead()
	return s.table.Flush()
}
