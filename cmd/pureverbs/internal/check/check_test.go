package check

import (
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/pairtest"
	"github.com/pureverbs/pureverbs/internal/launcher"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/rdmatest"
	"github.com/pureverbs/pureverbs/uverbs"
)

// Several tests wait for a time limit to pass, and need no processor meanwhile.
func TestMain(m *testing.M) {
	if err := flag.Set("test.parallel", "6"); err != nil {
		panic(err)
	}
	m.Run()
}

// A bed is a job whose ranks run in this process. Each rail is a fabric of its own.
type bed struct {
	t       *testing.T
	fabrics []*rdmatest.Fabric
	configs []Config
}

func address(host, rail int) netip.Addr {
	return netip.AddrFrom4([4]byte{10, 0, byte(rail), byte(host + 1)})
}

func newBed(t *testing.T, hosts, rails int) *bed {
	b, id := &bed{t: t}, rand.Text()
	for range rails {
		b.fabrics = append(b.fabrics, rdmatest.NewFabric(t))
	}
	for rank := range hosts {
		config := Config{
			Job: launcher.Job{Rank: rank, Size: hosts, Meeting: "127.0.0.1", ID: id}, Wait: time.Minute,
			Settings: Settings{Timeout: 10 * time.Second}, Host: Host{Name: fmt.Sprint("node", rank), Version: "v1", Kernel: "6.12"},
		}
		for rail, fabric := range b.fabrics {
			port := pairtest.PortsOf(fabric.NewDevice(address(rank, rail)), 0)[0]
			port.Name = fmt.Sprint("rail", rail)
			config.Ports = append(config.Ports, port)
		}
		b.configs = append(b.configs, config)
	}
	return b
}

// run runs the given ranks, or all. It returns the report, and checks that each rank has come to its verdict.
func (b *bed) run(ranks ...int) *Report {
	b.t.Helper()
	reports, errs := make([]*Report, len(b.configs)), make([]error, len(b.configs))
	var running sync.WaitGroup
	for rank, config := range b.configs {
		if len(ranks) == 0 || slices.Contains(ranks, rank) {
			running.Go(func() { reports[rank], errs[rank] = Run(b.t.Context(), config) })
		}
	}
	running.Wait()
	if reports[0] == nil {
		b.t.Fatalf("no report: %v", errs)
	}
	for rank, err := range errs {
		ran := len(ranks) == 0 || slices.Contains(ranks, rank)
		if ran && (reports[0].OK && err != nil || !reports[0].OK && !errors.Is(err, ErrFailed)) || rank > 0 && reports[rank] != nil {
			b.t.Errorf("rank %d has the error %v and the report %v, and OK is %v", rank, err, reports[rank], reports[0].OK)
		}
	}
	return reports[0]
}

// wantFindings compares findings with lines such as "slow at node1 rail0: node0 rail0 and node1 rail0".
func wantFindings(t *testing.T, findings []Finding, want ...string) {
	t.Helper()
	var got []string
	for _, f := range findings {
		line := string(f.Cause)
		if f.Suspect != nil {
			line += fmt.Sprint(" at ", f.Suspect)
		}
		for i, pair := range f.Pairs {
			line += []string{": ", ", "}[min(i, 1)] + pair.String()
		}
		got = append(got, line)
	}
	if !slices.Equal(got, want) {
		t.Errorf("the findings are\n%s\nwant\n%s\n%+v", strings.Join(got, "\n"), strings.Join(want, "\n"), findings)
	}
}

func wantPassedRails(t *testing.T, r *Report, want int) {
	t.Helper()
	passed := slices.DeleteFunc(slices.Clone(r.Rails), func(rail Rail) bool {
		return len(rail.Failures) > 0 || rail.GbpsAToB <= 0 || rail.GbpsBToA <= 0 || rail.Latency <= 0 || rail.CheckedBytes == 0
	})
	if len(passed) != want {
		t.Errorf("%d rails have passed, want %d: %+v", len(passed), want, r.Rails)
	}
}

func TestEveryPairIsTestedOnEveryRail(t *testing.T) {
	t.Parallel()
	r := newBed(t, 3, 2).run()
	wantFindings(t, r.Failures)
	wantPassedRails(t, r, 6)
	if r.Rounds != 3 || r.Hosts[2].Kernel != "6.12" || r.Hosts[2].Ports[1].Address != address(2, 1) {
		t.Errorf("the report is %+v", r)
	}
}

func TestQuickIsTheChoiceOfRankZero(t *testing.T) {
	t.Parallel()
	b := newBed(t, 4, 1)
	b.configs[0].Settings.Quick = true
	wantPassedRails(t, b.run(), 4)
}

func TestACutRailIsBlamedOnItsPort(t *testing.T) {
	t.Parallel()
	b := newBed(t, 3, 2)
	for _, other := range []int{0, 2} {
		b.fabrics[1].Partition(address(1, 1), address(other, 1))
	}
	r := b.run()
	wantFindings(t, r.Failures, "unreachable at node1 rail1: node0 rail1 and node1 rail1, node1 rail1 and node2 rail1")
	wantPassedRails(t, r, 4)
}

func TestAnAbsentHostDoesNotStopTheRest(t *testing.T) {
	t.Parallel()
	b := newBed(t, 3, 1)
	b.configs[0].Wait, b.configs[0].Names = 3*time.Second, map[int]string{1: "late"}
	r := b.run(0, 2)
	wantFindings(t, r.Failures, "absent at late")
	wantPassedRails(t, r, 1)
}

// The host joins, and then neither tests nor leaves, as when its process is stopped.
func TestAHungHostDoesNotStopTheRest(t *testing.T) {
	t.Parallel()
	b := newBed(t, 3, 1)
	b.configs[0].Settings.Timeout = 4 * time.Second
	r := b.runBeside(2, func(ctx context.Context, m *member) {
		_, err := gather(ctx, m, m.config.Host)
		expect.OK(t, err)
		<-ctx.Done()
	})
	wantFindings(t, r.Failures, "gone at node2")
	wantPassedRails(t, r, 1)
}

func TestAHostThatDiesInATestDoesNotStopTheRest(t *testing.T) {
	t.Parallel()
	b := newBed(t, 3, 1)
	r := b.runBeside(2, func(ctx context.Context, m *member) {
		_, err := gather(ctx, m, m.config.Host)
		expect.OK(t, err)
		ctx, die := context.WithCancel(ctx)
		defer die()
		_, _ = m.testPair(ctx, 0, m.partnerOf(schedule{hosts: 3}, 0, 2), m.settings.pairConfig(func(done float64) {
			if done > 0 {
				die()
			}
		}))
	})
	wantFindings(t, r.Failures, "gone at node2")
	wantPassedRails(t, r, 1)
}

// runBeside is run in which the last rank joins, and then does something else.
func (b *bed) runBeside(last int, misbehave func(context.Context, *member)) *Report {
	ctx, cancel := context.WithCancel(b.t.Context())
	var running sync.WaitGroup
	defer running.Wait()
	defer cancel()
	running.Go(func() {
		m, err := join(ctx, b.configs[last])
		if err != nil {
			b.t.Error(err)
			return
		}
		defer m.close()
		misbehave(ctx, m)
	})
	var others []int
	for rank := range last {
		others = append(others, rank)
	}
	return b.run(others...)
}

func TestHostsThatCannotTalkOverTCP(t *testing.T) {
	t.Parallel()
	b := newBed(t, 2, 1)
	r := b.runBeside(1, func(ctx context.Context, m *member) {
		m.door.close()
		m.settings.Timeout = MinTimeout // for which it waits in vain
		_, err := m.runRounds(ctx)
		expect.OK(t, err)
	})
	wantFindings(t, r.Failures, "control: node0 and node1")
}

// Rank 0 is the hub and the reporter, and remains both although a call to its driver never returns.
func TestAHungDeviceDoesNotStopTheRest(t *testing.T) {
	t.Parallel()
	b := newBed(t, 3, 1)
	b.configs[0].Settings.Timeout = 3 * time.Second
	var others sync.WaitGroup
	defer others.Wait()
	for _, config := range b.configs[1:] {
		others.Go(func() {
			_, err := Run(t.Context(), config)
			expect.Error(t, err, ErrFailed)
		})
	}
	m, err := join(t.Context(), b.configs[0])
	expect.OK(t, err)
	defer m.close()
	m.test = func(context.Context, int, int, pairtest.Config) ([]pairtest.Result, error) {
		<-t.Context().Done()
		return nil, nil
	}
	r, err := m.check(t.Context(), time.Now())
	expect.Error(t, err, ErrFailed)
	wantFindings(t, r.Failures, "gone at node0")
	wantPassedRails(t, r, 1)
	if !strings.Contains(r.Failures[0].Detail, "RDMA driver has not returned") {
		t.Errorf("the failure is %+v", r.Failures[0])
	}
}

func TestAnInterruptedCheckReportsItsFinishedRounds(t *testing.T) {
	b := newBed(t, 3, 1)
	ctx, interrupt := context.WithCancelCause(t.Context())
	defer interrupt(nil)
	reports := make([]*Report, 3)
	b.joinAll(func(rank int, m *member) {
		m.test = func(_ context.Context, round, _ int, _ pairtest.Config) ([]pairtest.Result, error) {
			if rank == 0 && round == 2 {
				interrupt(errors.New("a signal"))
				<-t.Context().Done() // so that the round cannot end first
			}
			return []pairtest.Result{{LeaderPort: "rail0", FollowerPort: "rail0"}}, nil
		}
		var err error
		reports[rank], err = m.check(map[bool]context.Context{true: ctx, false: t.Context()}[rank == 0], time.Now())
		if err == nil {
			t.Errorf("rank %d has no error", rank)
		}
	})
	r := reports[0]
	if r == nil || r.OK || len(r.Rails) != 2 || len(r.Failures) != 1 || r.Failures[0].Detail != "the check has ended after 2 of 3 rounds: a signal" {
		t.Errorf("the report is %+v", r)
	}
}

// joinAll calls do on every rank, once they have met.
func (b *bed) joinAll(do func(rank int, m *member)) {
	var running sync.WaitGroup
	defer running.Wait()
	for rank, config := range b.configs {
		running.Go(func() {
			m, err := join(b.t.Context(), config)
			if err != nil {
				b.t.Error(err)
				return
			}
			defer m.close()
			do(rank, m)
		})
	}
}

func TestTheReporterStaysAtTheMeetingWhileItJudges(t *testing.T) {
	judged := make(chan struct{})
	newBed(t, 2, 1).joinAll(func(rank int, m *member) {
		if rank == 1 {
			all, err := exchange(t.Context(), m, false)
			close(judged)
			if err != nil || !*all[0] {
				t.Errorf("the reporter has not said that it is busy: %v", err)
			}
		}
		if err := m.onReporter(t.Context(), func() { <-judged }); err != nil {
			t.Error(err)
		}
	})
}

func TestRanksOfOneHostTestItOnce(t *testing.T) {
	t.Parallel()
	b := newBed(t, 4, 1)
	for _, rank := range []int{1, 3} {
		b.configs[rank].Host, b.configs[rank].Ports = b.configs[rank-1].Host, b.configs[rank-1].Ports
	}
	r := b.run()
	wantFindings(t, r.Failures)
	wantPassedRails(t, r, 1)
	if r.Hosts[3].State != StateDuplicate || r.Rails[0].B.Rank != 2 {
		t.Errorf("the report is %+v", r)
	}
}

func TestUnusablePorts(t *testing.T) {
	t.Parallel()
	unusable := func(name string) *pairtest.Port {
		return pairtest.UnusablePort(uverbs.DeviceInfo{Name: name}, errors.New("its link is down"))
	}
	b := newBed(t, 3, 2)
	b.configs[1].Ports[1] = unusable("rail1")
	b.configs[2].Ports = []*pairtest.Port{unusable("")}
	b.configs[0].Ports = append(b.configs[0].Ports, unusable("spare"))
	r := b.run()
	wantFindings(t, r.Failures, "no_device at node2", "down at node1 rail1: node0 rail1 and node1 rail1")
	wantFindings(t, r.Warnings, "down at node0 spare")
	wantPassedRails(t, r, 1)

	b = newBed(t, 1, 1)
	b.configs[0].Ports, b.configs[0].Chosen = append(b.configs[0].Ports, unusable("spare")), true
	wantFindings(t, b.run().Failures, "down at node0 spare")
}

func TestAloneWithPortsOnSeparateNetworks(t *testing.T) {
	t.Parallel()
	b := newBed(t, 1, 1)
	second := pairtest.PortsOf(b.fabrics[0].NewDevice(address(0, 1)), 0)[0]
	second.Name, b.configs[0].Ports = "rail1", append(b.configs[0].Ports, second)
	b.fabrics[0].Partition(address(0, 0), address(0, 1))
	r := b.run()
	wantFindings(t, r.Failures)
	wantPassedRails(t, r, 2)
	wantFindings(t, slices.DeleteFunc(r.Warnings, func(f Finding) bool { return f.Cause != pairtest.CauseUnreachable }), "unreachable: node0 rail0 and node0 rail1")
}

func TestARankOfAnotherVersionIsNamed(t *testing.T) {
	t.Parallel()
	b := newBed(t, 2, 1)
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() {
		meeting, err := launcher.Meet(t.Context(), b.configs[1].Job, launcher.Config{Purpose: purpose, Patience: time.Minute})
		if err == nil {
			defer meeting.Close()
			_, err = meeting.Exchange(t.Context(), []byte(`{"version":2}`), time.Minute)
		}
		if err != nil {
			t.Error(err)
		}
	})
	r := b.run(0)
	wantFindings(t, r.Failures, "version at rank 1")
	wantPassedRails(t, r, 1)
}
