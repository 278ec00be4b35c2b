package connectx

import (
	"slices"

	"github.com/pureverbs/pureverbs/tests/internal/connectx/ifc"
)

const (
	testBlocks   = 8 // in a send queue
	testReceives = 4 // of 32 bytes each
	testQKey     = 7
)

type testQP struct {
	*driver
	cq                   *testCQ
	number, ring, record uint64
	sent, posted         uint16
}

func (v *driver) newQP(s service, cq *testCQ, context ifc.Values) *testQP {
	q := &testQP{driver: v, cq: cq, ring: v.alloc(pageSize), record: v.alloc(8)}
	in := withPages(q.ring, pageSize)
	context.Fill(ifc.Values{
		ifc.QPCSt: uint64(s), ifc.QPCUARPage: v.uar, ifc.QPCDbrAddr: q.record,
		ifc.QPCLogSQSize: 3, ifc.QPCLogRQSize: 2, ifc.QPCLogRQStride: 1,
	}.Fill(ifc.CreateQPInQPC.From(in)))
	q.number = v.must(ifc.OpCreateQP, nil, in)
	return q
}

// connect takes the QP to RTS. By default it gives up at the first timeout or RNR NAK.
func (q *testQP) connect(peer uint64, context ifc.Values) {
	q.connectTo(testGID, testMAC, peer, context)
}

func (q *testQP) connectTo(to gid, link mac, peer uint64, context ifc.Values) {
	in := layout(ifc.Values{objectNumber: q.number}, nil)
	qpc := context.Fill(ifc.Values{
		ifc.QPCPD: q.pd, ifc.QPCCQNSnd: q.cq.number, ifc.QPCCQNRcv: q.cq.number, ifc.QPCQKey: testQKey,
		ifc.QPCRre: 1, ifc.QPCRwe: 1, ifc.QPCRae: 1, ifc.QPCMTU: 3, ifc.QPCRemoteQPN: peer,
		ifc.QPCPrimaryAddressPathAckTimeout: 1,
	}.Fill(ifc.Rst2InitQPInQPC.From(in)))
	copy(ifc.QPCPrimaryAddressPathRGIDRip.From(qpc), to[:])
	copy(ifc.QPCPrimaryAddressPathRMAC4732.From(qpc), link[:])
	for _, op := range []ifc.Opcode{ifc.OpRst2InitQP, ifc.OpInit2RTRQP, ifc.OpRTR2RTSQP} {
		q.must(op, nil, in)
	}
}

func (v *driver) newPair(s service, context ifc.Values) (a, b *testQP) {
	a, b = v.newQP(s, v.newCQ(), nil), v.newQP(s, v.newCQ(), nil)
	a.connect(b.number, context)
	b.connect(a.number, context)
	return a, b
}

func (q *testQP) order(op ifc.Opcode) {
	q.Helper()
	q.must(op, ifc.Values{objectNumber: q.number}, nil)
}

func dataSegment(length, key uint32, address uint64) []byte {
	return be.AppendUint64(be.AppendUint32(be.AppendUint32(nil, length), key), address)
}

func remoteSegment(address uint64, key uint32) []byte {
	return be.AppendUint64(be.AppendUint64(nil, address), uint64(key)<<32)
}

func inlineSegment(text string) []byte {
	b := append(be.AppendUint32(nil, inlineFlag|uint32(len(text))), text...)
	return append(b, make([]byte, -len(b)&15)...)
}

func vectorSegment(to gid, link mac, qpn uint64) []byte {
	w := make([]byte, vectorEnd)
	be.PutUint32(w[vectorQKey:], testQKey)
	be.PutUint32(w[vectorQPN:], vectorExtended<<24|uint32(qpn))
	be.PutUint16(w[vectorSourcePort:], minSourcePort)
	copy(w[vectorMAC:], link[:])
	copy(w[vectorGID:], to[:])
	return w[segmentSize:]
}

// build returns the next WQE, signalled.
func (q *testQP) build(opcode byte, segments ...[]byte) wqe {
	w := append(make([]byte, segmentSize), slices.Concat(segments...)...)
	be.PutUint32(w, uint32(q.sent)<<8|uint32(opcode))
	be.PutUint32(w[4:], uint32(q.number)<<8|uint32(len(w)/segmentSize))
	w[flagsOffset] = flagSignaled
	return w
}

func (q *testQP) block(index uint16) []byte {
	return q.at(q.ring + testReceives*32 + uint64(index)%testBlocks*blockSize)[:blockSize]
}

// place writes a WQE and the doorbell record.
func (q *testQP) place(w wqe) wqe {
	q.locked(func() {
		for part := range slices.Chunk(w, blockSize) {
			copy(q.block(q.sent), part)
			q.sent++
		}
	})
	q.store(q.record+4, uint32(q.sent))
	return w
}

// flame writes bytes to the register's next half.
func (v *driver) flame(b []byte) {
	offset := v.uar*pageSize + uarRegisters + v.half
	for part := range slices.Chunk(b, doorbellSize) {
		v.write(offset, part)
		offset += doorbellSize
	}
	v.half ^= halfSize
}

func padded(w wqe) []byte { return slices.Concat(w, make([]byte, -len(w)&(blockSize-1))) }

func (q *testQP) submit(w wqe) { q.flame(q.place(w)[:doorbellSize]) }

func (q *testQP) post(opcode byte, segments ...[]byte) { q.submit(q.build(opcode, segments...)) }

func (q *testQP) postReceive(address uint64, length uint32) {
	wqe := append(dataSegment(length, q.key, address), dataSegment(0, endOfList, 0)...)
	q.locked(func() { copy(q.at(q.ring+uint64(q.posted)%testReceives*32), wqe) })
	q.posted++
	q.store(q.record, uint32(q.posted))
}

func (v *driver) expectText(address uint64, want string) {
	v.Helper()
	v.locked(func() {
		if got := string(v.at(address)[:len(want)]); got != want {
			v.Errorf("memory holds %q, want %q", got, want)
		}
	})
}
