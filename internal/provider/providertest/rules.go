// Package providertest has the checks that every provider's unit tests run.
package providertest

import (
	"errors"
	"math/rand/v2"
	"reflect"
	"testing"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/internal/token"
	"github.com/pureverbs/pureverbs/work"
)

// WindowKey is the key of the one window that NewWindows returns.
const WindowKey = 0x41424301

// NewWindows returns a window with the number 0.
func NewWindows() *provider.Windows {
	return &provider.Windows{All: []provider.Window{{Key: WindowKey, Allocated: true}}}
}

// A Device plays the device for one queue pair. It checks the WQEs that were posted since its last
// call against the accepted requests, completes the signalled ones, and returns what a poll then gives.
type Device func(accepted []work.Send) []work.Completion

// CheckEncoder posts seeded requests, at and just past the edges of the rules, to queue pairs of each service
// and of several shapes. A provider must refuse exactly those that SendRules.Check or a full queue refuses, with the same error.
func CheckEncoder(t *testing.T, caps provider.Caps, newQP func(*testing.T, provider.SendRules) (provider.QP, Device)) {
	for name, change := range map[string]func(*provider.SendRules){
		"usual":          func(*provider.SendRules) {},
		"one SGE":        func(s *provider.SendRules) { s.MaxSGE = 1 },
		"little inline":  func(s *provider.SendRules) { s.MaxInline = 4 },
		"short messages": func(s *provider.SendRules) { s.MaxMessage = 8 },
		"long messages":  func(s *provider.SendRules) { s.MaxMessage = provider.MaxMessage },
		"few operations": func(s *provider.SendRules) { s.Ops &^= provider.Ops(work.OpRead, work.OpSendImm, work.OpInvalidate) },
	} {
		t.Run(name, func(t *testing.T) {
			for _, service := range caps.Services {
				if service.Target {
					continue
				}
				rules := provider.SendRules{
					Depth: 5, MaxSGE: 3, MaxInline: 300, MaxMessage: 1 << 30, Ops: service.Ops, Service: service,
					Routes: new(provider.Routes), Windows: NewWindows(),
				}
				change(&rules)
				qp, device := newQP(t, rules)
				checkEncoder(t, &rules, qp, device)
			}
		})
	}
}

func checkEncoder(t *testing.T, rules *provider.SendRules, qp provider.QP, device Device) {
	route, err := rules.Routes.Add(provider.Vector{})
	if err != nil {
		t.Fatal(err)
	}
	var (
		random   = rand.New(rand.NewPCG(1, 2))
		model    = queueModel{rules: rules}
		accepted []work.Send
		total    int
	)
	for range 3000 {
		batch := make([]work.Send, random.IntN(4))
		for i := range batch {
			batch[i] = doubtfulRequest(random, route)
		}
		posted, err := qp.PostSend(batch)
		wantPosted, wantErr := model.post(batch, qp.Number())
		if posted != wantPosted || !errors.Is(err, wantErr) && !reflect.DeepEqual(err, wantErr) {
			t.Fatalf("%+v: posted %d (%v), want %d (%v)", batch, posted, err, wantPosted, wantErr)
		}
		accepted, total = append(accepted, batch[:posted]...), total+posted
		if random.IntN(4) > 0 {
			continue
		}
		if got, want := device(accepted), model.poll(); len(got)+len(want) > 0 && !reflect.DeepEqual(got, want) {
			t.Fatalf("polled %+v, want %+v", got, want)
		}
		accepted = nil
	}
	if total < 20 {
		t.Errorf("only %d requests were posted", total)
	}
}

// A queueModel is a send queue as the documentation describes it.
type queueModel struct {
	rules               *provider.SendRules
	pending, unsignaled uint32
	due                 []work.Completion
}

func (m *queueModel) post(batch []work.Send, qpn uint32) (int, error) {
	for i := range batch {
		r := &batch[i]
		checked, err := m.rules.Check(r)
		quiet := r.Flags&work.Unsignaled != 0
		switch {
		case m.pending == m.rules.Depth:
			return i, fault.ErrQueueFull
		case quiet && m.unsignaled+1 == m.rules.Depth:
			return i, fault.ErrUnsignaled
		case err != nil:
			return i, err
		case quiet:
			m.unsignaled++
		default:
			m.unsignaled, m.due = 0, append(m.due, work.Completion{ID: r.ID, Op: r.Op, Len: checked.Len, QPN: qpn})
		}
		m.pending++
	}
	return len(batch), nil
}

func (m *queueModel) poll() (due []work.Completion) {
	due, m.due, m.pending = m.due, nil, m.unsignaled
	return due
}

func doubtfulRequest(random *rand.Rand, route uint32) work.Send {
	pick := func(values ...uint32) uint32 { return values[random.IntN(len(values))] }
	seldom := func() bool { return random.IntN(16) == 0 }
	r := work.Send{
		ID: random.Uint64(), Imm: random.Uint32(), Invalidate: random.Uint32(), Add: random.Uint64(), Compare: random.Uint64(), Swap: random.Uint64(),
		Op: work.Op(pick(0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3, 4, 5, 6, 8, 9, 10, 11, 12, 32, 255)), Flags: work.Flags(pick(0, 0, 1, 1, 1, 1, 1, 2, 3, 4, 5, 6, 7, 9, 16)),
	}
	if isSend := r.Op <= work.OpSendImm || r.Op == work.OpSendInvalidate; isSend == seldom() {
		r.Remote = work.Remote{Addr: random.Uint64() &^ uint64(pick(7, 7, 7, 3)), Len: uint64(pick(0, 7, 8, 4096, 4096, 1<<31)), Key: pick(WindowKey, WindowKey+7, random.Uint32())}
		r.Binding = work.Binding(token.NewBinding(pick(0, 0, 0, 1), 3, 4))
	}
	if !seldom() {
		r.Dest = work.Dest(token.NewDest(route, 1, 2))
	}
	shape := random.IntN(16)
	if shape < 6 {
		r.Inline = make([]byte, pick(8, random.Uint32N(20), random.Uint32N(310)))
		for i := range r.Inline {
			r.Inline[i] = byte(random.Uint32())
		}
	}
	if shape >= 5 && shape < 13 {
		for range pick(1, 1, 1, 1, 2, 3, 4) {
			r.Local = append(r.Local, work.SGE{Addr: random.Uint64(), Len: pick(0, 1, 8, 8, 8, 8, 4096, 4097, 1<<31, provider.BadSliceLen), Key: random.Uint32()})
		}
	}
	return r
}
