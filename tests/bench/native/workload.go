//go:build system && cgo && linux

package main

import (
	"fmt"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/work"
)

type driver string

const (
	mlx5 driver = "mlx5"
	rxe  driver = "rxe"
)

var drivers = []driver{mlx5, rxe}

func (d driver) abiVersion() int { return map[driver]int{mlx5: abi.MLX5ABIVersion, rxe: 2}[d] }

// A kind is what the requests of a workload have in common.
type kind struct {
	name   string
	op     work.Op
	length int
	sges   int // of equal length; 0 for inline data
}

var kinds = []kind{
	{"write-8-inline", work.OpWrite, 8, 0},
	{"write-64-inline", work.OpWrite, 64, 0},
	{"write-4-sges", work.OpWrite, 4096, 4},
	{"read", work.OpRead, 4096, 1},
	{"fetch-add", work.OpFetchAdd, 8, 1},
	{"send", work.OpSend, 4096, 1},
	{"send-2-sges", work.OpSend, 4096, 2},
	{"receive", work.OpRecv, 4096, 1},
	{"receive-2-sges", work.OpRecv, 4096, 2},
}

func (k kind) receives() bool  { return k.op == work.OpRecv }
func (k kind) hasRemote() bool { return k.op != work.OpSend && k.op != work.OpRecv }

// limits returns the least that a queue pair needs for the kind.
func (k kind) limits() (sges, inline int) {
	if k.sges == 0 {
		return 1, k.length
	}
	return k.sges, 8
}

const (
	// lapRequests is the depth of the queues, and so what can be timed at a stretch.
	lapRequests = 256
	mostSGEs    = 4
	mostInline  = 64

	queuePair     = 0x1234
	localKey      = 0x00c0ff01
	remoteKey     = 0x00beef02
	remoteAddress = 0x7f12_3456_0000
	addend        = 0x0102_0304_0506
)

// A workload is a batch of requests, posted with one call and polled
// with another. Request i has the ID i+1, and part i of a region.
type workload struct {
	driver driver
	kind
	batch    int
	lastOnly bool // whether only the last request of a batch is signalled
}

func workloads() (all []workload) {
	for _, driver := range drivers {
		for _, kind := range kinds {
			// On rxe, a poll checks in the ring that the kernel has answered these, and the stand-in completes ahead.
			if driver == rxe && (kind.op == work.OpRead || kind.op == work.OpFetchAdd) {
				continue
			}
			all = append(all, workload{driver, kind, 1, false}, workload{driver, kind, 16, false})
			if !kind.receives() {
				all = append(all, workload{driver, kind, 16, true})
			}
		}
	}
	return all
}

func (w workload) String() string {
	return fmt.Sprintf("driver=%s/request=%s/batch=%d/signalled=%d", w.driver, w.name, w.batch, w.completions())
}

func (w workload) batches() int { return lapRequests / w.batch }

// signalled reports whether request i of a batch, or of a lap, has a completion.
func (w workload) signalled(i int) bool { return !w.lastOnly || i%w.batch == w.batch-1 }

// completions returns those of a batch.
func (w workload) completions() int {
	if w.lastOnly {
		return 1
	}
	return w.batch
}

// lapSum is what a player must make of a lap's completions.
func (w workload) lapSum() uint64 {
	sum := w.batch * (w.batch + 1) / 2
	switch {
	case w.lastOnly:
		sum = w.batch
	case w.receives():
		sum += w.batch * w.length
	}
	return uint64(w.batches() * sum)
}

// A player posts and polls a workload through one library.
type player interface {
	// post posts a batch, and reports whether all of it was taken.
	post() bool
	// poll polls a batch. It returns the sum of the IDs and received lengths of the successes.
	poll() uint64
	// lap does both so many times, and adds up the sums. It is what is timed.
	lap(batches int) uint64
	close() error
}
