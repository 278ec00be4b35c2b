package connectx

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/tests/internal/connectx/ifc"
)

// A vandal spoils nearly sound input, which gets much further than noise does.
type vandal struct {
	*driver
	*rand.Rand
	qps     []*testQP
	opcodes []ifc.Opcode
	scratch uint64
}

func (x *vandal) spoil(b []byte) []byte {
	for range x.IntN(4) {
		b[x.IntN(len(b))] = []byte{0, 1, 0x80, 0xff, byte(x.Uint32())}[x.IntN(5)]
	}
	return b
}

func (x *vandal) noise(size int) []byte {
	b := make([]byte, size)
	for range size / 16 {
		x.spoil(b)
	}
	return b
}

func (x *vandal) post(q *testQP) {
	key := x.key + x.Uint32N(3)<<8
	data, remote := dataSegment(8, key, x.scratch), remoteSegment(x.scratch, key)
	umr := q.build(opUMR, make([]byte, 48), x.noise(64), padded(data))
	be.PutUint32(umr[12:], key)
	umr[umrFlags], umr[umrTableSize+1] = umrInline, 4
	be.PutUint64(umr[umrMask:], x.Uint64()&0x20be61c3)
	wqes := []wqe{
		umr, q.build(opSend, inlineSegment("text"), data), q.build(opSendInvalidate), q.build(opWriteImmediate, remote, data),
		q.build(opRead, remote, data), q.build(opFetchAdd, remote, x.noise(16), data),
		q.build(opSend, vectorSegment(testGID, testMAC, q.number), data),
		q.build(opSend, lidVector(managerLID, gsiQPN), dataSegment(madSize, key, x.scratch)),
	}
	w := wqes[x.IntN(len(wqes))]
	if x.IntN(4) == 0 {
		x.spoil(w)
	}
	x.flame(padded(q.place(w))[:8*(1+x.IntN(8))])
}

func (x *vandal) step() {
	q := x.qps[x.IntN(len(x.qps))]
	switch x.IntN(16) {
	case 0, 1:
		in := x.noise(16 + x.IntN(600))
		objectNumber.Set(in, []uint64{1, 2, 3, x.uar, q.number, 0}[x.IntN(6)])
		x.command(x.opcodes[x.IntN(len(x.opcodes))], nil, in)
	case 2:
		x.write(x.Uint64N(x.uar+2)*pageSize+x.Uint64N(512)*8, x.spoil(make([]byte, 1<<x.IntN(4))))
		x.locked(func() { x.dev.barRead(x.Uint64N(segSize+16), 8) })
	case 3:
		target := []uint64{q.ring, q.record, q.cq.record, x.commands}[x.IntN(4)]
		x.locked(func() { x.spoil(x.at(target)[:8<<x.IntN(6)]) })
		x.write(segDoorbell, be.AppendUint32(nil, x.Uint32()))
	case 4:
		q.cq.arm(x.Uint32N(4)<<armSequenceShift | q.cq.polled)
		wait(time.Duration(x.IntN(3)) * time.Millisecond)
	case 5, 6, 7:
		q.postReceive(x.scratch, x.Uint32N(100))
		q.cq.poll()
	default:
		x.post(q)
	}
}

func TestBadInputNeverPanics(t *testing.T) {
	opcodes := slices.Concat(slices.Sorted(maps.Keys(handlers)), slices.Sorted(maps.Keys(transitions)))
	var requests uint64
	for seed := range uint64(500) {
		options := Options{Delay: seed%3 == 0}
		if seed%5 == 0 {
			options.InfiniBand = &Subnet{PKeys: []uint16{0xffff}}
		}
		bubble(t, options, func(v *driver) {
			x := &vandal{driver: v, Rand: rand.New(rand.NewPCG(seed, 0)), opcodes: opcodes, scratch: v.alloc(pageSize)}
			for _, mode := range []uint64{modePages, modePieces} {
				v.newKey(ifc.Values{ifc.MKCUMREn: 1, ifc.MKCLength64: 1, ifc.MKCAccessMode10: mode}, x.noise(64))
			}
			for _, s := range []service{serviceRC, serviceRC, serviceUC, serviceUD} {
				a, b := v.newPair(s, ifc.Values{ifc.QPCRNRRetry: seed % 8, ifc.QPCPrimaryAddressPathRLID: firstCardLID})
				x.qps = append(x.qps, a, b)
			}
			for range 100 {
				x.step()
			}
			v.locked(func() {
				requests += v.dev.counts.Requests
				v.dev.halt()
				v.dev.TakeMisuse()
			})
			v.start() // and it still works
			a, _ := v.newPair(serviceRC, nil)
			a.post(opNop)
			wait(executionDelay)
			a.cq.expect(cqeRequester, success)
		})
	}
	if requests < 5000 {
		t.Errorf("only %d requests got past their doorbells", requests)
	}
}
