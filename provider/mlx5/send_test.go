//go:build linux && (amd64 || arm64)

package mlx5

import (
	"bytes"
	"encoding/hex"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/internal/provider/providertest"
	"github.com/pureverbs/pureverbs/internal/token"
	"github.com/pureverbs/pureverbs/work"
)

var (
	local  = []work.SGE{{Addr: 0x1112131415161718, Len: 8, Key: 0x21222324}}
	remote = work.Remote{Addr: 0x3132333435363738, Len: 1 << 20, Key: 0x41424344}
)

const (
	localHex  = "00000008 21222324 1112131415161718 "
	remoteHex = "3132333435363738 41424344 00000000 "
	zeroHex   = "00000000 00000000 00000000 00000000 "
)

// wantHex fails unless got starts with want.
func wantHex(t *testing.T, got []byte, want string) {
	t.Helper()
	if want = strings.ReplaceAll(want, " ", ""); !strings.HasPrefix(hex.EncodeToString(got), want) {
		t.Errorf("got  %x\nwant %s", got, want)
	}
}

func TestWQEOfEachOperation(t *testing.T) {
	binding := work.Binding(token.NewBinding(0, 0x51525354, abi.AccessRemoteRead|abi.AccessRemoteAtomic))
	for _, test := range []struct {
		request work.Send
		want    string // with Q for the QP's number
	}{
		{work.Send{Op: work.OpSend, Imm: 9}, "0000000a Q01 00000008 00000000"},
		{work.Send{Op: work.OpSend, Imm: 9, Local: local, Flags: work.Solicited}, "0000000a Q02 0000000a 00000000" + localHex},
		{work.Send{Op: work.OpSendImm, Imm: 0x01020304, Inline: []byte("abc")}, "0000000b Q02 00000008 01020304 80000003 616263"},
		{work.Send{Op: work.OpSendInvalidate, Invalidate: 0x0506, Local: []work.SGE{{}, local[0]}}, "00000001 Q02 00000008 00000506" + localHex},
		{work.Send{Op: work.OpWrite, Remote: remote, Local: local, Flags: work.Unsignaled}, "00000008 Q03 00000000 00000000" + remoteHex + localHex},
		{work.Send{Op: work.OpWriteImm, Imm: 7, Remote: remote}, "00000009 Q02 00000008 00000007" + remoteHex},
		{work.Send{Op: work.OpRead, Remote: remote, Local: local, Flags: work.Fence}, "00000010 Q03 00000088 00000000" + remoteHex + localHex},
		{work.Send{Op: work.OpFetchAdd, Add: 5, Compare: 6, Remote: remote, Local: local},
			"00000012 Q04 00000008 00000000" + remoteHex + "0000000000000005 0000000000000000" + localHex},
		{work.Send{Op: work.OpCompareSwap, Compare: 6, Swap: 7, Remote: remote, Local: local},
			"00000011 Q04 00000008 00000000" + remoteHex + "0000000000000007 0000000000000006" + localHex},
		{work.Send{Op: work.OpInvalidate, Invalidate: 0x0506}, "00000025 Q08 00000008 00000506 98000000 00000000 0000000020006000" +
			zeroHex + zeroHex + "40000000 ffffff00 0000000000000000" + zeroHex + zeroHex + zeroHex},
		{work.Send{Op: work.OpBind, Remote: remote, Binding: binding}, "00000025 Q0c 00000008 41424301 b0000000 00040000 00000000203c6041" +
			zeroHex + zeroHex + "00005000 Q44 0000000000000000 3132333435363738 0000000000100000" + zeroHex + zeroHex +
			"00100000 51525354 3132333435363738" + zeroHex + zeroHex + zeroHex},
	} {
		t.Run(test.request.Op.String(), func(t *testing.T) {
			r := newRig(t)
			q := r.newQP(r.newCQ(provider.CQSpec{Size: 4}), qpSpec(4))
			copy(q.sendMemory, bytes.Repeat([]byte{0xee}, 256))
			q.post(test.request)
			wantHex(t, q.fetch()[0], strings.ReplaceAll(test.want, "Q", fmt.Sprintf("%06x", q.Number())))
		})
	}
}

func TestWindowOperationFencesTheNextRequest(t *testing.T) {
	r := newRig(t)
	q := r.newQP(r.newCQ(provider.CQSpec{Size: 8}), qpSpec(8))
	invalidate, send := work.Send{Op: work.OpInvalidate}, work.Send{Local: local}
	q.post(invalidate)
	q.post(send)
	q.post(send, invalidate, work.Send{Local: local, Flags: work.Fence}, send)
	var flags []byte
	for _, wqe := range q.fetch() {
		flags = append(flags, wqe[11])
	}
	wantHex(t, flags, "08 28 08 08 88 08")

	_, err := q.PostSend([]work.Send{{Op: work.OpBind, Remote: work.Remote{Len: 1<<31 + 1}}})
	if !errors.Is(err, fault.ErrUnsupported) {
		t.Errorf("bind of over 2 GiB: %v", err)
	}
}

func TestBindWaitsForTheWindowsLock(t *testing.T) {
	r := newRig(t)
	q := r.newQP(r.newCQ(provider.CQSpec{Size: 4}), qpSpec(4))
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1)) // so the lock's holder leaves only once the post waits
	q.sends.Windows.Lock.Lock()
	go q.sends.Windows.Lock.Unlock()
	n, err := q.PostSend([]work.Send{{}, {Op: work.OpBind, Remote: remote}, {}})
	if wqes := q.fetch(); n != 3 || err != nil || len(wqes) != 3 || q.sends.Windows.All[0].Key != remote.Key {
		t.Errorf("posted %d (%v) as %x", n, err, wqes)
	}
}

func TestEncoderKeepsTheRules(t *testing.T) {
	providertest.CheckEncoder(t, provider.Caps{Services: services}, func(t *testing.T, rules provider.SendRules) (provider.QP, providertest.Device) {
		r := newRig(t)
		q := r.newQP(r.newCQ(provider.CQSpec{Size: 8}), provider.QPSpec{Send: rules})
		afterWindowOp := false
		return q.made, func(accepted []work.Send) []work.Completion {
			wqes := q.fetch()
			if len(wqes) != len(accepted) {
				t.Fatalf("%d requests made %d WQEs", len(accepted), len(wqes))
			}
			for i, req := range accepted {
				wqe, data := wqes[i][:int(wqes[i][7])*16], wireData(&req)
				if len(req.Inline) > 0 {
					wqe = wqe[:len(wqe)-(-len(data)&15)]
				}
				if wqe[3] != opcodes[req.Op] || !bytes.HasSuffix(wqe, data) || (wqe[11]&0x20 != 0) != (afterWindowOp && req.Flags&work.Fence == 0) {
					t.Fatalf("%+v, with afterWindowOp=%v, became %x", req, afterWindowOp, wqe)
				}
				afterWindowOp = provider.WindowOps.Has(req.Op)
			}
			return q.cq.pollAll()
		}
	})
}

// wireData returns the end of a request's WQE, without padding.
func wireData(r *work.Send) (data []byte) {
	if len(r.Inline) > 0 {
		return append(be.AppendUint32(nil, 1<<31|uint32(len(r.Inline))), r.Inline...)
	}
	for _, sge := range r.Local {
		if sge.Len != 0 {
			data = be.AppendUint64(be.AppendUint32(be.AppendUint32(data, sge.Len&^(1<<31)), sge.Key), sge.Addr)
		}
	}
	return data
}

// The doorbell names the last request that was posted, whatever the refused one has left in the ring.
func TestRequestsBeforeARefusedOneAreRung(t *testing.T) {
	r := newRig(t)
	q := r.newQP(r.newCQ(provider.CQSpec{Size: 4}), qpSpec(4))
	good, bad := work.Send{Inline: make([]byte, 150)}, work.Send{Op: work.OpWrite, Inline: make([]byte, 200)}
	for i := range 24 {
		count, register := 1+i%2, q.page[0x800+i%2*256:][:256]
		if n, err := q.PostSend(append(slices.Repeat([]work.Send{good}, count), bad)); n != count || !errors.Is(err, fault.ErrInvalid) {
			t.Fatalf("posted %d: %v", n, err)
		}
		want := q.fetch()[count-1]
		if count > 1 {
			want = want[:8]
		}
		if !bytes.HasPrefix(register, want) {
			t.Fatalf("post %d: the register has %x, want %x", i, register, want)
		}
		q.cq.pollAll()
	}
}

func TestPostersAndPollerWriteSeparateCacheLines(t *testing.T) {
	r := newRig(t)
	q := r.newQP(r.newCQ(provider.CQSpec{Size: 4}), qpSpec(4))
	providertest.CheckCacheLines(t, q.QP,
		func() {
			q.post(work.Send{Op: work.OpInvalidate}, work.Send{Op: work.OpInvalidate, Flags: work.Unsignaled})
		},
		func() { _, _ = q.PostRecv([]work.Recv{{}}) },
		func() { q.fetch(); q.cq.pollAll() },
		func() { q.cq.push(q, kindRecv, 0); q.cq.pollAll() })

	s, sharing := r.newSRQ(3)
	providertest.CheckCacheLines(t, s.SRQ,
		func() { _, _ = s.PostRecv([]work.Recv{{}}) },
		func() { sharing.cq.push(sharing, kindRecv, 0); sharing.cq.pollAll() })
}

// Each request goes alone, so the register must get what the ring has.
func TestInlineDataAndCountersWrap(t *testing.T) {
	r := newRig(t)
	spec := qpSpec(2)
	spec.Send.MaxInline = 300
	q := r.newQP(r.newCQ(provider.CQSpec{Size: 1}), spec)
	payload := make([]byte, 600)
	for i := range payload {
		payload[i] = byte(i*7 + 1)
	}
	for i := 0; q.fetched < 1<<16+64; i++ {
		data := payload[i%256:][:1+i%300]
		register := q.page[0x800+i%2*256:][:256]
		clear(register)
		q.post(work.Send{ID: uint64(i), Inline: data})
		wqe := q.fetch()[0]
		if be.Uint32(wqe[16:]) != 1<<31|uint32(len(data)) || !bytes.HasPrefix(wqe[20:], data) {
			t.Fatalf("request %d: %x lacks %x", i, wqe, data)
		}
		want := make([]byte, 256)
		if len(wqe) <= 256 {
			copy(want, wqe)
		} else {
			copy(want, wqe[:8])
		}
		if !bytes.Equal(register, want) {
			t.Fatalf("request %d: the register has %x, want %x", i, register, want)
		}
		if got := q.cq.pollAll(); len(got) != 1 || got[0] != (work.Completion{ID: uint64(i), Len: uint32(len(data)), QPN: q.Number()}) {
			t.Fatalf("request %d: polled %+v", i, got)
		}
	}
}

func TestPlainDoorbell(t *testing.T) {
	for name, test := range map[string]struct {
		blueFlameSize uint32
		plain         bool
		batch, step   int
	}{
		"asked for":    {512, true, 1, 0},
		"no BlueFlame": {0, false, 1, 0},
		"a batch":      {512, false, 3, 256},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, func(f *fakeKernel) { f.limits.BFRegSize = test.blueFlameSize })
			spec := qpSpec(16)
			spec.PlainDoorbell = test.plain
			q := r.newQP(r.newCQ(provider.CQSpec{Size: 16}), spec)
			for i := range 3 {
				clear(q.page)
				q.post(slices.Repeat([]work.Send{{Local: local}}, test.batch)...)
				want := make([]byte, 4096)
				copy(want[0x800+i%2*test.step:], q.fetch()[test.batch-1][:8])
				if !bytes.Equal(q.page, want) {
					t.Fatalf("doorbell %d wrote %x", i, bytes.Trim(q.page, "\x00"))
				}
			}
		})
	}
}

func TestFullQueueOfLargestRequests(t *testing.T) {
	r := newRig(t)
	q := r.newQP(r.newCQ(provider.CQSpec{Size: 4}), qpSpec(4))
	write := work.Send{Op: work.OpWrite, Remote: remote, Inline: make([]byte, 200)}
	if n, err := q.PostSend(slices.Repeat([]work.Send{write}, 5)); n != 4 || !errors.Is(err, fault.ErrQueueFull) || len(q.fetch()) != 4 {
		t.Fatalf("posted %d: %v", n, err)
	}
	if _, err := q.PostSend([]work.Send{{Local: local}}); !errors.Is(err, fault.ErrQueueFull) {
		t.Fatalf("before the poll: %v", err)
	}
	q.cq.pollAll()
	q.post(write)
}

func TestResetStartsBothRingsAfresh(t *testing.T) {
	r := newRig(t)
	q := r.newQP(r.newCQ(provider.CQSpec{Size: 4}), qpSpec(2))
	for range 2 {
		q.post(work.Send{Local: local}, work.Send{Op: work.OpInvalidate})
		_, err := q.PostRecv([]work.Recv{{Local: local}, {}})
		r.check(err)
		wantHex(t, q.words, "00000002 00000003")
		wantHex(t, q.sendMemory[8:], "00000008")
		q.Reset()
		wantHex(t, q.words, "00000000 00000000")
	}
}

func TestDatagramVectors(t *testing.T) {
	grh := abi.GlobalRoute{DGID: [16]byte{0: 0xfe, 15: 9}, FlowLabel: 0x84321, SGIDIndex: 3, HopLimit: 64, TrafficClass: 0x68}
	const gid = "fe000000000000000000000000000009"
	attr := abi.AHAttr{GRH: grh, DLID: 0x1234, SL: 0xd, SrcPathBits: 0x85, IsGlobal: 1}
	inSubnet := attr
	inSubnet.IsGlobal, inSubnet.StaticRate = 0, 15 // 25 Gb/s
	for name, test := range map[string]struct {
		spec provider.AHSpec
		want string
	}{
		"RoCE v2":             {provider.AHSpec{Attr: attr, Ethernet: true, GIDType: abi.GIDTypeRoCEV2}, "0a00c300 00000000 020304050607 6840 00384321" + gid},
		"RoCE v1":             {provider.AHSpec{Attr: attr, Ethernet: true, GIDType: abi.GIDTypeRoCEV1}, "0a000000 00000000 020304050607 6840 00384321" + gid},
		"InfiniBand":          {provider.AHSpec{Attr: inSubnet}, "9d051234 00000000 000000000000 0000 00000000" + zeroHex},
		"InfiniBand with GRH": {provider.AHSpec{Attr: attr}, "0d051234 00000000 000000000000 6840 40384321" + gid},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			_, vector, err := r.NewAH(test.spec)
			r.check(err)
			spec := qpSpec(2)
			spec.Send.Service, spec.Send.Routes = services[provider.UD], new(provider.Routes)
			route, err := spec.Send.Routes.Add(vector)
			r.check(err)
			q := r.newQP(r.newCQ(provider.CQSpec{Size: 2}), spec)
			q.post(work.Send{Local: local, Dest: work.Dest(token.NewDest(route, 0x654321, 0x11223344))})
			wantHex(t, q.fetch()[0][7:], "05 00000008 00000000 11223344 00000000 80654321"+test.want+localHex)
		})
	}
}

func TestUnlabelledFlowsSpreadOverPorts(t *testing.T) {
	ports := map[uint16]bool{}
	for range 64 {
		port := sourcePort(0)
		if ports[port] = true; port < 0xc000 {
			t.Fatalf("port %#x is outside RoCE's range", port)
		}
	}
	if len(ports) == 1 {
		t.Error("every flow has the same port")
	}
}
