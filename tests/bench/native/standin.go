//go:build system && cgo && linux

package main

import (
	"encoding/binary"
	"fmt"
	"time"

	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/work"
)

// A device stands in for an adapter. It knows a player only by its commands and its rings.
type device interface {
	// answer does the driver's part of a method.
	answer(request) error
	// announced fails unless the doorbells have announced just one lap of requests.
	announced(w workload) error
	// take takes request i of that lap from the ring, and wipes it there.
	take(w workload, i int) (wqe, error)
	// complete writes one lap of completions. It fails unless all earlier ones were consumed.
	complete(w workload) error
}

// A wqe is what a request asks of a device.
type wqe struct {
	op                    work.Op
	signalled             bool
	length                uint32
	sges                  [mostSGEs]work.SGE
	inline                [mostInline]byte
	remoteKey             uint32
	remoteAddress, addend uint64
}

// A contender is a player with the stand-in that serves and checks it.
type contender struct {
	player
	workload workload
	machine  *machine
	laps     uint64
}

// begin runs a lap in the order of real life: post, complete, poll. From it
// the stand-in learns how the player labels its requests.
func (c *contender) begin() error {
	c.stamp()
	rung := *c.machine.doorbells
	for range c.workload.batches() {
		if !c.post() {
			return fmt.Errorf("%v was refused", c.workload.name)
		}
	}
	if err := c.checkRequests(rung); err != nil {
		return err
	}
	if err := c.machine.device.complete(c.workload); err != nil {
		return err
	}
	var sum uint64
	for range c.workload.batches() {
		sum += c.poll()
	}
	return c.checkSum(sum)
}

// timeLap returns the times that the player and the stand-in took for a lap. The
// stand-in writes the completions ahead and reads the requests afterwards, so
// none of its work is in the player's time.
func (c *contender) timeLap() (player, standIn time.Duration, err error) {
	start := time.Now()
	c.stamp()
	if err := c.machine.device.complete(c.workload); err != nil {
		return 0, 0, err
	}
	rung := *c.machine.doorbells
	player, sum := c.clock(c.workload.batches())
	if err = c.checkRequests(rung); err == nil {
		err = c.checkSum(sum)
	}
	return player, time.Since(start) - player, err
}

// epoch makes a reading of the clock as cheap as it gets.
var epoch = time.Now()

func (c *contender) clock(batches int) (time.Duration, uint64) {
	start := time.Since(epoch)
	sum := c.lap(batches)
	return time.Since(epoch) - start, sum
}

// stamp gives each lap other bytes to write.
func (c *contender) stamp() {
	c.laps++
	for i := range c.workload.batch {
		part := c.machine.region[i*c.workload.length:]
		for at := 0; at < min(c.workload.length, mostInline); at += 8 {
			binary.NativeEndian.PutUint64(part[at:], c.laps<<16|uint64(at<<8|i))
		}
	}
}

func (c *contender) checkRequests(rung uint64) error {
	w := c.workload
	if err := c.machine.device.announced(w); err != nil {
		return err
	}
	var doorbells uint64
	if w.driver == rxe && !w.receives() {
		doorbells = uint64(w.batches())
	}
	if got := *c.machine.doorbells - rung; got != doorbells {
		return fmt.Errorf("%d doorbell calls, want %d", got, doorbells)
	}
	for i := range lapRequests {
		got, err := c.machine.device.take(w, i)
		if err != nil {
			return fmt.Errorf("request %d: %w", i, err)
		}
		if want := c.wanted(i % w.batch); got != want {
			return fmt.Errorf("request %d is %+v, want %+v", i, got, want)
		}
	}
	return nil
}

// wanted returns request i of a batch.
func (c *contender) wanted(i int) wqe {
	w := &c.workload
	part := c.machine.region[i*w.length:][:w.length]
	want := wqe{op: w.op, signalled: w.signalled(i), length: uint32(w.length)}
	for j := range w.sges {
		piece := w.length / w.sges
		want.sges[j] = work.SGE{Addr: kernel.Address(part[j*piece:]), Len: uint32(piece), Key: localKey}
	}
	if w.sges == 0 {
		copy(want.inline[:], part)
	}
	if w.hasRemote() {
		want.remoteKey, want.remoteAddress = remoteKey, remoteAddress+uint64(i*w.length)
	}
	if w.op == work.OpFetchAdd {
		want.addend = addend
	}
	return want
}

func (c *contender) checkSum(sum uint64) error {
	if want := c.workload.lapSum(); sum != want {
		return fmt.Errorf("the completions add up to %d, want %d", sum, want)
	}
	return nil
}
