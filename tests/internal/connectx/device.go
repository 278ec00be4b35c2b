package connectx

import (
	"encoding/binary"
	"time"

	"github.com/pureverbs/pureverbs/tests/internal/pci"
)

var (
	be = binary.BigEndian
	le = binary.LittleEndian

	native = binary.NativeEndian
)

// A device is one card.
type device struct {
	*fabric
	index int // among the fabric's cards
	born  time.Time
	pci   *pci.Function
	// registers is the initialization segment.
	registers [segSize]byte
	hca

	// These come from outside the card, and so outlast a restart of its firmware.
	partitions []uint16
	unplugged  bool
	corruption pci.Corruption
}

// hca is the state that a restart of the firmware forgets.
type hca struct {
	halted   bool
	caps     map[uint64][]byte
	pages    []uint64 // lent by the driver
	numbers  [objectKinds]numberSpace
	port     port
	uars     map[uint64]*uar
	eqs      map[uint64]*eq
	cqs      map[uint64]*cq
	srqs     map[uint64]*srq
	mkeys    map[uint64]*mkey
	qps      map[uint64]*qp
	gsi      *qp
	rung     []*qp // have had a doorbell since the last settle
	flushing map[*qp]bool
	flusher  *time.Timer
}

func (d *device) restart() {
	d.halt()
	d.hca = hca{
		caps: capabilities(d.options), port: d.newPort(), uars: map[uint64]*uar{},
		eqs: map[uint64]*eq{}, cqs: map[uint64]*cq{}, srqs: map[uint64]*srq{},
		mkeys: map[uint64]*mkey{}, qps: map[uint64]*qp{}, flushing: map[*qp]bool{},
	}
}

// halt stops all work: the device touches no memory until it is restarted.
func (d *device) halt() {
	d.halted, d.rung = true, nil
	cancel(&d.flusher)
	for _, q := range d.qps {
		cancel(&q.timer)
	}
}

// after runs work under the lock once the delay has passed, unless the timer in
// slot has been cancelled or replaced by then.
func (d *device) after(slot **time.Timer, delay time.Duration, work func()) {
	cancel(slot)
	var timer *time.Timer
	timer = time.AfterFunc(delay, func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		if *slot == timer {
			*slot = nil
			work()
		}
	})
	*slot = timer
}

func cancel(slot **time.Timer) {
	if *slot != nil {
		(*slot).Stop()
		*slot = nil
	}
}

// clock is the free-running timer, at 1 GHz.
func (d *device) clock() uint64 { return uint64(time.Since(d.born)) }
