package uverbs

import (
	"errors"
	"maps"
	"slices"

	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/internal/token"
	"github.com/pureverbs/pureverbs/work"
)

// AHConfig configures an address handle. The zero value works.
type AHConfig struct {
	_ struct{}

	// Port is the local port of the queue pairs that will use the handle. By default it is the first active one.
	Port int
	// Source selects the local address. By default it is the one on the route to the peer.
	Source GID
	// Path says how the packets are marked.
	Path Path
}

// An AH is an address handle: the address of a peer's port or of a multicast group, with the path that leads there.
// Requests on UD, SRD and DC name their destination through one. It must stay open until the requests that use it
// have completed.
//
// On SRD, a peer can read and write this side's memory only while the PD has an AH for that peer's GID.
type AH struct {
	node  node
	route uint32
}

// NewAH creates an address handle for the port whose GID and LID are in remote. On RoCE it waits up to a second
// while the kernel finds the peer's link-layer address.
func (p *PD) NewAH(remote Endpoint, config AHConfig) (*AH, error) {
	d := p.Device()
	a := &AH{}
	var handle uint32
	a.node = node{kind: kindAH, name: d.node.name + " AH", release: func() error {
		p.routes.Remove(a.route)
		return d.destroyAH(handle)
	}}
	err := p.node.create("create AH", &a.node, nil, func() error {
		port, err := d.port(config.Port)
		if err != nil {
			return err
		}
		route, err := d.newRoute(port, config.Source, remote, config.Path)
		if err != nil {
			return err
		}
		var vector provider.Vector
		spec := provider.AHSpec{PD: p.id, Attr: route.attr, Ethernet: port.Ethernet, GIDType: uint32(route.source.Type - 1)}
		d.renumbering.RLock()
		handle, vector, err = d.provider.NewAH(spec)
		d.renumbering.RUnlock()
		if err != nil {
			return d.explainRoute(err, route)
		}
		if a.route, err = p.routes.Add(vector); err != nil {
			return errors.Join(err, d.kernel.DestroyAH(handle))
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return a, nil
}

// destroyAH destroys an address handle. Some devices name the sender of a message by the number of its handle. On
// those it also empties the CQs' rings, before another handle can get that number.
func (d *Device) destroyAH(handle uint32) error {
	if !d.caps.NamesSendersByAH {
		return d.kernel.DestroyAH(handle)
	}
	d.renumbering.Lock()
	defer d.renumbering.Unlock()
	err := d.kernel.DestroyAH(handle)
	d.node.mu.Lock()
	children := slices.Collect(maps.Keys(d.node.children))
	d.node.mu.Unlock()
	for _, child := range children {
		if child.stash != nil {
			_ = child.stash() // a dead queue is never polled again
		}
	}
	return err
}

// Dest returns the work.Send.Dest that leads to a UD or SRD queue pair at the handle's address. Pass the QPN and
// the QKey of that queue pair's [Endpoint]. For a multicast group, qpn is [MulticastQPN].
func (a *AH) Dest(qpn, qkey uint32) work.Dest {
	if qpn > max24Bits {
		return work.Dest{} // refused when it is posted
	}
	return work.Dest(token.NewDest(a.route, qpn, qkey))
}

// DCDest returns the work.Send.Dest that leads to a DC target at the handle's address. Pass the QPN of the target's
// [Endpoint], and the Key of its [TargetConfig].
func (a *AH) DCDest(qpn uint32, key uint64) work.Dest {
	if qpn > max24Bits {
		return work.Dest{} // refused when it is posted
	}
	return work.Dest(token.NewDCDest(a.route, qpn, key))
}

// Close destroys the handle. From then on, a post refuses every Dest that the handle has made.
func (a *AH) Close() error { return a.node.close() }
