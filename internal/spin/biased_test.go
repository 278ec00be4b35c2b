package spin

import (
	"runtime"
	"runtime/metrics"
	"sync"
	"sync/atomic"
	"testing"
)

// withoutMembarrier makes the system call fail, as an old kernel or a seccomp filter does.
func withoutMembarrier(t *testing.T) {
	usual := fenceThreads
	fenceThreads = func() bool { return false }
	t.Cleanup(func() { fenceThreads = usual })
}

// worldStops counts the runtime's pauses, except for those of the collector.
func worldStops() (count uint64) {
	sample := []metrics.Sample{{Name: "/sched/pauses/total/other:seconds"}}
	metrics.Read(sample)
	for _, n := range sample[0].Value.Float64Histogram().Counts {
		count += n
	}
	return count
}

func stopsOfAVisit(lock *Biased) uint64 {
	before := worldStops()
	lock.Lock()
	defer lock.Unlock()
	return worldStops() - before
}

// The resident's flag can wait in its CPU's store buffer until the fence, which here is what stores it.
func TestVisitorFencesBetweenItsFlagAndTheResidents(t *testing.T) {
	var (
		lock Biased
		left atomic.Bool
	)
	lock.Bias()
	usual := fenceThreads
	defer func() { fenceThreads = usual }()
	// On one P the resident leaves only when the visitor yields, which it does only to wait.
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	fenceThreads = func() bool {
		if atomic.LoadUint32(&lock.visitors.held) == 0 {
			t.Error("the fence comes before the visitor's flag, so a resident can still miss that")
		}
		atomic.StoreUint32(&lock.resident.held, 1)
		go func() {
			left.Store(true)
			lock.Leave()
		}()
		return true
	}
	lock.Lock()
	if !left.Load() {
		t.Error("the visitor came in beside a resident whose flag only the fence made visible")
	}
}

// Go does not promise that ReadMemStats stops the world, so this watches each release for it.
func TestVisitorStopsTheWorldWithoutMembarrier(t *testing.T) {
	withoutMembarrier(t)
	var plain, biased Biased
	biased.Bias()
	for want, lock := range []*Biased{&plain, &biased} {
		if stops := stopsOfAVisit(lock); stops != uint64(want) {
			t.Errorf("with biased=%v, a visit stopped the world %d times, want %d", lock.biased, stops, want)
		}
	}
}

func TestBiasedExcludesResidentAndVisitors(t *testing.T) {
	t.Run("usual fence", checkExclusion)
	withoutMembarrier(t)
	t.Run("without membarrier", checkExclusion)
}

func checkExclusion(t *testing.T) {
	const visitors, visits = 2, 200
	var (
		lock          Biased
		total, own    int
		visiting      sync.WaitGroup
		visitorsEnded atomic.Int32
	)
	lock.Bias()
	for range visitors {
		visiting.Go(func() {
			defer visitorsEnded.Add(1)
			for range visits {
				lock.Lock()
				total++
				lock.Unlock()
			}
		})
	}
	for ; visitorsEnded.Load() < visitors; own++ {
		if !lock.Enter() {
			lock.Wait()
		}
		total++
		lock.Leave()
	}
	visiting.Wait()
	if want := own + visitors*visits; total != want {
		t.Errorf("counted to %d, want %d", total, want)
	}
}

func TestVisitorWaitsForResident(t *testing.T) {
	var (
		lock Biased
		left atomic.Bool
	)
	lock.Bias()
	if !lock.Enter() {
		t.Fatal("could not enter a free lock")
	}
	go func() {
		for atomic.LoadUint32(&lock.visitors.held) == 0 {
			runtime.Gosched()
		}
		left.Store(true)
		lock.Leave()
	}()
	lock.Lock()
	if !left.Load() {
		t.Error("the visitor came in beside the resident")
	}
	if lock.Enter() {
		t.Error("the resident came in beside the visitor")
	}
}
