package uverbs

import (
	"encoding/binary"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/provider/rxe"
	"github.com/pureverbs/pureverbs/work"
)

// scatterDriver is a provider that is as unlike the real ones as the contract allows. It has no connections,
// no order and no interrupts. Its kernel objects are those of an in-process rxe, and a test plays its adapter.
var scatterDriver = provider.Driver{ID: scatterID, Name: "scatter", Open: func(k *kernel.Context) (provider.Context, error) {
	objects, err := rxe.Driver.Open(k)
	return &scatterContext{provider.Defaults{Kernel: k}, objects}, err
}}

const (
	scatterID           = 1000
	scatter   Transport = 100
)

var scatterVector = provider.Vector{0: 's'}

type scatterContext struct {
	provider.Defaults
	objects provider.Context
}

func (*scatterContext) Caps() provider.Caps {
	return provider.Caps{MaxInline: 32, NoInterrupts: true, Services: map[provider.Transport]provider.Service{
		provider.Transport(scatter): {
			QPType: abi.QPTUD, Ops: provider.Ops(work.OpWrite, work.OpRead), Attrs: abi.QPAttrQKey, Reliable: true, Addressed: true, Unordered: true,
			Limits: map[work.Op]provider.OpLimits{work.OpRead: {MaxSGE: 1, MaxLen: 1 << 20}},
		},
	}}
}

func (c *scatterContext) RegisterMemory(spec provider.MRSpec) (abi.RegMRResp, error) {
	return c.Kernel.RegMR(spec.PD.Handle, spec.Memory, spec.IOVA, spec.Access, kernel.DriverData{In: []byte("register")})
}

func (c *scatterContext) ModifyQP(_ provider.QP, in abi.ModifyQP) error {
	return c.Kernel.ModifyQP(in, kernel.DriverData{In: []byte("modified")})
}

func (c *scatterContext) NewAH(spec provider.AHSpec) (uint32, provider.Vector, error) {
	handle, _, err := c.objects.NewAH(spec)
	return handle, scatterVector, err
}

func (c *scatterContext) NewCQ(spec provider.CQSpec) (provider.CQ, error) {
	object, err := c.objects.NewCQ(spec)
	return &scatterCQ{CQ: object}, err
}

func (c *scatterContext) NewQP(spec provider.QPSpec) (provider.QP, error) {
	object, err := c.objects.NewQP(spec)
	q := &scatterQP{QP: object, cq: spec.SendCQ.(*scatterCQ)}
	q.sends.Init(spec.Send)
	return q, err
}

type scatterQP struct {
	provider.QP
	cq       *scatterCQ
	sends    provider.TaggedSends
	inFlight []scatterEntry // guarded by cq.mu; they outlast a reset
}

type scatterEntry struct {
	qp     *scatterQP
	tag    uint16
	vector provider.Vector
}

func (q *scatterQP) Sends() *provider.Sends { return &q.sends.Sends }
func (q *scatterQP) Reset()                 { q.sends.Reset() }

func (q *scatterQP) PostSend(reqs []work.Send) (int, error) {
	q.cq.mu.Lock()
	defer q.cq.mu.Unlock()
	count, full := q.sends.Fit(reqs)
	for i := range reqs[:count] {
		checked, err := q.sends.Check(&reqs[i])
		if err != nil {
			return i, err
		}
		slot, tag := q.sends.Claim()
		slot.Op, slot.Len = reqs[i].Op, checked.Len
		slot.Record(tag, reqs[i].ID)
		q.sends.Publish(q.sends.Posted + 1)
		q.inFlight = append(q.inFlight, scatterEntry{q, tag, *checked.Vector})
	}
	return count, full
}

// finish has the adapter complete the request at a place among those in flight.
func (q *scatterQP) finish(place int) {
	q.cq.mu.Lock()
	defer q.cq.mu.Unlock()
	q.cq.entries = append(q.cq.entries, q.inFlight[place])
	q.inFlight = slices.Delete(q.inFlight, place, place+1)
}

type scatterCQ struct {
	provider.CQ
	polls   atomic.Int64
	mu      sync.Mutex
	entries []scatterEntry
}

func (*scatterCQ) Arm(bool) error { panic("a CQ without interrupts was armed") }

func (q *scatterCQ) Poll(dst []work.Completion) (n int, _ error) {
	q.polls.Add(1)
	q.mu.Lock()
	defer q.mu.Unlock()
	for ; n < len(dst) && len(q.entries) > 0; q.entries = q.entries[1:] {
		e := q.entries[0]
		if slot, pending := e.qp.sends.Find(e.tag); pending {
			dst[n] = work.Completion{ID: slot.ID, Op: slot.Op, Len: slot.Len, QPN: e.qp.Number()}
			e.qp.sends.Retire(slot)
			n++
		}
	}
	return n, nil
}

// A scatterMachine lists its device as scatterDriver's, and records the commands that it gets.
type scatterMachine struct {
	kernel.System
	file *recordingFile
}

func (m scatterMachine) Devices() ([]kernel.Device, error) {
	devices, err := m.System.Devices()
	for i := range devices {
		devices[i].DriverID = scatterID
	}
	return devices, err
}

func (m scatterMachine) Open(dev kernel.Device) (_ kernel.File, err error) {
	m.file.File, err = m.System.Open(dev)
	return m.file, err
}

type recordingFile struct {
	kernel.File
	mu       sync.Mutex
	commands []recordedCommand
}

type recordedCommand struct {
	id         uint32
	driverData string
}

func (f *recordingFile) Call(m *kernel.Method) error {
	if m.Object == abi.ObjectDevice && m.ID == abi.MethodInvokeWrite && len(m.Attrs) > 0 {
		command := recordedCommand{id: binary.NativeEndian.Uint32(m.Attr(abi.AttrWriteCmd).Data)}
		if in := m.Attr(abi.AttrUHWIn); in != nil {
			command.driverData = string(in.Data)
		}
		f.mu.Lock()
		f.commands = append(f.commands, command)
		f.mu.Unlock()
	}
	return f.File.Call(m)
}

// recorded returns the commands so far. A Close in another goroutine may still be adding to them.
func (f *recordingFile) recorded() []recordedCommand {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Clone(f.commands)
}
