package cluster

import (
	"fmt"
	"strconv"
	"strings"
)

// ControlPort is the serial port on which a host talks to the Coordinator,
// whatever becomes of its network. One process at a time can open it.
//
// The protocol is lines of words, so that a shell can speak it. A host sends a
// Request and reads up to the Reply with its ID. It may also send Failed or
// Crash, which have no reply.
const ControlPort = "/dev/cluster"

// A Verb says what a host asks for.
type Verb string

// The verbs. The first three wait until every host that has power asks the same.
const (
	Meet   Verb = "meet"   // returns every host's value
	Begin  Verb = "begin"  // first boots the hosts that have lost their power
	Cut    Verb = "cut"    // then cuts the power of the host whose rank is the value
	Failed Verb = "failed" // fails the run, and sends the other hosts an Alarm
	Crash  Verb = "crash"  // cuts the sender's power
)

// When hosts wait for different things, the deepest requests are refused. So
// those hosts give up what they are in, and catch up with the ones that have left it.
const (
	DepthPackage = 1 // the end of a package's tests
	DepthCommand = 2 // a shell's barrier, or the beginning of a test; what is in a test is deeper
)

// NoValue stands for the value of a host that has none to give, or no power.
const NoValue = "-"

// A Request is a host's arrival at a meeting.
type Request struct {
	Verb  Verb
	ID    string // one word, which the reply repeats
	Depth int
	Value string // one word
	Label string // names the meeting, in messages too
}

func (r Request) String() string {
	return fmt.Sprint(r.Verb, " ", r.ID, " ", r.Depth, " ", r.Value, " ", r.Label)
}

func parseRequest(line string) Request {
	var words [5]string
	copy(words[:], strings.SplitN(line, " ", len(words)))
	depth, _ := strconv.Atoi(words[2]) // Failed and Crash have none
	return Request{Verb: Verb(words[0]), ID: words[1], Depth: depth, Value: words[3], Label: words[4]}
}

// An Outcome says how a meeting went.
type Outcome string

// The outcomes.
const (
	Met     Outcome = "met"     // the text is each host's value, in the order of ranks
	Refused Outcome = "refused" // the text says what another host is doing instead
	Missed  Outcome = "missed"  // the meeting took place before this host booted again
	Alarm   Outcome = "alarm"   // answers no request: the text says which host has failed
)

// A Reply is a line from the Coordinator.
type Reply struct {
	ID      string
	Outcome Outcome
	Text    string
}

func (r Reply) String() string { return fmt.Sprint(r.ID, " ", r.Outcome, " ", r.Text) }

// ParseReply undoes Reply.String.
func ParseReply(line string) Reply {
	var words [3]string
	copy(words[:], strings.SplitN(line, " ", len(words)))
	return Reply{ID: words[0], Outcome: Outcome(words[1]), Text: words[2]}
}
