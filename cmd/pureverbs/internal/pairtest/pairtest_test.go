package pairtest

import (
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/rendezvous"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/rdmatest"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

var (
	testConfig               = Config{Timeout: 10 * time.Second}
	leaderAddr, followerAddr = netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("10.0.0.2")
)

// onBoth runs a function as the leader and as the follower.
func onBoth(host func(conn net.Conn, leads bool)) {
	near, far := net.Pipe()
	var follower sync.WaitGroup
	follower.Go(func() { defer far.Close(); host(far, false) })
	defer follower.Wait()
	defer near.Close()
	host(near, true)
}

func testPair(t *testing.T, leader, follower *uverbs.Device) (result Result) {
	onBoth(func(conn net.Conn, leads bool) {
		device := map[bool]*uverbs.Device{true: leader, false: follower}[leads]
		results, err := Run(t.Context(), conn, leads, PortsOf(device, 0), testConfig)
		if err != nil || len(results) != 1 {
			t.Errorf("got %+v, %v", results, err)
		} else if leads {
			result = results[0]
		}
	})
	return result
}

func TestEveryKindOfDevicePasses(t *testing.T) {
	const first, last = "small message, full packet, ", ", many threads, whole at completion, latency, bandwidth"
	const ordered = "UC operations, UD operations, shared receive queue, memory windows, connection manager, meeting over TCP"
	efa := func(config rdmatest.EFAConfig) func(*rdmatest.Fabric, netip.Addr) *uverbs.Device {
		return func(f *rdmatest.Fabric, addr netip.Addr) *uverbs.Device { return f.NewEFA(addr, config) }
	}
	plain, dc := (*rdmatest.Fabric).NewDevice, (*rdmatest.Fabric).NewDCDevice
	for name, c := range map[string]struct {
		leader, follower func(*rdmatest.Fabric, netip.Addr) *uverbs.Device
		tests            string
	}{
		"with DC":            {dc, dc, "RC operations, DCI operations, " + ordered},
		"with DC on one end": {dc, plain, "RC operations, " + ordered},
		"EFA":                {efa(rdmatest.EFAConfig{}), efa(rdmatest.EFAConfig{}), "SRD operations, UD operations"},
		"EFA without writes": {efa(rdmatest.EFAConfig{}), efa(rdmatest.EFAConfig{NoWrites: true}), "SRD operations, UD operations"},
		"EFA without reads":  {efa(rdmatest.EFAConfig{NoReads: true}), efa(rdmatest.EFAConfig{NoReads: true}), "SRD operations, UD operations"},
	} {
		t.Run(name, func(t *testing.T) {
			fabric := rdmatest.NewFabric(t)
			r := testPair(t, c.leader(fabric, leaderAddr), c.follower(fabric, followerAddr))
			if strings.Join(r.Passed, ", ") != first+c.tests+last || r.Failures != nil || r.Warnings != nil || r.GbpsIn <= 0 || r.GbpsOut <= 0 {
				t.Errorf("the result is %+v", r)
			}
		})
	}
}

func TestACutRailEndsAfterItsFirstTest(t *testing.T) {
	fabric := rdmatest.NewFabric(t)
	leader, follower := fabric.NewEFA(leaderAddr, rdmatest.EFAConfig{}), fabric.NewEFA(followerAddr, rdmatest.EFAConfig{})
	fabric.Partition(leaderAddr, followerAddr)
	r := testPair(t, leader, follower)
	if len(r.Failures) != 1 || r.Failures[0].Cause != CauseUnreachable || !strings.Contains(r.Failures[0].Remedy, "security group") || r.Passed != nil {
		t.Errorf("the result is %+v", r)
	}
}

func TestALinkLocalRailThatFailsPointsToTheAddresses(t *testing.T) {
	for gid, hinted := range map[string]bool{"fe80::1": true, "10.0.0.1": false} {
		r := &rail{channel: &channel{}, port: &Port{PortInfo: PortInfo{LinkLayer: ethernet}}, route: route{Leader: routeEnd{GID: netip.MustParseAddr(gid)}}}
		r.record("small message", &Failure{Cause: CauseUnreachable})
		if remedy := r.result.Failures[0].Remedy; strings.Contains(remedy, "IP addresses") != hinted || !strings.Contains(remedy, "cables") {
			t.Errorf("from %s, the remedy is %q", gid, remedy)
		}
	}
}

// onLanes runs body as a stage, with an in-process lane on each end, and returns its failure.
func onLanes(t *testing.T, transport uverbs.Transport, body func(*lane) error) *Failure {
	fabric := rdmatest.NewFabric(t)
	ports := map[bool][]*Port{true: PortsOf(fabric.NewDevice(leaderAddr), 0), false: PortsOf(fabric.NewDevice(followerAddr), 0)}
	var failures [2]*Failure
	onBoth(func(conn net.Conn, leads bool) {
		r := &rail{
			channel: &channel{ctx: t.Context(), conn: conn, leads: leads, config: testConfig},
			route:   route{Leader: routeEnd{ports[true][0].Name, leaderAddr}, Follower: routeEnd{ports[false][0].Name, followerAddr}},
		}
		failure := r.runStage(func(s *stage) error {
			if err := r.agree(s, ports[leads], makeOffers(ports[leads], 0)); err != nil {
				return err
			}
			l, err := r.openLane(s, laneConfig{transport: transport, depth: shallowDepth, area: fullArea})
			if err != nil {
				return err
			}
			return body(l)
		})
		if r.runStage((*stage).sync) != nil || r.err != nil {
			t.Errorf("the two are out of step after the failure: %v", r.err)
		}
		failures[map[bool]int{false: 1}[leads]] = failure
	})
	if (failures[0] == nil) != (failures[1] == nil) || failures[0] != nil && *failures[0] != *failures[1] {
		t.Errorf("the leader has the failure %+v, and the follower %+v", failures[0], failures[1])
	}
	return failures[0]
}

// An in-process device has moved the data when the post returns, so a test can change it before the completion is seen.
func TestDamageIsFound(t *testing.T) {
	const size = 5000
	flip := func(at int) func(*batch) { return func(b *batch) { b.lane.sink()[b.offset(0)+at] ^= 0x10 } }
	nothing := func(*batch) {}
	for name, c := range map[string]struct {
		transport     uverbs.Transport
		request       request
		before, after func(*batch) // the completions
		cause         Cause
		detail        string
	}{
		"a wrong byte":       {uverbs.RC, request{op: work.OpSend, size: size}, flip(77), nothing, CauseCorrupt, "byte 77 of a send of 5000 bytes is"},
		"a byte too many":    {uverbs.RC, request{op: work.OpWrite, size: size}, flip(size), nothing, CauseCorrupt, "byte 5000 of a write"},
		"a wrong sum":        {uverbs.RC, request{op: work.OpFetchAdd, size: wordSize}, flip(0), nothing, CauseCorrupt, "byte 0 of a fetch"},
		"a wrong old value":  {uverbs.RC, request{op: work.OpCompareSwap, size: wordSize}, flip(wordSize), nothing, CauseCorrupt, "byte 8 of a compare"},
		"a late byte":        {uverbs.RC, request{op: work.OpWriteImm, size: size}, flip(9), flip(9), CauseIncomplete, "visible before all its data"},
		"a late byte, read":  {uverbs.RC, request{op: work.OpRead, size: size}, flip(size - 1), flip(size - 1), CauseIncomplete, "a read of 5000 bytes"},
		"a changed source":   {uverbs.RC, request{op: work.OpSend, size: size}, func(b *batch) { b.lane.source()[99]++ }, nothing, CauseCorrupt, "should only read"},
		"a lost write":       {uverbs.UC, request{op: work.OpWrite, size: size}, func(b *batch) { copy(b.lane.sink(), b.lane.own) }, nothing, CauseLost, "has not arrived"},
		"a damaged datagram": {uverbs.UD, request{op: work.OpSend, size: 100}, flip(0), nothing, CauseCorrupt, "byte 0 of a message"},
	} {
		t.Run(name, func(t *testing.T) {
			failure := onLanes(t, c.transport, func(l *lane) error {
				b := &batch{requests: []request{c.request}}
				damage := func(do func(*batch)) func() error {
					return func() error {
						if !l.stage.leads {
							do(b)
						}
						return nil
					}
				}
				return inTurn(func() error { return b.prepare(l) }, l.stage.sync, b.post, l.stage.sync, damage(c.before), b.collect, damage(c.after), l.stage.sync, b.verify)
			})
			if failure == nil || failure.Cause != c.cause || failure.AtLeader || !strings.Contains(failure.Detail, c.detail) {
				t.Errorf("the failure is %+v", failure)
			}
		})
	}
}

func TestAFailureInterruptsThePeer(t *testing.T) {
	failure := onLanes(t, uverbs.RC, func(l *lane) error {
		if l.stage.leads {
			_, err := l.wait(l.stage.ctx, make([]work.Completion, 1))
			return err
		}
		return uverbs.ErrMemlock
	})
	if failure == nil || failure.Cause != CauseSetup || failure.AtLeader {
		t.Errorf("the failure is %+v", failure)
	}
}

func TestSizesLieAroundTheLimitsAndRingsWrap(t *testing.T) {
	onLanes(t, uverbs.RC, func(l *lane) error {
		inline, mtu := int(l.limits[work.OpWrite].Inline), l.rail.settings.MTU
		requests := slices.Concat(l.boundaryRequests(work.OpWrite, true), l.boundaryRequests(work.OpWrite, false))
		for _, want := range []request{
			{size: inline - 1, inline: true}, {size: inline, inline: true}, {size: inline + 1}, {size: mtu - 1}, {size: mtu}, {size: mtu + 1}, {size: largeSize + 1},
		} {
			want.op = work.OpWrite
			if inline == 0 || !slices.Contains(requests, want) {
				t.Errorf("%v is missing", want)
			}
		}
		receives := 0
		for _, b := range l.wrappingBatches() {
			receives += len(slices.DeleteFunc(b.requests, func(r request) bool { return !r.takesReceive() }))
		}
		if receives <= 2*l.depth {
			t.Errorf("%d receives do not wrap a ring of %d twice", receives, l.depth)
		}
		return nil
	})
}

func TestAMalformedPeerGetsAnError(t *testing.T) {
	ports := PortsOf(rdmatest.NewFabric(t).NewDevice(leaderAddr), 0)
	for name, c := range map[string]struct{ frames, text string }{
		"another protocol": {"GET / HTTP/1.1\r\n\r\n", "the limit is"},
		"no JSON":          {"\x00\x00\x00\x01{", "malformed"},
		"an early end":     {"\x00\x00\x00\x0a" + `{"end":{}}`, "ended a test early"},
		"no ports":         {"\x00\x00\x00\x0c" + `{"value":[]}` + "\x00\x00\x00\x0a" + `{"end":{}}`, "offered no port"},
	} {
		t.Run(name, func(t *testing.T) {
			onBoth(func(conn net.Conn, leads bool) {
				if leads {
					_, err := Run(t.Context(), conn, true, ports, testConfig)
					expect.Text(t, err, c.text)
					return
				}
				var writer sync.WaitGroup
				writer.Go(func() { _, _ = conn.Write([]byte(c.frames)) })
				for err := error(nil); err == nil; {
					_, err = rendezvous.ReadMessage[message](conn)
				}
				writer.Wait()
			})
		})
	}
}
