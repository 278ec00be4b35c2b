package soak

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/testbed"
)

var (
	duration = flag.Duration("duration", 0, "how long to soak; by default two seconds in process")
	seed     = flag.Uint64("seed", 1, "seed of the sizes, the contents and the lengths of sessions")
)

const (
	smokeDuration = 2 * time.Second

	// A run has several cycles. Each goes through every disturbance, and ends at rest, to be measured.
	cycleLength  = time.Minute
	fewestCycles = 2
	// overrun is the time that the last cycle and the teardown may take beyond the duration.
	overrun = 3 * cycleLength
)

func TestMain(m *testing.M) { testbed.Main(m) }

// A soak is the state of a run.
type soak struct {
	t     *testing.T
	began time.Time
	*site
	network   *network
	steady    *server
	victim    *victim
	workers   []*worker
	exposures []*exposure
}

func TestSoak(t *testing.T) {
	if role := testbed.Role(); role != "" {
		serveUntilKilled(t, role)
		return
	}
	length := *duration
	if length <= 0 {
		if testbed.Real() {
			t.Skip("a soak on real devices needs --duration")
		}
		length = smokeDuration
	}
	if deadline, limited := t.Deadline(); limited && time.Until(deadline) < length+min(length, overrun) {
		t.Fatalf("the test would time out after %v, which is too soon for a --duration of %v; raise the timeout", time.Until(deadline).Round(time.Second), length)
	}
	s := newSoak(t)
	var first, last usage
	cycles, each := 0, min(cycleLength, length/fewestCycles)
	defer func() {
		logFailures(t, s.workers)
		t.Log(s.summary(cycles, first, last))
	}()
	// The clock ends the run, since cycles take longer than planned on a busy machine.
	for ; s.allWant(!t.Failed() && (cycles < fewestCycles || time.Since(s.began) < length)); cycles++ {
		s.cycle(min(each, max(length-time.Since(s.began), each/2)))
		if cycles == 0 {
			first = s.measure()
		}
		last = s.wantFlat(first)
		s.log(fmt.Sprintf("after cycle %d: %v", cycles+1, last))
	}
	if !t.Failed() {
		s.wantBitten()
	}
}

func newSoak(t *testing.T) *soak {
	s := &soak{t: t, site: newSite(t), began: time.Now()}
	s.network, s.steady, s.victim = newNetwork(t, s.site), startServer(t, s.servers, steadyPort), &victim{t: t, site: s.site}
	t.Cleanup(s.steady.stop)
	t.Cleanup(s.victim.stop)
	steady := func() int { return steadyPort }
	for _, load := range workloads {
		s.addWorker(load, "steady peer", steady, &s.network.trouble)
		s.addWorker(load, "killed peer", s.victim.port, &s.network.trouble, &s.victim.trouble)
	}
	return s
}

func (s *soak) addWorker(load workload, peerName string, port func() int, excuses ...*trouble) {
	s.workers = append(s.workers, &worker{
		name: load.name + " to the " + peerName, run: load.run, site: s.site, port: port, excuses: excuses,
		random: rand.New(rand.NewPCG(*seed, uint64(len(s.workers)))), failures: map[string]int{},
	})
}

// cycle begins with a calm spell, in which nothing may fail, and in which every worker gets some data across.
func (s *soak) cycle(length time.Duration) {
	end := time.Now().Add(length)
	s.victim.start()
	var running sync.WaitGroup
	stop := make(chan struct{})
	defer func() {
		close(stop)
		running.Wait()
		s.victim.kill() // which waits for the workers of the other guests
		defer watch("a session of the steady peer").Stop()
		s.steady.awaitIdle()
	}()
	running.Go(func() { makeGarbage(stop) })
	disturbances := s.network.disturbances()
	spells := len(disturbances) + 3
	typical := length / time.Duration(spells)
	spell := func() time.Duration { // makes up for the time between spells
		spells--
		return max(time.Until(end)/time.Duration(spells+1), typical/2)
	}
	for _, w := range s.workers {
		w.progressed.Store(false)
		running.Go(func() { w.work(s.t, typical, stop) })
	}
	s.endure("calm", func() {
		time.Sleep(spell())
		for _, w := range s.workers {
			testbed.Await(s.t, "data from "+w.name, w.progressed.Load)
		}
	})
	s.endure("killed peer", func() {
		s.victim.kill()
		s.victim.start()
		time.Sleep(spell())
	})
	if len(disturbances) > 0 {
		s.network.trouble.begin()
		s.keepStep("the network's trouble begins")
	}
	for i, disturbance := range disturbances {
		if i == len(disturbances)/2 { // now the news of the death may get lost
			s.victim.kill()
			s.victim.start()
		}
		s.endure(disturbance.name, func() { disturbance.lastFor(spell()) })
	}
	if len(disturbances) > 0 {
		s.keepStep("the network's trouble ends")
		s.network.trouble.end()
	}
	s.endure("recovery", func() { time.Sleep(spell()) })
}

func (s *soak) log(what string) {
	s.t.Logf("%v: %s", time.Since(s.began).Round(100*time.Millisecond), what)
}

// makeGarbage keeps the collector busy, and has it reuse memory, so that a stale write of a device's would show.
func makeGarbage(stop <-chan struct{}) {
	var recent [8][]byte
	for i := 0; ; i++ {
		select {
		case <-stop:
			return
		case <-time.After(50 * time.Millisecond):
		}
		recent[i%len(recent)] = make([]byte, 1<<(12+i%9))
		if i%10 == 0 {
			runtime.GC()
		}
	}
}
