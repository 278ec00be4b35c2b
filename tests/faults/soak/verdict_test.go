package soak

import (
	"fmt"
	"runtime"
	"runtime/debug"
	"strings"
	"time"

	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/socket"
)

const (
	// hungAfter exceeds the longest wait that is by design: a dial into a dead link, which takes over a minute.
	hungAfter = 2 * time.Minute

	// Pools keep the size of their busiest moment. A leak in each session soon exceeds these.
	spareResources = 8
	spareHeap      = 2 << 20
	// settleTime is for connections whose peer has gone, and for handshakes that it left behind.
	settleTime = 30 * time.Second
)

// A watchdog ends the process, with every goroutine's stack, unless it is fed often enough until it is stopped.
type watchdog struct {
	*time.Timer
	fed time.Time
}

func watch(what string) *watchdog {
	return &watchdog{fed: time.Now(), Timer: time.AfterFunc(hungAfter, func() {
		debug.SetTraceback("all")
		panic(fmt.Sprintf("%s hung for %v", what, hungAfter))
	})}
}

// feed returns the time since the last call.
func (w *watchdog) feed() time.Duration {
	last := w.fed
	w.Reset(hungAfter)
	w.fed = time.Now()
	return w.fed.Sub(last)
}

// usage is what the process holds at rest.
type usage struct {
	descriptors, mappings, goroutines, kernelObjects int
	conns                                            int // that TotalStats counts as open
	heap                                             uint64
}

func (s *soak) measure() (u usage) {
	for _, resource := range testbed.Resources() {
		switch {
		case strings.HasPrefix(resource, "a descriptor"):
			u.descriptors++
		case strings.HasPrefix(resource, "the mapping"):
			u.mappings++
		case strings.HasPrefix(resource, "goroutine"):
			u.goroutines++
		default:
			u.kernelObjects++
		}
	}
	u.kernelObjects += s.deviceObjects()
	u.conns = qp.TotalStats().Conns + socket.TotalStats().Conns
	runtime.GC()
	runtime.GC() // the first only moves the contents of pools aside
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	u.heap = stats.HeapAlloc
	return u
}

// deviceObjects counts the domains, regions and queues, which Resources leaves out because they go with their device.
func (s *soak) deviceObjects() int {
	count, _ := s.clients.Objects(s.t)
	if testbed.Real() && s.servers.Name != s.clients.Name {
		others, _ := s.servers.Objects(s.t)
		count += others
	}
	return count
}

func collections() uint32 {
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return stats.NumGC
}

func (u usage) String() string {
	return fmt.Sprintf("%d descriptors, %d mappings, %d goroutines, %d kernel objects, %d connections, %d KiB of heap",
		u.descriptors, u.mappings, u.goroutines, u.kernelObjects, u.conns, u.heap>>10)
}

func (u usage) exceeds(first usage) bool {
	grown := max(u.descriptors-first.descriptors, u.mappings-first.mappings, u.goroutines-first.goroutines, u.kernelObjects-first.kernelObjects, u.conns-first.conns)
	return grown > spareResources || u.heap > first.heap+spareHeap
}

// wantFlat fails the test unless the usage settles near that after the first cycle.
func (s *soak) wantFlat(first usage) usage {
	now := s.measure()
	for deadline := time.Now().Add(settleTime); now.exceeds(first); now = s.measure() {
		if time.Now().After(deadline) {
			s.t.Errorf("the process has grown from %v to %v:\n%s", first, now, strings.Join(testbed.Resources(), "\n"))
			break
		}
		time.Sleep(100 * time.Millisecond)
	}
	return now
}
