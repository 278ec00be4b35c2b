package faults

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/cm"
	"github.com/pureverbs/pureverbs/internal/bridge"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// hungAfter exceeds the connection manager's patience. In process the clock is virtual.
const hungAfter = 30 * time.Minute

// A trial is one run of a scenario, with at most one fault. A party to it stops at its first error, and closes what it has.
type trial struct {
	*injector
	t     *testing.T
	nodes []*testbed.Node
	// ctx ends only if the trial hangs. meeting also ends once a party has failed,
	// and is for calls that cannot know that the other side will never come.
	ctx, meeting context.Context
	giveUp       context.CancelFunc

	devices []*uverbs.Device
	opened  holdings // by the devices alone

	reports sync.Mutex
	errs    []error
	logged  []error
}

// open opens the device of a node behind the injector. The trial closes it.
func (r *trial) open(node int) *uverbs.Device {
	n := r.nodes[node]
	device := must(bridge.Get[uverbs.Device, uverbs.PD, uverbs.CQ, uverbs.QP]().Open(&machine{n.System, r.injector}, n.Name))(r, "device")
	r.devices, r.opened = append(r.devices, device), r.holdings()
	return device
}

// arm starts the counting of calls. Those before it are another scenario's.
func (r *trial) arm() { r.locked(func() { r.armed = true }) }

// note records an error, which must name its operation.
func (r *trial) note(operation string, err error) {
	if err == nil {
		return
	}
	if !strings.Contains(strings.ToLower(err.Error()), strings.ToLower(operation)) && !errors.Is(err, context.Canceled) {
		r.t.Errorf("the error does not say %q: %v", operation, err)
	}
	r.reports.Lock()
	defer r.reports.Unlock()
	r.errs = append(r.errs, err)
}

// must ends the calling party unless err is nil.
func (r *trial) must(operation string, err error) {
	if err != nil {
		r.note(operation, err)
		time.AfterFunc(time.Second, r.giveUp) // the others may yet learn the cause
		runtime.Goexit()
	}
}

func must[T any](value T, err error) func(r *trial, operation string) T {
	return func(r *trial, operation string) T {
		r.must(operation, err)
		return value
	}
}

func (r *trial) close(c io.Closer) {
	r.locked(func() { r.closes++ })
	r.note("", c.Close())
	r.locked(func() { r.closes-- })
}

// together runs parties at once, and waits for them all.
func (r *trial) together(parties ...func()) {
	var running sync.WaitGroup
	for _, party := range parties {
		running.Go(party)
	}
	running.Wait()
}

// same fails the test whatever the fault: a call that succeeds has moved the right bytes.
func (r *trial) same(got, want []byte) {
	if !bytes.Equal(got, want) {
		r.t.Errorf("got %d bytes that begin %.8x, want %d that begin %.8x", len(got), got, len(want), want)
	}
}

// logger records the errors that have no caller to go to, such as those of a listener's handshakes.
func (r *trial) logger() *slog.Logger { return slog.New(errorLog{slog.DiscardHandler, r}) }

type errorLog struct {
	slog.Handler
	r *trial
}

func (errorLog) Enabled(_ context.Context, level slog.Level) bool { return level >= slog.LevelWarn }

func (l errorLog) Handle(_ context.Context, record slog.Record) error {
	for attr := range record.Attrs {
		if err, is := attr.Value.Any().(error); is {
			l.r.reports.Lock()
			l.r.logged = append(l.r.logged, err)
			l.r.reports.Unlock()
		}
	}
	return nil
}

func runTrial(t *testing.T, nodes []*testbed.Node, s scenario, f fault) *trial {
	r := &trial{injector: &injector{fault: f, counts: map[call]int{}}, t: t, nodes: nodes}
	var cancel context.CancelFunc
	r.ctx, cancel = context.WithTimeout(t.Context(), hungAfter)
	defer cancel()
	r.meeting, r.giveUp = context.WithCancel(r.ctx)
	r.together(func() { s.play(r) })
	if r.ctx.Err() != nil {
		t.Errorf("hung, with these errors: %v", errors.Join(r.errs...))
	}
	r.judgeLeaks()
	r.judgeErrors()
	return r
}

func (r *trial) reported() []error {
	r.reports.Lock()
	defer r.reports.Unlock()
	return slices.Concat(r.errs, r.logged)
}

func (r *trial) judgeLeaks() {
	held, want := r.holdings(), r.opened
	if len(r.devices) > 0 && r.devices[0].Info().Driver == "mlx5" {
		want.mappings = held.mappings // doorbell pages stay with the device
	}
	if excused := r.fault.unplug || r.fault.releases && len(r.reported()) > 0; held != want && !excused {
		r.t.Errorf("with all but the devices closed, the kernel holds %+v, not %+v; errors: %v", held, want, r.reported())
	}
	for _, device := range r.devices {
		r.close(device)
	}
	if held := r.holdings(); held.descriptors != 0 || held.mappings != 0 {
		r.t.Errorf("with the devices closed, the kernel holds %+v", held)
	}
}

// judgeErrors lets a scenario succeed in spite of its fault. If it fails, some party must have learnt the true cause.
func (r *trial) judgeErrors() {
	if len(r.errs) == 0 {
		return
	}
	causes := []error{r.fault.errno}
	switch {
	case r.fault.unplug:
		causes = []error{uverbs.ErrDeviceLost, uverbs.ErrNoDevice, syscall.ENODEV, syscall.ENXIO}
	case r.fault.call == createMR:
		r.wantCause(uverbs.ErrMemlock)
	case r.fault.call == cmCommands[abi.UCMCmdQueryRoute], r.fault.call == descriptor("device list"):
		// A listener rejects a request whose device it cannot find out, and carries on.
		causes = append(causes, uverbs.ErrRejected)
	}
	// A party that was done with its device need not learn that it is gone.
	ownTrouble := func(err error) bool { return !errors.Is(err, work.StatusRetryExceeded) }
	if r.fault.unplug && !slices.ContainsFunc(r.errs, ownTrouble) {
		return
	}
	if r.struckInClose && (r.fault.unplug || !r.fault.releases) {
		// Close does not promise that its goodbye arrives. Without it, the peer sees a connection that broke.
		causes = append(causes, cm.ErrDisconnected, work.StatusRetryExceeded)
	}
	r.wantCause(causes...)
}

// wantCause looks for an error that matches one of causes, and says more than that.
func (r *trial) wantCause(causes ...error) {
	for _, err := range r.reported() {
		if slices.ContainsFunc(causes, func(cause error) bool { return errors.Is(err, cause) && err.Error() != cause.Error() }) {
			return
		}
	}
	r.t.Errorf("no error explains itself and matches one of %q:\n%v", causes, errors.Join(r.reported()...))
}

func (f fault) String() string {
	if f.unplug {
		return fmt.Sprintf("unplug at %s %d", f.name, f.nth)
	}
	return fmt.Sprintf("%s %d", f.name, f.nth)
}
