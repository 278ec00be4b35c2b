package uverbs

import (
	"errors"
	"maps"
	"slices"

	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/internal/token"
	"github.com/pureverbs/pureverbs/work"
)

// AHConfig configures an address handle.
type AHConfig struct {
	_ struct{}

	Port   int // that of the queue pairs that will use it; by default the first active one
	Source GID // by default the address on the route to the peer
	Path   Path
}

// An AH is an address handle: the way to one port or multicast group, for UD, SRD
// and DC. It must stay open until the requests that use it have completed.
//
// On SRD, a peer can read and write only while the PD has an AH for that peer's GID.
type AH struct {
	node  node
	route uint32
}

// NewAH creates an address handle for the GID and LID of remote. On RoCE it waits
// up to a second for the peer's link-layer address.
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

// destroyAH empties the rings of a device that names senders by their handles' numbers, before another handle can get this one's.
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

// Dest returns the destination of a request to a UD or SRD queue pair at the handle's
// address. The arguments are those of its Endpoint, or MulticastQPN for a group.
func (a *AH) Dest(qpn, qkey uint32) work.Dest {
	if qpn > max24Bits {
		return work.Dest{} // refused when it is posted
	}
	return work.Dest(token.NewDest(a.route, qpn, qkey))
}

// DCDest returns the destination of a request to the DC target with the given
// number, which is the QPN of its Endpoint, and the key of its TargetConfig.
func (a *AH) DCDest(target uint32, key uint64) work.Dest {
	if target > max24Bits {
		return work.Dest{} // refused when it is posted
	}
	return work.Dest(token.NewDCDest(a.route, target, key))
}

// Close destroys the handle. Its Dest values are refused from then on.
func (a *AH) Close() error { return a.node.close() }
