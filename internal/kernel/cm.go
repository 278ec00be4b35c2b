package kernel

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/pureverbs/pureverbs/abi"
)

// A CMSystem is the part of a System that the connection manager needs.
type CMSystem interface {
	// OpenCM opens a channel to the connection manager.
	OpenCM() (CMFile, error)
	// InterfaceIndex returns the index of the network interface with the given name.
	InterfaceIndex(name string) (int, error)
	// CurrentName follows a device through renaming.
	CurrentName(Device) (string, error)
}

// A CMFile is an open channel to the connection manager. Its methods may be called
// concurrently, also during and after Close.
type CMFile interface {
	// Do runs a command. in has no header, and its one address is left zero: target
	// is what that points at, which is the response or the value of an option.
	Do(command uint32, in, target []byte) error
	// Next parks until it can return an event. Close wakes it.
	Next(*abi.UCMEventResp) error
	// Close destroys whatever is left on the channel.
	Close() error
}

// The reasons in a rejection, from the InfiniBand specification.
const (
	RejectTimeout    = 4
	RejectNoListener = 8
	RejectStale      = 10
	RejectInvalidMTU = 26
	RejectByProgram  = 28
)

// The bytes of private data in each message. The receiver always gets that many.
const (
	ConnectDataSize = 56
	AcceptDataSize  = 196
	RejectDataSize  = 148
)

// A CMID is one of a channel's identifiers, which is to the connection manager
// what a socket is to TCP. The kernel reuses the number of a destroyed one at once.
type CMID struct {
	File   CMFile
	Number uint32
}

// NewCMID creates an identifier for reliable connections. Its events carry uid.
func NewCMID(file CMFile, uid uint64) (CMID, error) {
	var resp abi.UCMCreateIDResp
	err := file.Do(abi.UCMCmdCreateID, Bytes(&abi.UCMCreateID{UID: uid, PS: abi.PSTCP, QPType: abi.QPTRC}), Bytes(&resp))
	return CMID{file, resp.ID}, err
}

// Destroy rejects or disconnects as the state demands, and discards unread events.
func (id CMID) Destroy() error {
	return id.File.Do(abi.UCMCmdDestroyID, Bytes(&abi.UCMDestroyID{ID: id.Number}), Bytes(new(abi.UCMDestroyIDResp)))
}

// AllowIPv4 lets an IPv6 wildcard take IPv4 too, whatever net.ipv6.bindv6only says.
func (id CMID) AllowIPv4() error {
	return id.setOption(abi.OptionID, abi.OptionIDAFOnly, Bytes(new(int32)))
}

func (id CMID) setOption(level, name uint32, value []byte) error {
	in := abi.UCMSetOption{ID: id.Number, Level: level, Optname: name, Optlen: uint32(len(value))}
	return id.File.Do(abi.UCMCmdSetOption, Bytes(&in), value)
}

// Bind sets the local address.
func (id CMID) Bind(addr SockAddr) error {
	return id.File.Do(abi.UCMCmdBindIP, Bytes(&abi.UCMBindIP{ID: id.Number, Addr: addr.Encode()}), nil)
}

// Listen lets requests arrive, with as many unread ones as the kernel allows.
func (id CMID) Listen() error {
	return id.File.Do(abi.UCMCmdListen, Bytes(&abi.UCMListen{ID: id.Number}), nil)
}

// ResolveAddr starts to find the device and the neighbour that lead to peer.
func (id CMID) ResolveAddr(peer SockAddr, timeout time.Duration) error {
	in := abi.UCMResolveIP{ID: id.Number, DstAddr: peer.Encode(), TimeoutMs: uint32(timeout.Milliseconds())}
	return id.File.Do(abi.UCMCmdResolveIP, Bytes(&in), nil)
}

// ResolveRoute starts to find the path to a resolved address. Call it through AskSubnetManager.
func (id CMID) ResolveRoute(timeout time.Duration) error {
	return id.File.Do(abi.UCMCmdResolveRoute, Bytes(&abi.UCMResolveRoute{ID: id.Number, TimeoutMs: uint32(timeout.Milliseconds())}), nil)
}

// AskSubnetManager repeats resolveRoute while it fails with EAGAIN, for at most limit. After every event of an
// InfiniBand port, such as a change of its partitions, the kernel forgets the way to the subnet manager, and refuses
// all queries until it has found that again.
func AskSubnetManager(ctx context.Context, limit time.Duration, resolveRoute func() error) error {
	const pause = 10 * time.Millisecond
	for start := time.Now(); ; {
		err := resolveRoute()
		if !errors.Is(err, syscall.EAGAIN) || time.Since(start) >= limit {
			return err
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return fmt.Errorf("%w: %w", ctx.Err(), err)
		}
	}
}

// A CMRoute is the two ends of an identifier, and its device if it has one.
type CMRoute struct {
	Local, Remote SockAddr
	Device        DeviceKey
	Port          int
	Path          abi.PathRec // once the route is resolved, and for a request
}

// A DeviceKey tells a device from every other that the machine has or had.
type DeviceKey struct {
	Index int // -1 if unknown
	GUID  uint64
}

// Matches reports whether k is the key of dev.
func (k DeviceKey) Matches(dev Device) bool {
	return k.GUID == dev.GUID && (k.Index == dev.Index || k.Index < 0 || dev.Index < 0)
}

// Route returns the identifier's addresses and device.
func (id CMID) Route() (CMRoute, error) {
	// A kernel that does not report the index leaves it alone.
	resp := abi.UCMQueryRouteResp{IBDevIndex: ^uint32(0)}
	err := id.File.Do(abi.UCMCmdQueryRoute, Bytes(&abi.UCMQuery{ID: id.Number}), Bytes(&resp))
	return CMRoute{
		Local: DecodeSockAddr(resp.SrcAddr), Remote: DecodeSockAddr(resp.DstAddr), Port: int(resp.PortNum), Path: resp.IBRoute[0],
		Device: DeviceKey{Index: int(int32(resp.IBDevIndex)), GUID: abi.BE64(resp.NodeGUID).Host()},
	}, err
}

// QPAttr returns what the kernel suggests for a queue pair's move to state.
func (id CMID) QPAttr(state uint32) (resp abi.QPAttr, err error) {
	err = id.File.Do(abi.UCMCmdInitQPAttr, Bytes(&abi.UCMInitQPAttr{ID: id.Number, QPState: state}), Bytes(&resp))
	return resp, err
}

// Connect sends a request.
func (id CMID) Connect(param abi.UCMConnParam) error {
	return id.File.Do(abi.UCMCmdConnect, Bytes(&abi.UCMConnect{ID: id.Number, ConnParam: param}), nil)
}

// Accept answers a request. Only from then on has the identifier events, which carry uid.
func (id CMID) Accept(uid uint64, param abi.UCMConnParam) error {
	return id.File.Do(abi.UCMCmdAccept, Bytes(&abi.UCMAccept{ID: id.Number, UID: uid, ConnParam: param}), nil)
}

// Confirm tells the side that accepted that this side is ready too.
func (id CMID) Confirm() error { return id.Accept(0, abi.UCMConnParam{}) }

// Reject refuses a request.
func (id CMID) Reject(data []byte) error {
	in := abi.UCMReject{ID: id.Number}
	in.PrivateDataLen = uint8(copy(in.PrivateData[:], data))
	return id.File.Do(abi.UCMCmdReject, Bytes(&in), nil)
}

// Disconnect starts a disconnection, or answers the peer's.
func (id CMID) Disconnect() error {
	return id.File.Do(abi.UCMCmdDisconnect, Bytes(&abi.UCMDisconnect{ID: id.Number}), nil)
}
