package connectx

import (
	"bytes"
	"net"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/tests/internal/connectx/control"
	"github.com/pureverbs/pureverbs/tests/internal/connectx/ifc"
	"github.com/pureverbs/pureverbs/tests/internal/pci"
)

// ask sends one request over a channel of its own.
func (v *driver) ask(request control.Request) (control.Reply, error) {
	guest, model := net.Pipe()
	defer guest.Close()
	go v.dev.serveControl(model)
	return pci.Exchange[control.Reply](guest, request)
}

func (v *driver) mustAsk(request control.Request) control.Reply {
	v.Helper()
	reply, err := v.ask(request)
	if err != nil {
		v.Fatal(err)
	}
	return reply
}

func TestInjectedErrorMovesNoData(t *testing.T) {
	bubble(t, Options{}, func(v *driver) {
		a, _ := v.newPair(serviceRC, ifc.Values{ifc.QPCRetryCount: 7})
		to := v.alloc(8)
		v.mustAsk(control.Request{Verb: control.VerbInject, QPN: uint32(a.number), Syndrome: byte(retryExceeded), Vendor: 0x42})
		a.post(opWrite, remoteSegment(to, v.key), inlineSegment("x"))
		a.post(opNop)
		if e := a.cq.expect(cqeRequesterError, retryExceeded); e[cqeVendor] != 0x42 {
			v.Errorf("vendor syndrome %#x, want 0x42", e[cqeVendor])
		}
		a.cq.expect(cqeRequesterError, flushed)
		v.expectText(to, "\x00")
	})
}

func TestFatalErrorStopsWorkUntilARestart(t *testing.T) {
	bubble(t, Options{}, func(v *driver) {
		disabled := func() bool { return v.dev.barRead(segQueueLow+2, 1)&7 == 1 }
		a, _ := v.newPair(serviceRC, nil)
		v.mustAsk(control.Request{Verb: control.VerbDelay, On: true})
		a.post(opNop)
		v.mustAsk(control.Request{Verb: control.VerbFatal})
		a.post(opNop)
		wait(2 * executionDelay)
		a.cq.expectNone()
		if !disabled() {
			v.Error("the health poll would see nothing wrong")
		}
		if v.start(); disabled() {
			v.Error("the device stays dead after a restart")
		}
	})
}

func TestRecordingAndCounts(t *testing.T) {
	bubble(t, Options{}, func(v *driver) {
		a, b := v.newPair(serviceRC, nil)
		v.mustAsk(control.Request{Verb: control.VerbRecord, On: true})
		b.postReceive(v.alloc(8), 8)
		w := a.place(a.build(opSend, inlineSegment("x")))
		a.flame(padded(w))
		v.mustAsk(control.Request{Verb: control.VerbRecord})
		a.post(opNop)

		counts := v.mustAsk(control.Request{Verb: control.VerbCounters, QPN: uint32(a.number)}).Counts
		if want := (control.Counts{Doorbells: 2, BlueFlames: 1, Requests: 2}); counts != want {
			v.Errorf("counts %+v, want %+v", counts, want)
		}
		a.order(ifc.OpDestroyQP)
		take := func(q *testQP) control.Recording {
			return v.mustAsk(control.Request{Verb: control.VerbRecorded, QPN: uint32(q.number)}).Recording
		}
		if sends := take(a).Sends; len(sends) != 1 || !bytes.Equal(sends[0], w) || len(take(a).Sends) != 0 {
			v.Errorf("recorded %x, want %x once", sends, w)
		}
		if receives := take(b).Receives; len(receives) != 1 || !bytes.Equal(receives[0], v.at(b.ring)[:32]) {
			v.Errorf("recorded the receives %x", receives)
		}
	})
}

func TestMisuseReportsAreBoundedAndTakenOnce(t *testing.T) {
	bubble(t, Options{}, func(v *driver) {
		for range pci.MaxReports + 7 {
			v.write(segTimer, []byte{1})
		}
		if got := v.mustAsk(control.Request{Verb: control.VerbMisuse}).Misuse; len(got) != pci.MaxReports+1 || got[pci.MaxReports] != "and 7 more" {
			v.Errorf("reports %q", got)
		}
	})
}

func TestBadControlRequests(t *testing.T) {
	bubble(t, Options{}, func(v *driver) {
		for want, request := range map[string]control.Request{
			"unknown verb": {Verb: "dance"},
			"no QP 0x5":    {Verb: control.VerbInject, QPN: 5, Syndrome: 1},
			"no QP 0x6":    {Verb: control.VerbCounters, QPN: 6},
		} {
			if _, err := v.ask(request); err == nil || !strings.Contains(err.Error(), want) {
				v.Errorf("%+v: got %v, want %q", request, err, want)
			}
		}
	})
}
