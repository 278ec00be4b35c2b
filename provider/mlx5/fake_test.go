//go:build linux && (amd64 || arm64)

package mlx5

import (
	"encoding/binary"
	"io"
	"strings"
	"syscall"
	"testing"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/internal/provider/providertest"
	"github.com/pureverbs/pureverbs/work"
)

var be = binary.BigEndian

// fakeKernel answers the provider's commands over plain memory. The tests reach
// rings only through the addresses in those commands, as a device would.
type fakeKernel struct {
	kernel.File
	pageSize int
	limits   abi.MLX5AllocUContextResp
	device   abi.ExQueryDeviceResp
	refuse   map[[2]uint16]error // by object and method
	uarBase  uint32              // the number of the first UAR
	// narrowUARs makes it a kernel that has only the driver data to name a CQ's UAR.
	narrowUARs bool

	mapped   map[uint64][]byte // by address
	uarPages [][]byte
	clock    []byte
	handles  uint32
	cqUAR    uint32 // of the last CQ
	driverIn []byte // of the last command that had any
	onResize func(abi.MLX5ResizeCQ, abi.ResizeCQ) error
}

const (
	firstUAR = 64
	firstQPN = 0xabcd00
	firstCQN = 0x7700
)

var neighbour = [6]byte{2, 3, 4, 5, 6, 7}

func newFakeKernel() *fakeKernel {
	return &fakeKernel{
		pageSize: 4096, uarBase: firstUAR, mapped: map[uint64][]byte{}, refuse: map[[2]uint16]error{},
		limits: abi.MLX5AllocUContextResp{
			BFRegSize: 512, CacheLineSize: 64, MaxSQDescSz: 1024, MaxRQDescSz: 512, MaxSendWQEBB: 1 << 15, MaxRecvWR: 1 << 15,
			MaxSRQRecvWR: 1 << 15, CQEVersion: 1, EthMinInline: 1, ClockInfoVersions: 1, NumUARsPerPage: 1,
		},
	}
}

func decode[T any](b []byte) (v T) {
	copy(kernel.Bytes(&v), b)
	return v
}

func answer[T any](m *kernel.Method, id uint16, v T) { copy(m.Attr(id).Data, kernel.Bytes(&v)) }

func (f *fakeKernel) Call(m *kernel.Method) error {
	method := [2]uint16{m.Object, m.ID}
	if err := f.refuse[method]; err != nil {
		return err
	}
	if len(m.Attrs) == 0 {
		return syscall.EINVAL
	}
	if in := m.Attr(abi.AttrUHWIn); in != nil {
		f.driverIn = in.Data
	}
	f.handles++
	if m.Attrs[0].Kind == kernel.AttrNew {
		m.Attrs[0].Value = uint64(f.handles)
	}
	switch method {
	case [2]uint16{abi.ObjectDevice, abi.MethodGetContext}:
		answer(m, abi.AttrUHWOut, f.limits)
	case [2]uint16{abi.MLX5ObjectUAR, abi.MLX5MethodUARObjAlloc}:
		answer(m, abi.MLX5AttrUARObjAllocMmapLength, uint32(f.pageSize))
		answer(m, abi.MLX5AttrUARObjAllocPageID, f.uarBase+uint32(len(f.uarPages))*f.limits.NumUARsPerPage)
	case [2]uint16{abi.ObjectCQ, abi.MethodCQCreate}:
		switch wide, in := m.Attr(abi.MLX5AttrCreateCQUARIndex), decode[abi.MLX5CreateCQ](f.driverIn); {
		case wide != nil && f.narrowUARs:
			return syscall.EPROTONOSUPPORT
		case wide != nil && len(wide.Data) == 4:
			f.cqUAR = decode[uint32](wide.Data)
		case wide == nil && in.Flags&abi.MLX5CreateCQFlagsUARPageIndex != 0:
			f.cqUAR = uint32(in.UARPageIndex)
		default:
			return syscall.EINVAL
		}
		answer(m, abi.AttrUHWOut, firstCQN+f.handles)
	case [2]uint16{abi.ObjectQP, abi.MethodQPCreate}:
		answer(m, abi.AttrCreateQPRespQPNum, firstQPN+f.handles)
	case [2]uint16{abi.ObjectDevice, abi.MethodInvokeWrite}:
		switch decode[uint32](m.Attr(abi.AttrWriteCmd).Data) {
		case abi.CmdFlagExtended | abi.ExCmdQueryDevice:
			answer(m, abi.AttrCoreOut, f.device)
		case abi.CmdCreateAH:
			answer(m, abi.AttrUHWOut, abi.MLX5CreateAHResp{DMAC: neighbour})
		case abi.CmdResizeCQ:
			return f.onResize(decode[abi.MLX5ResizeCQ](f.driverIn), decode[abi.ResizeCQ](m.Attr(abi.AttrCoreIn).Data))
		}
	}
	return nil
}

func (f *fakeKernel) Map(offset uint64, size int, writable bool) ([]byte, error) {
	if !writable && offset != 0x700*uint64(f.pageSize) {
		return nil, syscall.EINVAL
	}
	page, err := f.MapAnonymous(size)
	if writable {
		f.uarPages = append(f.uarPages, page)
	} else {
		f.clock = page
	}
	return page, err
}

func (f *fakeKernel) MapAnonymous(size int) ([]byte, error) {
	if size == 0 || size%f.pageSize != 0 {
		return nil, syscall.EINVAL
	}
	memory := make([]byte, size)
	f.mapped[kernel.Address(memory)] = memory
	return memory, nil
}

func (f *fakeKernel) Unmap(memory []byte) error {
	if len(f.mapped[kernel.Address(memory)]) != len(memory) {
		return syscall.EINVAL
	}
	delete(f.mapped, kernel.Address(memory))
	return nil
}

func (*fakeKernel) Events(int) (io.ReadCloser, error) {
	return io.NopCloser(strings.NewReader("")), nil
}

// at returns size bytes of mapped memory.
func (f *fakeKernel) at(address uint64, size uint32) []byte {
	for start, memory := range f.mapped {
		if address-start < uint64(len(memory)) {
			return memory[address-start:][:size:size]
		}
	}
	panic("the provider named memory that it has not mapped")
}

// uar returns the 4 KiB of a UAR.
func (f *fakeKernel) uar(number uint32) []byte {
	perPage := f.limits.NumUARsPerPage
	return f.uarPages[(number-f.uarBase)/perPage][(number-f.uarBase)%perPage*4096:][:4096]
}

func (f *fakeKernel) open() (provider.Context, error) {
	return Driver.Open(&kernel.Context{File: f, Device: kernel.Device{DriverABI: 1}})
}

// A rig is an open context whose objects end with the test, which fails if memory stays mapped.
type rig struct {
	*fakeKernel
	provider.Context
	t testing.TB
}

func newRig(t testing.TB, changes ...func(*fakeKernel)) *rig {
	f := newFakeKernel()
	for _, change := range changes {
		change(f)
	}
	r := &rig{fakeKernel: f, t: t}
	var err error
	r.Context, err = f.open()
	r.check(err)
	t.Cleanup(func() {
		if err := r.Close(); err != nil || len(f.mapped) != 0 {
			t.Errorf("Close: %v, with %d mappings left", err, len(f.mapped))
		}
	})
	return r
}

func (r *rig) check(err error) {
	if r.t.Helper(); err != nil {
		r.t.Fatal(err)
	}
}

func (r *rig) close(o provider.Object) {
	r.check(o.Destroy())
	r.check(o.Free())
}

// A testCQ is a CQ with the device's view of it.
type testCQ struct {
	*CQ
	rig            *rig
	entries, words []byte
	entrySize      uint32
	producer       uint32
	failures       []work.Completion
}

func (r *rig) newCQ(spec provider.CQSpec) *testCQ {
	q := &testCQ{rig: r}
	spec.Failed = func(c work.Completion) { q.failures = append(q.failures, c) }
	cq, err := r.NewCQ(spec)
	r.check(err)
	r.t.Cleanup(func() { r.close(cq) })
	in := decode[abi.MLX5CreateCQ](r.driverIn)
	q.CQ, q.entrySize, q.words = cq.(*CQ), in.CQESize, r.at(in.DBAddr, 8)
	q.entries = r.at(in.BufAddr, uint32(cq.Size()+1)*in.CQESize)
	return q
}

// push writes a completion, and returns its 64 bytes for the caller to add to.
func (q *testCQ) push(qp *testQP, kind uint8, counter uint32) []byte {
	count := uint32(len(q.entries)) / q.entrySize
	e := q.entries[(q.producer%count+1)*q.entrySize-64:][:64]
	clear(e)
	if qp != nil {
		be.PutUint32(e[32:], qp.in.UIDX)
		be.PutUint32(e[56:], 0x08<<24|qp.Number())
	}
	be.PutUint16(e[60:], uint16(counter))
	e[63] = kind<<4 | uint8(q.producer/count&1)
	q.producer++
	return e
}

func (q *testCQ) pollAll() []work.Completion {
	q.rig.t.Helper()
	dst := make([]work.Completion, q.Size()+2)
	n, err := q.Poll(dst)
	q.rig.check(err)
	return dst[:n]
}

// A testQP is a QP with the device's view of it.
type testQP struct {
	*QP
	cq                     *testCQ
	in                     abi.MLX5CreateQP
	sendMemory, recvMemory []byte
	words, page            []byte
	fetched                uint32      // blocks
	made                   provider.QP // which for DC has another PostSend
}

var services = new(context).Caps().Services

func qpSpec(depth uint32) provider.QPSpec {
	return provider.QPSpec{
		Send: provider.SendRules{
			Depth: depth, MaxSGE: 2, MaxInline: 200, MaxMessage: 1 << 30,
			Ops: services[provider.RC].Ops, Service: services[provider.RC], Windows: providertest.NewWindows(),
		},
		Recv: provider.RecvRules{Depth: depth, MaxSGE: 1},
	}
}

func (r *rig) newQP(cq *testCQ, spec provider.QPSpec) *testQP {
	spec.SendCQ = cq.CQ
	if spec.RecvCQ == nil {
		spec.RecvCQ = cq.CQ
	}
	qp, err := r.NewQP(spec)
	r.check(err)
	r.t.Cleanup(func() { r.close(qp) })
	in := decode[abi.MLX5CreateQP](r.driverIn)
	recvSize := in.RQWQECount << in.RQWQEShift
	native, ok := qp.(*QP)
	if !ok {
		native = qp.(initiator).QP
	}
	return &testQP{
		QP: native, made: qp, cq: cq, in: in, words: r.at(in.DBAddr, 8), page: r.uar(in.BFRegIndex),
		recvMemory: r.at(in.BufAddr, recvSize), sendMemory: r.at(in.BufAddr+uint64(recvSize), in.SQWQECount*64),
	}
}

func (q *testQP) post(reqs ...work.Send) {
	q.cq.rig.t.Helper()
	_, err := q.PostSend(reqs)
	q.cq.rig.check(err)
}

// fetch returns the WQEs that the doorbell record has announced, in whole
// blocks, and completes those that ask for it.
func (q *testQP) fetch() (wqes [][]byte) {
	for q.fetched&0xffff != be.Uint32(q.words[4:]) {
		var wqe []byte
		first := q.fetched
		for ; wqe == nil || len(wqe) < int(wqe[7])*16; q.fetched++ {
			wqe = append(wqe, q.sendMemory[q.fetched%q.in.SQWQECount*64:][:64]...)
		}
		if index := be.Uint16(wqe[1:]); index != uint16(first) {
			q.cq.rig.t.Fatalf("the WQE at block %d has index %d", first, index)
		}
		if wqe[11]&8 != 0 {
			q.cq.push(q, 0, first)
		}
		wqes = append(wqes, wqe)
	}
	return wqes
}
