package transfer

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/tally"
)

// A Rail is a snapshot of the path from a local port to one of a peer's ports.
type Rail struct {
	_ struct{}

	// Local and Remote name the two devices, followed by the port's number unless that is 1. Remote is empty for a
	// local port that is not paired with any of the peer's.
	Local, Remote string
	// Err is nil while the rail takes work, and otherwise says why it does not.
	Err error
	// Bytes counts what this side's reads and writes have moved. On an EFA that cannot write, the peer carries out
	// writes by reading, and they count on its rails.
	Bytes uint64
}

// A rail is the record of a pair of ports that has been tried. It outlives its links.
type rail struct {
	pair
	local, remote string
	links         int // that are up
	err           error
	bytes         uint64
}

func (r *rail) String() string { return r.local + " to " + r.remote }

var (
	errConnecting    = errors.New("it is being connected")
	errNoCounterpart = errors.New("it reaches none of the peer's ports; both need the same kind of fabric and IP version, a route, and on InfiniBand a common partition")
)

func (p *peerPort) err() error { return fmt.Errorf("the peer's %v is down: %s", p, p.trouble) }

// railOf returns the record of a pair of ports, which it creates if need be. The caller holds mu.
func (p *Peer) railOf(ports pair) *rail {
	if i := slices.IndexFunc(p.rails, func(r *rail) bool { return r.pair == ports }); i >= 0 {
		return p.rails[i]
	}
	r := &rail{pair: ports, local: p.engine.ports[ports.own].String(), remote: p.theirs[ports.theirs].String(), err: errConnecting}
	p.rails = append(p.rails, r)
	return r
}

// Rails returns the rails that this side has tried for its own requests, in the order of the local ports. A side that
// did not dial tries none before its first Open.
func (p *Peer) Rails() []Rail {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.listRails()
}

func (p *Peer) listRails() (list []Rail) {
	if p.slots == nil {
		return nil
	}
	for i, port := range p.engine.ports {
		before := len(list)
		for _, r := range p.rails {
			if r.own == i {
				list = append(list, Rail{Local: r.local, Remote: r.remote, Err: p.troubleOf(r), Bytes: r.bytes})
			}
		}
		if len(list) == before {
			trouble := errConnecting
			if len(p.slots[i].candidates) == 0 {
				trouble = errNoCounterpart
			}
			list = append(list, Rail{Local: port.String(), Err: cmp.Or(port.offer.Load().err, trouble)})
		}
	}
	return list
}

func (p *Peer) troubleOf(r *rail) error {
	theirs := &p.theirs[r.theirs]
	switch down := p.engine.ports[r.own].offer.Load().err; {
	case r.links > 0:
		return nil
	case down != nil:
		return down
	case len(theirs.advert) == 0:
		return theirs.err()
	}
	return cmp.Or(p.err, r.err)
}

// withRails adds to cause what is wrong with each rail. The caller holds mu.
func (p *Peer) withRails(cause error) error {
	countedAs := tally.NewError(tally.Cause(cause), cause.Error()) // or Stats could count a rail's trouble instead
	texts, causes := []string{cause.Error()}, []error{countedAs, cause}
	for _, r := range p.listRails() {
		if r.Err != nil && r.Err != p.err {
			name := strings.TrimSuffix(r.Local+" to "+r.Remote, " to ")
			texts, causes = append(texts, fmt.Sprintf("rail %s: %v", name, r.Err)), append(causes, r.Err)
		}
	}
	for j := range p.theirs {
		if port := &p.theirs[j]; len(port.advert) == 0 && !slices.ContainsFunc(p.rails, func(r *rail) bool { return r.theirs == j }) {
			texts = append(texts, port.err().Error())
		}
	}
	return fault.Explain(errors.Join(causes...), "%s", strings.Join(texts, "\n\t"))
}
