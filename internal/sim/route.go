package sim

import (
	"net/netip"
	"syscall"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/kernel"
)

// A route is the way to a peer: an address handle, or the path of a connected queue pair.
type route struct {
	domain       *domain
	number       uint32 // of an address handle
	source, dest netip.Addr
	grh          abi.GlobalRoute
}

// newRoute fails as the kernel does when it cannot resolve the neighbour.
func newRoute(pd *domain, grh abi.GlobalRoute, isGlobal, port uint8) (route, error) {
	d := pd.device
	switch {
	case isGlobal == 0 || port != portNumber:
		return route{}, syscall.EINVAL
	case int(grh.SGIDIndex) >= len(d.gids):
		return route{}, syscall.ENODATA
	}
	r := route{domain: pd, source: d.gids[grh.SGIDIndex], dest: netip.AddrFrom16(grh.DGID).Unmap(), grh: grh}
	switch {
	case r.dest.IsMulticast():
	case r.dest.IsUnspecified() || r.source.Is4() != r.dest.Is4():
		return route{}, syscall.EINVAL
	case d.fabric.find(r.dest) == nil:
		return route{}, syscall.ENETUNREACH
	}
	return r, nil
}

// device returns the device at the far end, or nil if packets do not reach one.
func (r *route) device() *Device {
	near := r.domain.device
	if far := near.fabric.byAddr[r.dest]; far != nil && near.fabric.connected(near, far) {
		return far
	}
	return nil
}

func (f *file) createAH(in abi.CreateAH, c *kernel.Command) (resp abi.CreateAHResp, err error) {
	pd := lookup[*domain](f, in.PDHandle)
	if pd == nil {
		return resp, syscall.EINVAL
	}
	r, err := newRoute(pd, in.Attr.GRH, in.Attr.IsGlobal, in.Attr.PortNum)
	if err != nil {
		return resp, err
	}
	var ok bool
	r.number, ok = f.device.routes.add(&r)
	if !ok {
		return resp, syscall.ENOMEM
	}
	pd.children++
	encode(c.Driver.Out, abi.RxeCreateAHResp{AHNum: r.number})
	return abi.CreateAHResp{AHHandle: f.add(&r)}, nil
}

func (*route) refusal() error { return nil }

func (r *route) release() {
	delete(r.domain.device.routes.items, r.number)
	r.domain.children--
}
