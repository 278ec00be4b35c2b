package soak

import (
	"fmt"
	"maps"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A trouble records when something was broken on purpose, which excuses the sessions of that time.
type trouble struct {
	mu      sync.Mutex
	ongoing bool
	ended   time.Time
}

func (r *trouble) begin() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.ongoing = true
}

func (r *trouble) end() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.ongoing, r.ended = false, time.Now()
}

func (r *trouble) since(then time.Time) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.ongoing || !r.ended.Before(then)
}

// A network is the link between the clients and the servers. That of a user's own machine is left alone.
type network struct {
	t *testing.T
	*site
	trouble trouble
	netem   bool
	flaps   int
}

// newNetwork installs netem ahead of all traffic, and for good. While a qdisc is being
// replaced, or a link is down, sending a packet returns an error. At that rxe fails the
// queue pair, even the connection manager's own, which nothing brings back.
func newNetwork(t *testing.T, s *site) *network {
	n := &network{t: t, site: s, netem: s.cluster != nil || testbed.Guest() && testbed.CanCut(s.clients.Node, s.servers.Node)}
	if n.netem {
		n.tc("replace", impairment{}.String())
		t.Cleanup(func() { n.tc("del", "") })
	}
	return n
}

type disturbance struct {
	name    string
	lastFor func(time.Duration)
}

// An impairment has the percentage of packets that meet each fate.
type impairment struct{ loss, duplicate, corrupt, late int }

var impairments = map[string]impairment{
	"2% lost": {loss: 2}, "5% duplicated": {duplicate: 5}, "10% reordered": {late: 10}, "2% corrupted": {corrupt: 2}, "all four at once": {1, 1, 1, 5},
}

// String names every setting, since netem keeps those that a change leaves out.
func (i impairment) String() string {
	order := "delay 0ms reorder 0%"
	if i.late > 0 {
		order = fmt.Sprintf("delay 2ms reorder %d%%", 100-i.late)
	}
	return fmt.Sprintf("netem limit 100000 loss %d%% duplicate %d%% corrupt %d%% %s", i.loss, i.duplicate, i.corrupt, order)
}

// disturbances returns what may be done to the link. The last leaves it sound.
func (n *network) disturbances() (all []disturbance) {
	switch {
	case !testbed.Real():
		return []disturbance{{"partition", n.partition}}
	case !testbed.Guest():
		return nil
	case !n.netem:
		return []disturbance{{"link flap", n.flap}}
	}
	for _, name := range slices.Sorted(maps.Keys(impairments)) {
		all = append(all, disturbance{name, func(length time.Duration) { n.impair(impairments[name], length) }})
	}
	return append(all, disturbance{"link cut", n.cut})
}

// upsets counts the packets that rxe has got twice or out of order, as it does under each impairment.
func (n *network) upsets() (count uint64) {
	if !n.netem {
		return 0
	}
	for _, node := range n.nodes() {
		counters, err := node.Device.Counters(0)
		expect.OK(n.t, err)
		count += counters["duplicate_request"] + counters["out_of_seq_request"]
	}
	return count
}

func (n *network) partition(length time.Duration) {
	defer testbed.Cut(n.t, n.clients.Node, n.servers.Node)()
	time.Sleep(length)
}

func (n *network) impair(i impairment, length time.Duration) {
	n.tc("change", i.String())
	time.Sleep(length)
}

// outage is by turns longer and shorter than a connection's retries last.
func (n *network) outage() time.Duration {
	n.flaps++
	return []time.Duration{300 * time.Millisecond, 4 * time.Second}[n.flaps%2]
}

func (n *network) cut(time.Duration) {
	n.impair(impairment{loss: 100}, n.outage())
	n.impair(impairment{}, 0)
}

func (n *network) flap(length time.Duration) {
	link := "link set " + n.servers.Device.Info().Netdev
	n.batch("ip", link+" down\n")
	time.Sleep(n.outage())
	n.batch("ip", link+" up\n")
	testbed.Await(n.t, "the link to come back", func() bool { return usable(n.clients.Node) && usable(n.servers.Node) })
	time.Sleep(length) // for the neighbours, which the kernel has forgotten
}

func usable(node *testbed.Node) bool {
	port, _ := node.Device.Port(0) // an error leaves it down
	gids, _ := node.Device.GIDs(0)
	return port.State == uverbs.PortActive && slices.ContainsFunc(gids, func(gid uverbs.GID) bool { return gid.Addr == node.Addr })
}

func (n *network) tc(verb, qdisc string) {
	var lines strings.Builder
	for _, node := range n.nodes() {
		fmt.Fprintf(&lines, "qdisc %s dev %s root %s\n", verb, node.Device.Info().Netdev, qdisc)
	}
	n.batch("tc", lines.String())
}

func (n *network) batch(program, lines string) {
	cmd := exec.Command(program, "-batch", "-")
	cmd.Stdin = strings.NewReader(lines)
	if output, err := cmd.CombinedOutput(); err != nil {
		n.t.Fatalf("%s: %v\n%s%s", program, err, lines, output)
	}
}
