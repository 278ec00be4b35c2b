package efa

import (
	"bytes"
	"errors"
	"slices"
	"testing"
	"unsafe"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/internal/provider/providertest"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/token"
	"github.com/pureverbs/pureverbs/work"
)

// The rings are small, so that tests lap them often, and a doorbell covers two requests at most.
const testRing, testBatch, testQPN = 8, 2, 3

func testContext() *context {
	c := &context{
		rings:   abi.EFAAllocUContextResp{InlineBufSize: inlineSize},
		limits:  abi.EFAQueryDeviceResp{MaxSQSGE: sendSGEs, MaxRDMASize: 1 << 30, DeviceCaps: abi.EFACapRDMARead | abi.EFACapRDMAWrite},
		maxSend: 8928, qps: newQPTable(4),
	}
	c.senders.known.Store(new([]gid))
	return c
}

// A playedQP is a queue pair over plain memory, for which the test plays the device.
type playedQP struct {
	*QP
	t  *testing.T
	cq *CQ

	wqes        [testRing]sendWQE
	descriptors [testRing]descriptor
	cqes        [testRing]cqe
	doorbells   [2]uint32

	fetched, completed uint32
}

func newPlayedQP(t *testing.T, rules provider.SendRules) *playedQP {
	c := testContext()
	p := &playedQP{t: t, QP: &QP{number: testQPN, maxInline: min(rules.MaxInline, inlineSize), maxSendSGE: min(rules.MaxSGE, sendSGEs)}}
	p.sends.Init(rules)
	p.recvs.Init(provider.RecvRules{Depth: 4, MaxSGE: 2})
	staged := make([]sendWQE, testBatch)
	p.sendRing = sendRing{
		start: unsafe.Pointer(&p.wqes), mask: testRing - 1, lapBit: testRing, staged: &staged[0], batch: testBatch,
		doorbell: &p.doorbells[0],
	}
	p.recvRing = recvRing{start: unsafe.Pointer(&p.descriptors), mask: testRing - 1, doorbell: &p.doorbells[1]}
	ring := &cqRing{start: unsafe.Pointer(&p.cqes), size: testRing, phase: cqePhase}
	ring.following = ring
	p.cq = &CQ{object: object{context: c}, qps: c.qps, next: ring, rings: 1, doorbell: new(uint32), failed: func(work.Completion) {}}
	c.qps.at(testQPN).Store(p.QP)
	return p
}

func newSRD(t *testing.T) *playedQP {
	service := testContext().Caps().Services[provider.SRD]
	return newPlayedQP(t, provider.SendRules{Depth: 4, MaxSGE: 2, MaxInline: inlineSize, MaxMessage: 1 << 30, Ops: service.Ops, Service: service, Routes: new(provider.Routes)})
}

func (p *playedQP) push(e cqe) {
	e.head |= (p.completed/testRing&1 ^ 1) * cqePhase
	p.cqes[p.completed%testRing] = e
	p.completed++
}

func (p *playedQP) poll() []work.Completion {
	done := make([]work.Completion, testRing)
	n, err := p.cq.Poll(done)
	expect.OK(p.t, err)
	return done[:n]
}

// complete is a providertest.Device.
func (p *playedQP) complete(accepted []work.Send) []work.Completion {
	for _, r := range accepted {
		wqe := &p.wqes[p.fetched%testRing]
		if !encodes(wqe, &r) || (wqe.control&controlPhase != 0) != (p.fetched&testRing != 0) {
			p.t.Fatalf("request %d, %+v, became %+v", p.fetched, r, wqe)
		}
		p.fetched++
		p.push(cqe{head: uint32(wqe.tag) | cqeSendQueue, qpn: testQPN})
	}
	if p.doorbells[0] != p.fetched&maxNumber {
		p.t.Fatalf("after %d requests the doorbell has %d", p.fetched, p.doorbells[0])
	}
	return p.poll()
}

func encodes(wqe *sendWQE, r *work.Send) bool {
	count := int(wqe.count)
	if len(r.Inline) > 0 {
		return wqe.control&controlInline != 0 && bytes.Equal(unsafe.Slice((*byte)(unsafe.Pointer(&wqe.data)), count), r.Inline)
	}
	var want []element
	for _, sge := range r.Local {
		if r.Op > work.OpSendImm {
			want, count = append(want, element{sge.Len, r.Remote.Key, r.Remote.Addr}), count+1
		}
		if r.Op > work.OpSendImm || sge.Len != 0 {
			want = append(want, element{sge.Len, sge.Key & keyMask, sge.Addr})
		}
	}
	return slices.Equal(wqe.data[:count], want)
}

func TestEncoderKeepsTheRules(t *testing.T) {
	providertest.CheckEncoder(t, testContext().Caps(), func(t *testing.T, rules provider.SendRules) (provider.QP, providertest.Device) {
		p := newPlayedQP(t, rules)
		return p.QP, p.complete
	})
}

func (p *playedQP) send() []work.Send {
	route, err := p.sends.Routes.Add(provider.Vector{})
	expect.OK(p.t, err)
	return []work.Send{{ID: 9, Inline: []byte("hello"), Dest: work.Dest(token.NewDest(route, 1, 2))}}
}

// receive completes the receive whose only descriptor is the last.
func (p *playedQP) receive() []work.Completion {
	p.push(cqe{head: uint32(p.descriptors[(p.doorbells[1]-1)%testRing].tag) | cqeRecvQueue, qpn: testQPN, ah: noAH})
	return p.poll()
}

func TestPostersAndPollerWriteSeparateCacheLines(t *testing.T) {
	p := newSRD(t)
	sends := p.send()
	providertest.CheckCacheLines(t, p.QP,
		func() { _, _ = p.PostSend(sends) },
		func() { _, _ = p.PostRecv([]work.Recv{{}}) },
		func() { p.complete(sends) },
		func() { p.receive() })
}

func TestDoorbellsAndTagsWrap(t *testing.T) {
	p := newSRD(t)
	sends := p.send()
	for i := range uint64(maxNumber + 2*testRing) {
		sends[0].ID = i
		_, sendErr := p.PostSend(sends)
		_, recvErr := p.PostRecv([]work.Recv{{ID: i}})
		done := append(p.complete(sends), p.receive()...)
		if err := errors.Join(sendErr, recvErr); err != nil || len(done) != 2 || done[0].ID != i || done[1].ID != i || p.doorbells[1] > maxNumber {
			t.Fatalf("round %d: %+v, doorbells %v, %v", i, done, p.doorbells, err)
		}
	}
}

func TestStaleCompletionsAreDroppedAndCorruptOnesReported(t *testing.T) {
	p := newSRD(t)
	_, err := p.PostSend(p.send())
	expect.OK(t, err)
	own := cqe{head: uint32(p.wqes[0].tag) | cqeSendQueue, qpn: testQPN}
	p.push(cqe{head: own.head, qpn: testQPN + 4}) // another queue pair's, with the same place in the table
	p.push(cqe{head: own.head + 8, qpn: testQPN}) // a later tag of the same slot
	p.push(own)
	p.push(own)
	if done := p.poll(); len(done) != 1 || done[0].ID != 9 {
		t.Errorf("polled %+v", done)
	}
	p.push(cqe{qpn: testQPN})
	_, err = p.cq.Poll(make([]work.Completion, 1))
	expect.Text(t, err, "unknown queue")
}

func TestReceivesBecomeDescriptors(t *testing.T) {
	const first, last = descriptorFirst, descriptorLast
	small, long, empty := work.SGE{Addr: 1, Len: 8, Key: 0xff000002}, work.SGE{Addr: 3, Len: 1 << 16, Key: 4}, work.SGE{}
	for _, test := range []struct {
		local []work.SGE
		want  []descriptor // without tags
	}{
		{nil, []descriptor{{key: first | last}}},
		{[]work.SGE{empty, empty}, []descriptor{{key: first | last}}},
		{[]work.SGE{empty, small}, []descriptor{{1, 0, 8, 2 | first | last}}},
		{[]work.SGE{long, empty}, []descriptor{{3, 0, maxDescriptorLength, 4 | first | last}}},
		{[]work.SGE{small, long}, []descriptor{{1, 0, 8, 2 | first}, {3, 0, maxDescriptorLength, 4 | last}}},
	} {
		for _, refused := range [][]work.SGE{{small, small, small}, {small, {Len: provider.BadSliceLen}}} {
			p := newSRD(t)
			posted, err := p.PostRecv([]work.Recv{{Local: test.local}, {Local: refused}, {}})
			if got := p.descriptors[:p.doorbells[1]]; posted != 1 || err == nil || p.recvs.Pending() != 1 || !slices.Equal(got, test.want) {
				t.Errorf("%v before %v: posted %d (%v) as %+v", test.local, refused, posted, err, got)
			}
		}
	}
}
