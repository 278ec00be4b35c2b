package efa

import (
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func messages(count int) (list []wqe) {
	for id := range count {
		list = append(list, message(id))
	}
	return list
}

func TestSoundUseIsNotReported(t *testing.T) {
	d := newDriver(t, Options{Lockstep: true})
	d.describe(0, firstFlag|lastFlag)
	d.ring(receiveBell, 1)
	d.send(0, wqe{ID: 7, Control1: 0x80 | 32, Control2: 0x1c, Length: 5, Data: [32]byte{'h', 'e', 'l', 'l', 'o'}})
	d.ring(cqBell, 2)
	done := d.poll()
	if len(done) != 2 || done[0].Length != 5 || done[1].ID != 7 || done[1].Status != success || string(d.ram[bufferAt:][:5]) != "hello" {
		t.Errorf("completions %+v, and the buffer starts with %q", done, d.ram[bufferAt:][:8])
	}
	if reports := d.TakeMisuse(); reports != nil {
		t.Error(reports)
	}
}

func TestEachMisuseIsReported(t *testing.T) {
	with := func(change func(*wqe)) wqe {
		w := message(0)
		change(&w)
		return w
	}
	for want, misuse := range map[string]func(*driver){
		"only for writing":           func(d *driver) { d.Read(queueBAR, 0, 8) },
		"not an aligned word":        func(d *driver) { d.Write(queueBAR, uint64(d.q.ringOffset()), make([]byte, 4)) },
		"written twice":              func(d *driver) { d.store(0, message(0), 1); d.store(0, message(0), 1) },
		"with only the words":        func(d *driver) { d.store(0, message(0), 7); d.ring(sendBell, 1) },
		"one doorbell for 17":        func(d *driver) { d.send(0, messages(maxBatch+1)...) },
		"wrong phase":                func(d *driver) { d.send(0, with(func(w *wqe) { w.Control2 |= 1 })) },
		"bad flags or reserved":      func(d *driver) { d.send(0, with(func(w *wqe) { w.Zero2[3] = 1 })) },
		"is still in flight":         func(d *driver) { d.send(0, message(1), message(1)) },
		"request in state":           func(d *driver) { d.q.state = stateRTR; d.send(0, message(0)) },
		"for 5 descriptors of 4":     func(d *driver) { d.ring(receiveBell, testReceives+1) },
		"bad receive descriptor":     func(d *driver) { d.describe(0, lastFlag); d.ring(receiveBell, 1) },
		"in the middle of a request": func(d *driver) { d.describe(0, firstFlag); d.ring(receiveBell, 1) },
		"with 0 entries written":     func(d *driver) { d.ring(cqBell, 1) },
		"belongs to no queue":        func(d *driver) { d.ring(page+sendBell, 1) },
		"DMA outside RAM":            func(d *driver) { d.q.receiveBase = ramBytes; d.ring(receiveBell, 1) },
		"overruns": func(d *driver) {
			for range testCQEs + 1 {
				d.q.complete(sendQueue, cqe{})
			}
		},
		"more requests in flight": func(d *driver) {
			all := messages(minSends)
			d.send(0, all[:maxBatch]...)
			d.send(maxBatch, all[maxBatch:]...)
			d.store(0, with(func(w *wqe) { w.ID, w.Control2 = 99, w.Control2|1 }), requestBytes/8)
			d.ring(sendBell, minSends+1)
		},
	} {
		d := newDriver(t, Options{})
		d.mu.Lock()
		misuse(d)
		reports := d.TakeMisuse()
		d.Halt()
		d.mu.Unlock()
		if len(reports) == 0 || !strings.Contains(reports[0], want) {
			t.Errorf("got %q, want %q", reports, want)
		}
	}
}

func TestRequestsOvertakeEachOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newDriver(t, Options{})
		d.mu.Lock()
		d.q.qkey = 1 // so each fails at its peer, and needs no receive
		d.send(0, messages(maxBatch)...)
		d.mu.Unlock()
		time.Sleep(2 * jitter)
		d.mu.Lock()
		defer d.mu.Unlock()
		var order []uint16
		for _, e := range d.poll() {
			order = append(order, e.ID)
		}
		if len(order) != maxBatch || slices.IsSorted(order) {
			t.Errorf("the requests completed in the order %v", order)
		}
	})
}
