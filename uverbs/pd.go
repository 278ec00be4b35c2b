package uverbs

import (
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/internal/region"
)

// A PD is a protection domain. A queue pair can use only the regions, windows and address handles of its own PD.
// Likewise, its peer can access only the regions and windows of that PD.
type PD struct {
	node    node
	id      provider.PD
	regions region.Index
	routes  provider.Routes
	windows windowSet
}

// NewPD creates a protection domain.
func (d *Device) NewPD() (*PD, error) {
	p := &PD{}
	p.node = node{kind: kindPD, name: d.node.name + " PD", release: func() error { return d.kernel.DeallocPD(p.id.Handle) }}
	err := d.node.create("create PD", &p.node, nil, func() (err error) {
		p.id, err = d.provider.AllocPD()
		return err
	})
	if err != nil {
		return nil, err
	}
	return p, nil
}

// Device returns the device on which the protection domain was made.
func (p *PD) Device() *Device { return p.node.device }

// Close closes every object of the protection domain, and then the domain.
func (p *PD) Close() error { return p.node.close() }
