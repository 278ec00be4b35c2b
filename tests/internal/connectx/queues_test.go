package connectx

import (
	"slices"
	"testing"

	"github.com/pureverbs/pureverbs/tests/internal/connectx/ifc"
)

func TestArming(t *testing.T) {
	bubble(t, Options{}, func(v *driver) {
		a, b := v.newPair(serviceRC, nil)
		a.cq.arm(0)
		v.expectEvents()
		a.post(opNop)
		a.post(opNop)
		v.expectEvents(eventCompletion)
		a.cq.arm(0) // stale
		v.expectEvents()
		a.cq.arm(1<<armSequenceShift | 1) // the second entry is news
		v.expectEvents(eventCompletion)
		a.cq.arm(2<<armSequenceShift | 1) // it is still unread, but no longer news
		v.expectEvents()
		a.post(opNop)
		v.expectEvents(eventCompletion)

		b.cq.arm(armSolicited)
		b.postReceive(ramBase, 8)
		b.postReceive(ramBase, 8)
		a.post(opSend)
		v.expectEvents()
		w := a.build(opSend)
		w[flagsOffset] |= flagSolicited
		a.submit(w)
		v.expectEvents(eventCompletion)
	})
}

func TestOverrunFailsTheCQAndItsQP(t *testing.T) {
	bubble(t, Options{}, func(v *driver) {
		a, _ := v.newPair(serviceRC, nil)
		for range 1 << a.cq.logSize {
			a.post(opNop)
		}
		v.expectEvents()
		a.post(opNop)
		v.expectEvents(eventCQError, eventQPFatal)
	})
}

func TestResizeMarksTheOldRingAndContinuesInTheNew(t *testing.T) {
	bubble(t, Options{}, func(v *driver) {
		a, _ := v.newPair(serviceRC, nil)
		resize := func(logSize uint64) (uint64, status) {
			ring := v.newCQRing(logSize)
			return ring, status(v.command(ifc.OpModifyCQ, ifc.Values{
				objectNumber: a.cq.number, ifc.ModifyCQInOpMod: 1, ifc.ModifyCQInCQContextLogCQSize: logSize,
			}, withPages(ring, 64<<logSize))[0])
		}
		a.post(opNop)
		a.post(opNop)
		a.cq.arm(0)
		v.expectEvents(eventCompletion)
		if _, got := resize(1); got != statusCQTooSmall {
			v.Errorf("shrinking below the entries held: status %#x", got)
		}
		ring, _ := resize(2)
		a.cq.arm(1<<armSequenceShift | 1) // the entries have moved one place on, and the mark is no news
		v.expectEvents()
		a.cq.expect(cqeRequester, success)
		a.cq.expect(cqeRequester, success)
		a.cq.expect(cqeResize, success)
		a.cq.ring, a.cq.logSize = ring, 2
		for range 5 {
			a.post(opNop)
			a.cq.expect(cqeRequester, success)
		}
	})
}

func TestSRQFollowsItsListAndRaisesEvents(t *testing.T) {
	bubble(t, Options{}, func(v *driver) {
		ring, record, to := v.alloc(pageSize), v.alloc(8), v.alloc(8)
		number := v.must(ifc.OpCreateRMP, ifc.Values{
			ifc.CreateRMPInCtxWQLogWQSz: 2, ifc.CreateRMPInCtxWQLogWQStride: 5, ifc.CreateRMPInCtxWQPD: v.pd,
			ifc.CreateRMPInCtxWQDbrAddr: record, ifc.CreateRMPInCtxWQLwm: 2,
		}, withPages(ring, pageSize))
		for i, next := range []uint16{3, 0, 0, 9} {
			be.PutUint16(v.at(ring)[32*i+2:], next)
			copy(v.at(ring)[32*i+16:], dataSegment(1, v.key, to+uint64(i)))
		}
		v.store(record, 3)
		a := v.newQP(serviceRC, v.newCQ(), nil)
		b := v.newQP(serviceRC, v.newCQ(), ifc.Values{ifc.QPCRQType: sharedReceives, ifc.QPCSRQNRMPNXRQN: number})
		a.connect(b.number, nil)
		b.connect(a.number, nil)

		a.post(opSend, inlineSegment("a"))
		v.expectEvents()
		a.post(opSend, inlineSegment("b"))
		v.expectEvents(eventSRQLimit)
		v.expectText(to, "a\x00\x00b")
		a.post(opSend, inlineSegment("c"))
		v.expectMisuse("leads to WQE 9")
		b.order(ifc.Op2ErrQP)
		v.expectEvents(eventLastWQE)
	})
}

func TestEventsWaitForRoom(t *testing.T) {
	bubble(t, Options{}, func(v *driver) {
		v.locked(func() {
			for range 100 {
				v.dev.raise(eventLastWQE, 1)
			}
		})
		if first, second := len(v.events()), len(v.events()); first != 64 || second != 36 {
			v.Errorf("%d and %d events, want 64 and 36", first, second)
		}
	})
}

// A guest can reboot without a bus reset, and the driver polls for commands until it has made its own EQ.
func TestNewDriverGetsNoEventsForPolledCommands(t *testing.T) {
	bubble(t, Options{}, func(v *driver) {
		_, oldRing := v.newEQ(1 << eventCommand)
		before := slices.Clone(v.at(oldRing)[:pageSize])
		v.start()
		v.eq, v.eqRing = v.newEQ(1 << eventCommand)
		v.expectEvents()
		v.must(ifc.OpNop, nil, nil)
		v.expectEvents(eventCommand)
		v.expectText(oldRing, string(before))
	})
}

func TestBadCommandsAreRefused(t *testing.T) {
	bubble(t, Options{}, func(v *driver) {
		a, _ := v.newPair(serviceRC, nil)
		for _, c := range []struct {
			op     ifc.Opcode
			values ifc.Values
			want   status
		}{
			{0xffff, nil, statusBadOpcode},
			{ifc.OpDeallocPD, ifc.Values{objectNumber: 99}, statusBadResource},
			{ifc.OpInit2RTRQP, ifc.Values{objectNumber: a.number}, statusBadQPState},
			{ifc.OpCreateQP, ifc.Values{ifc.CreateQPInQPCUARPage: v.uar, ifc.CreateQPInQPCLogRQSize: 15}, statusBadParam},
			{ifc.OpCreateEQ, ifc.Values{ifc.CreateEQInEQContextEntryIntr: msixVectors}, statusBadParam},
		} {
			if got := status(v.command(c.op, c.values, nil)[0]); got != c.want {
				v.Errorf("command %#x: status %#x, want %#x", c.op, got, c.want)
			}
		}
	})
}
