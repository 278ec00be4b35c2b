package sim

import (
	"io/fs"
	"slices"
	"sync"
	"syscall"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/kernel"
)

// A manager is a machine's connection manager.
type manager struct {
	ids      map[uint32]*cmID
	free     []uint32 // numbers to use again, as the kernel does at once
	bound    map[uint16][]*cmID
	lastPort uint16
}

// A cmFile is a channel to a manager.
type cmFile struct {
	device *Device
	ready  sync.Cond
	events []cmEvent
	closed bool
}

type cmEvent struct {
	owner *cmID // the listener, for a request
	resp  *abi.UCMEventResp
}

// OpenCM opens a channel to the machine's connection manager.
func (d *Device) OpenCM() (kernel.CMFile, error) {
	d.fabric.mu.Lock()
	defer d.fabric.mu.Unlock()
	if d.cm.ids == nil {
		d.cm.ids, d.cm.bound = map[uint32]*cmID{}, map[uint16][]*cmID{}
	}
	f := &cmFile{device: d}
	f.ready.L = &d.fabric.mu
	d.fabric.usage.Descriptors++
	return f, nil
}

// InterfaceIndex knows the machine's only network interface.
func (*Device) InterfaceIndex(name string) (int, error) {
	if name != netdev {
		return 0, syscall.ENODEV
	}
	return ifindex, nil
}

// CurrentName returns the device's name, which never changes.
func (d *Device) CurrentName(kernel.Device) (string, error) { return d.name, nil }

// FailOver tells the connection manager's users that their link-layer address
// has changed, as Linux does when a bond switches to another port.
func (d *Device) FailOver() {
	d.fabric.mu.Lock()
	defer d.fabric.mu.Unlock()
	for _, id := range d.cm.ids {
		if id.onDevice() {
			id.raise(abi.CMEventAddrChange, 0, nil)
		}
	}
}

// deviceRemoved leaves the identifiers on the device good for nothing but to be destroyed.
func (m *manager) deviceRemoved() {
	for _, id := range m.ids {
		if id.onDevice() {
			id.raise(abi.CMEventDeviceRemoval, 0, nil)
			id.enter(cmRemoved)
			if peer := id.peer; peer != nil && (peer.state == cmRequestSent || peer.state == cmReplySent) {
				peer.send(peer.state, abi.CMEventUnreachable, func() bool { return false }) // its answer will never come
			}
		}
	}
}

func (f *cmFile) newID(uid uint64) *cmID {
	m := &f.device.cm
	id := &cmID{file: f, uid: uid, number: uint32(len(m.ids))}
	if last := len(m.free) - 1; last >= 0 {
		id.number, m.free = m.free[last], m.free[:last]
	}
	m.ids[id.number] = id
	return id
}

func (f *cmFile) Do(command uint32, in, target []byte) error {
	f.ready.L.Lock()
	defer f.ready.L.Unlock()
	if f.closed {
		return fs.ErrClosed
	}
	switch command {
	case abi.UCMCmdCreateID:
		c := decode[abi.UCMCreateID](in)
		if c.PS != abi.PSTCP || c.QPType != abi.QPTRC {
			return syscall.EINVAL
		}
		encode(target, abi.UCMCreateIDResp{ID: f.newID(c.UID).number})
		return nil
	case abi.UCMCmdDestroyID:
		id, err := f.find(decode[abi.UCMDestroyID](in).ID)
		if err == nil {
			id.destroy()
		}
		return err
	}
	number, run := parseCMCommand(command, in, target)
	if run == nil {
		return syscall.ENOSYS
	}
	id, err := f.find(number)
	if err != nil {
		return err
	}
	if id.state == cmRemoved {
		return syscall.ENXIO
	}
	return run(id)
}

func (f *cmFile) find(number uint32) (*cmID, error) {
	switch id := f.device.cm.ids[number]; {
	case id == nil:
		return nil, syscall.ENOENT
	case id.file != f:
		return nil, syscall.EINVAL
	default:
		return id, nil
	}
}

// parseCMCommand returns the identifier that a command names, and what to do with it.
func parseCMCommand(command uint32, in, target []byte) (uint32, func(*cmID) error) {
	switch command {
	case abi.UCMCmdSetOption:
		c := decode[abi.UCMSetOption](in)
		return c.ID, func(id *cmID) error { return id.setOption(c, target) }
	case abi.UCMCmdBindIP:
		c := decode[abi.UCMBindIP](in)
		return c.ID, func(id *cmID) error { return id.bind(kernel.DecodeSockAddr(c.Addr)) }
	case abi.UCMCmdListen:
		c := decode[abi.UCMListen](in)
		return c.ID, func(id *cmID) error { return id.listen(int(c.Backlog)) }
	case abi.UCMCmdResolveIP:
		c := decode[abi.UCMResolveIP](in)
		return c.ID, func(id *cmID) error {
			return id.resolveAddr(kernel.DecodeSockAddr(c.SrcAddr), kernel.DecodeSockAddr(c.DstAddr))
		}
	case abi.UCMCmdResolveRoute:
		return decode[abi.UCMResolveRoute](in).ID, (*cmID).resolveRoute
	case abi.UCMCmdQueryRoute:
		return decode[abi.UCMQuery](in).ID, func(id *cmID) error { encode(target, id.route()); return nil }
	case abi.UCMCmdInitQPAttr:
		c := decode[abi.UCMInitQPAttr](in)
		return c.ID, func(id *cmID) error { return id.suggest(c.QPState, target) }
	case abi.UCMCmdConnect:
		c := decode[abi.UCMConnect](in)
		return c.ID, func(id *cmID) error { return id.connect(c.ConnParam) }
	case abi.UCMCmdAccept:
		c := decode[abi.UCMAccept](in)
		return c.ID, func(id *cmID) error { return id.accept(c.UID, c.ConnParam) }
	case abi.UCMCmdReject:
		c := decode[abi.UCMReject](in)
		return c.ID, func(id *cmID) error { return id.reject(c.PrivateData[:c.PrivateDataLen]) }
	case abi.UCMCmdDisconnect:
		return decode[abi.UCMDisconnect](in).ID, (*cmID).disconnect
	}
	return 0, nil
}

// raise queues an event and returns it. It is lost if the identifier has no uid yet.
func (id *cmID) raise(event uint32, status int32, param *abi.UCMConnParam) *abi.UCMEventResp {
	resp := &abi.UCMEventResp{UID: id.uid, ID: id.number, Event: event, Status: uint32(status)}
	if param != nil {
		*resp.Conn() = *param
	}
	if id.uid != 0 {
		id.file.events = append(id.file.events, cmEvent{id, resp})
		id.file.ready.Signal()
	}
	return resp
}

func (f *cmFile) Next(resp *abi.UCMEventResp) error {
	f.ready.L.Lock()
	defer f.ready.L.Unlock()
	for !f.closed {
		if len(f.events) == 0 {
			f.ready.Wait()
			continue
		}
		event := f.events[0]
		f.events[0], f.events = cmEvent{}, f.events[1:]
		if event.owner.state == cmDestroyed {
			continue
		}
		if event.resp.Event == abi.CMEventConnectRequest {
			event.owner.unread = event.owner.unread[1:]
		}
		*resp = *event.resp
		return nil
	}
	return fs.ErrClosed
}

func (f *cmFile) Close() error {
	f.ready.L.Lock()
	defer f.ready.L.Unlock()
	if f.closed {
		return fs.ErrClosed
	}
	for _, id := range f.device.cm.ids {
		if id.file == f {
			id.destroy()
		}
	}
	f.closed, f.events = true, nil
	f.device.fabric.usage.Descriptors--
	f.ready.Broadcast()
	return nil
}

func (id *cmID) destroy() {
	if id.state == cmDestroyed {
		return
	}
	id.hangUp()
	id.enter(cmDestroyed)
	for _, request := range id.unread {
		request.destroy()
	}
	m, port := &id.file.device.cm, id.local.Port
	m.bound[port] = slices.DeleteFunc(m.bound[port], func(other *cmID) bool { return other == id })
	if len(m.bound[port]) == 0 {
		delete(m.bound, port)
	}
	delete(m.ids, id.number)
	m.free = append(m.free, id.number)
}
