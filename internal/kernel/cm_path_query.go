package kernel

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"net/netip"
	"syscall"
	"time"

	"github.com/pureverbs/pureverbs/abi"
)

// A PathQuery names the two ends of a path.
type PathQuery struct {
	// Source and Peer are GIDs. On RoCE, Ifindex is the interface of Source.
	Source, Peer netip.Addr
	Ifindex      int
	// PKey is the partition on InfiniBand, and 0 on RoCE.
	PKey uint16
	// TrafficClass, unless it is 0, replaces the port's default.
	TrafficClass uint8
}

// QueryPath returns the path that the connection manager would give a connection. On RoCE that has the
// port's default traffic class and the VLAN priority for it. On InfiniBand it is the subnet manager's.
// Nothing is sent to the peer's program.
func QueryPath(ctx context.Context, system System, query PathQuery) (abi.PathRec, error) {
	file, err := system.OpenCM()
	if err != nil {
		return abi.PathRec{}, err
	}
	stop := context.AfterFunc(ctx, func() { _ = file.Close() }) // wakes Next
	route, err := query.run(ctx, file)
	if !stop() {
		return abi.PathRec{}, ctx.Err()
	}
	return route.Path, errors.Join(err, file.Close())
}

// queryTimeout is how long the kernel asks for the neighbour, and then for the path.
const queryTimeout = 2 * time.Second

func (q PathQuery) run(ctx context.Context, file CMFile) (CMRoute, error) {
	id, err := NewCMID(file, 1)
	if err != nil {
		return CMRoute{}, err
	}
	resolve := q.resolveIP
	if q.PKey != 0 {
		resolve = q.resolveGID
	}
	err = awaitStep(file, resolve(id))
	if err == nil {
		err = awaitStep(file, AskSubnetManager(ctx, queryTimeout, func() error { return id.ResolveRoute(queryTimeout) }))
	}
	if err != nil {
		return CMRoute{}, err
	}
	return id.Route()
}

// awaitStep waits for the event of a command that has started.
func awaitStep(file CMFile, started error) error {
	if started != nil {
		return started
	}
	var event abi.UCMEventResp
	if err := file.Next(&event); err != nil {
		return err
	}
	if event.Event == abi.CMEventAddrResolved || event.Event == abi.CMEventRouteResolved {
		return nil
	}
	return cmp.Or(syscall.Errno(-int32(event.Status)), syscall.ENODEV)
}

func (q PathQuery) resolveIP(id CMID) error {
	if q.TrafficClass != 0 {
		if err := id.setOption(abi.OptionID, abi.OptionIDTOS, []byte{q.TrafficClass}); err != nil {
			return err
		}
	}
	source, peer := SockAddr{Addr: q.Source}, SockAddr{Addr: q.Peer}
	if q.Source.Is6() && q.Source.IsLinkLocalUnicast() {
		source.Scope, peer.Scope = q.Ifindex, q.Ifindex
	}
	if err := id.Bind(source); err != nil {
		return err
	}
	return id.ResolveAddr(peer, queryTimeout)
}

// resolveGID uses InfiniBand's own address family, which needs no IP address.
func (q PathQuery) resolveGID(id CMID) error {
	const familyInfiniBand, size, pkeyOffset, classOffset, gidOffset = 27, 48, 2, 4, 8 // of sockaddr_ib
	const classShift = 20
	encode := func(gid netip.Addr) (raw [128]byte) {
		binary.NativeEndian.PutUint16(raw[:], familyInfiniBand)
		binary.BigEndian.PutUint16(raw[pkeyOffset:], q.PKey)
		binary.BigEndian.PutUint32(raw[classOffset:], uint32(q.TrafficClass)<<classShift)
		copy(raw[gidOffset:], gid.AsSlice())
		return raw
	}
	in := abi.UCMResolveAddr{
		ID: id.Number, TimeoutMs: uint32(queryTimeout.Milliseconds()), SrcSize: size, DstSize: size, SrcAddr: encode(q.Source), DstAddr: encode(q.Peer),
	}
	return id.File.Do(abi.UCMCmdResolveAddr, Bytes(&in), nil)
}
