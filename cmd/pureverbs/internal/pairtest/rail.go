package pairtest

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/rendezvous"
	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/tuning"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// A rail is one host's end of a rail that is being tested.
type rail struct {
	*channel
	route  route
	share  float64 // of the run
	result Result

	port     *Port
	way      session.Way
	settings uverbs.ConnectConfig // for every queue pair
	// reliable is RC, or SRD on a device that has no RC.
	reliable    uverbs.Transport
	own, theirs abilities
}

// abilities are what a host can do on its end of a rail.
type abilities struct {
	MTU int `json:"mtu"`
	// Ops has, for each transport, the bit 1<<op of each of its operations.
	Ops map[string]uint32 `json:"ops"`
	SRQ bool              `json:"srq"`
	// IPs are the addresses at which the connection manager serves the port.
	IPs []netip.Addr `json:"ips"`
}

var transports = []uverbs.Transport{uverbs.RC, uverbs.SRD, uverbs.DCI, uverbs.UC, uverbs.UD}

// supports reports whether both ends have an operation on a transport.
func (r *rail) supports(transport uverbs.Transport, op work.Op) bool {
	return r.own.Ops[transport.String()]&r.theirs.Ops[transport.String()]&(1<<op) != 0
}

// test runs the tests of one rail, until one shows that the others would only wait in vain.
func (r *rail) test(ports []*Port, offers []offer) Result {
	r.result = Result{
		LeaderPort: r.route.Leader.Port, FollowerPort: r.route.Follower.Port, LeaderGID: r.route.Leader.GID, FollowerGID: r.route.Follower.GID,
	}
	if failure := r.runStage(func(s *stage) error { return r.agree(s, ports, offers) }); failure != nil || r.err != nil {
		r.record("set up", failure)
		return r.result
	}
	if !r.record("small message", r.runStage(r.reach)) || !r.record("full packet", r.findMTU()) {
		return r.result
	}
	tests := r.tests()
	for _, t := range tests {
		failure := r.runStage(t.run)
		if failure != nil && failure.Cause == CauseLost { // an unreliable transport may lose a message on a sound network too
			failure = r.runStage(t.run)
			if failure == nil {
				r.warn("%s lost a message, and passed at the second attempt", t.name)
			}
		}
		r.done += r.share / float64(len(tests))
		if !r.record(t.name, failure) && failure != nil && failure.Cause == CauseStalled {
			break
		}
	}
	return r.result
}

type test struct {
	name string
	run  func(*stage) error
}

// tests lists those that both ends can run.
func (r *rail) tests() (list []test) {
	add := func(possible bool, name string, run func(*stage) error) {
		if possible {
			list = append(list, test{name, run})
		}
	}
	for _, transport := range transports {
		add(r.supports(transport, work.OpSend), fmt.Sprint(transport, " operations"), func(s *stage) error { return r.everyOperation(s, transport) })
	}
	add(r.reliable == uverbs.RC && r.own.SRQ && r.theirs.SRQ, "shared receive queue", r.sharedReceives)
	add(r.supports(uverbs.RC, work.OpBind), "memory windows", r.windows)
	add(r.reliable == uverbs.RC && len(r.own.IPs) > 0 && len(r.theirs.IPs) > 0, "connection manager", r.throughManager)
	add(r.reliable == uverbs.RC, "meeting over TCP", r.byHandshake)
	add(true, "many threads", r.manyThreads)
	add(true, "whole at completion", r.wholeAtCompletion)
	add(true, "latency", r.latency)
	add(true, "bandwidth", r.bandwidth)
	return list
}

// record adds the outcome of a test to the result, and reports whether it has passed.
func (r *rail) record(name string, failure *Failure) bool {
	if failure == nil {
		r.result.Passed = append(r.result.Passed, name)
		return r.err == nil
	}
	if failure.Cause == causeSkipped {
		r.warn("the test %q was left out: %s", name, failure.Detail)
		return false
	}
	var linkLayer string
	if r.port != nil {
		linkLayer = r.port.LinkLayer
	}
	failure.Test, failure.Remedy = name, remedy(failure.Cause, linkLayer)
	if failure.Cause == CauseUnreachable && linkLayer == ethernet && r.route.Leader.GID.IsLinkLocalUnicast() {
		failure.Remedy = "only link-local addresses were left to try, so first give both interfaces IP addresses that reach each other; then " + failure.Remedy
	}
	r.result.Failures = append(r.result.Failures, *failure)
	return false
}

func (r *rail) warn(format string, args ...any) {
	r.result.Warnings = append(r.result.Warnings, fmt.Sprintf(format, args...))
}

// agree finds this host's end of the route, and what the two ends have in common.
func (r *rail) agree(s *stage, ports []*Port, offers []offer) (err error) {
	near, far := r.route.Leader, r.route.Follower
	if !r.leads {
		near, far = far, near
	}
	index := namesake(offers, near.Port)
	if index < 0 || !offers[index].usable() {
		return fmt.Errorf("%w: it has chosen the port %q, which was not offered", rendezvous.ErrMalformed, near.Port)
	}
	r.port = ports[index]
	if r.way, err = offers[index].ends.WayBack(near.GID, far.GID, r.route.PKey); err != nil {
		return err
	}
	device := r.port.device
	// Eight attempts must fit into Timeout, also after the device has rounded their length up to a power of two.
	r.settings, r.reliable = uverbs.ConnectConfig{Path: r.config.Path, AckTimeout: r.config.Timeout / 16}, uverbs.SRD
	if device.Features().Ordered {
		r.settings, r.reliable = r.way.Complete(s.ctx, device, r.settings), uverbs.RC
	}
	_, mtu, err := device.Source(r.port.number, r.way.Source, r.way.Peer)
	if err != nil {
		return err
	}
	r.own = abilities{MTU: tuning.Smaller(mtu, r.settings.MTU), Ops: operationsOf(device), SRQ: device.Features().SRQ}
	if r.own.IPs, err = r.managedAddresses(); err != nil {
		return err
	}
	if r.theirs, err = swap(s, r.own); err != nil {
		return err
	}
	if !slices.Contains(tuning.MTUs[:], r.theirs.MTU) || !r.supports(r.reliable, work.OpSend) {
		return fmt.Errorf("%w: it has the MTU %d and the operations %v", rendezvous.ErrMalformed, r.theirs.MTU, r.theirs.Ops)
	}
	r.settings.MTU = min(r.own.MTU, r.theirs.MTU)
	r.result.MTU = r.settings.MTU
	if r.own.MTU != r.theirs.MTU {
		r.warn("the two ports have the MTUs %d and %d, so both use the smaller; give their interfaces the same", r.settings.MTU, max(r.own.MTU, r.theirs.MTU))
	}
	return nil
}

// userSettings are for a connection whose path the library chooses.
func (r *rail) userSettings() uverbs.ConnectConfig {
	path := uverbs.Path{TrafficClass: r.config.Path.TrafficClass, ServiceLevel: r.config.Path.ServiceLevel}
	return uverbs.ConnectConfig{Path: path, AckTimeout: r.settings.AckTimeout, MTU: r.settings.MTU}
}

func operationsOf(device *uverbs.Device) map[string]uint32 {
	ops := map[string]uint32{}
	for _, transport := range transports {
		for op := range work.OpRecv {
			if device.Supports(transport, op) {
				ops[transport.String()] |= 1 << op
			}
		}
	}
	return ops
}
