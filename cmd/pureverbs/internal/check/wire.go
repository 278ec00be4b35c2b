package check

import (
	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/pairtest"
)

// The records that ranks give to the meeting, and the first message between two of them. docs/wire.md describes them.

const (
	wireVersion = 1
	purpose     = "check"
)

// An introduction is what all ranks must know of each other.
type introduction struct {
	Version int `json:"version"`
	// Identity is equal for ranks that have the same ports of the same host.
	Identity string `json:"identity"`
	Usable   bool   `json:"usable"` // whether it has a port to test
	TCPPort  uint16 `json:"tcp_port"`
	// Token keeps strangers from the rank's TCP port.
	Token    string   `json:"token"`
	Settings Settings `json:"settings"`
}

// A greeting opens the connection of a pair.
type greeting struct {
	Token string `json:"token"` // the listener's
	Round int    `json:"round"`
}

// A roundResult is what the leader of a pair has found.
type roundResult struct {
	Rails []pairtest.Result `json:"rails,omitempty"`
	// Error is that of the pair's control connection.
	Error string `json:"error,omitempty"`
}

type verdict struct {
	Failures int `json:"failures"`
}

// During a round, each rank's record is the percentage that it has done.
const (
	finished = 100
	// withdrawn says that the rank's device hangs. The rank stays at the meeting, of which it may be the hub, and tests no more.
	withdrawn = -1
)
