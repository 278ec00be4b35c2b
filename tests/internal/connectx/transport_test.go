package connectx

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/pureverbs/pureverbs/tests/internal/connectx/ifc"
)

func TestInlineDataWrapsTheRingAndTheCounter(t *testing.T) {
	bubble(t, Options{}, func(v *driver) {
		a, _ := v.newPair(serviceRC, nil)
		to := v.alloc(256)
		for i := range 1<<16/3 + 10 {
			text := strings.Repeat(string(rune('a'+i%26)), 150) // three blocks
			w := a.build(opWrite, remoteSegment(to, v.key), inlineSegment(text))
			a.flame(padded(a.place(w)))
			if e := a.cq.expect(cqeRequester, success); be.Uint16(e[cqeCounter:]) != w.index() {
				v.Fatalf("completion %x for WQE %d", e, w.index())
			}
			v.expectText(to, text)
		}
	})
}

func TestAtomicsAndRead(t *testing.T) {
	bubble(t, Options{}, func(v *driver) {
		a, _ := v.newPair(serviceRC, nil)
		cell, result := v.alloc(8), v.alloc(8)
		for _, step := range []struct {
			opcode                byte
			operand, compare, old uint64
		}{{opFetchAdd, 5, 0, 0}, {opCompareSwap, 9, 4, 5}, {opCompareSwap, 9, 5, 5}, {opRead, 0, 0, 9}} {
			var operands []byte
			if step.opcode != opRead {
				operands = be.AppendUint64(be.AppendUint64(nil, step.operand), step.compare)
			}
			a.post(step.opcode, remoteSegment(cell, v.key), operands, dataSegment(8, v.key, result))
			a.cq.expect(cqeRequester, success)
			v.expectText(result, string(le.AppendUint64(nil, step.old)))
		}
	})
}

func TestDelayReadsBuffersLate(t *testing.T) {
	bubble(t, Options{Delay: true}, func(v *driver) {
		a, _ := v.newPair(serviceRC, nil)
		from, to := v.alloc(8), v.alloc(8)
		copy(v.at(from), "early")
		a.post(opWrite, remoteSegment(to, v.key), dataSegment(5, v.key, from))
		wait(executionDelay - 1)
		a.cq.expectNone()
		v.locked(func() { copy(v.at(from), "later") })
		wait(1)
		a.cq.expect(cqeRequester, success)
		v.expectText(to, "later")
	})
}

func TestRNRDelays(t *testing.T) {
	for code, microseconds := range map[uint64]int64{0: 655360, 1: 10, 2: 20, 3: 30, 5: 60, 12: 640, 13: 960, 31: 491520} {
		if got := rnrDelay(code); got.Microseconds() != microseconds {
			t.Errorf("code %d: %v, want %d microseconds", code, got, microseconds)
		}
	}
}

func TestRNRRetries(t *testing.T) {
	bubble(t, Options{}, func(v *driver) {
		a, b := v.newPair(serviceRC, ifc.Values{ifc.QPCRNRRetry: 2, ifc.QPCMinRNRNak: 12})
		a.post(opSend)
		wait(2*rnrDelay(12) - 1)
		b.postReceive(ramBase, 8)
		wait(1)
		a.cq.expect(cqeRequester, success)
		b.cq.expect(cqeSend, success)

		a.post(opSend)
		wait(2*rnrDelay(12) - 1)
		a.cq.expectNone()
		wait(1)
		a.cq.expect(cqeRequesterError, rnrExceeded)
	})
}

func TestTransportRetriesRunOut(t *testing.T) {
	for name, silence := range map[string]func(b *testQP){
		"peer destroyed": func(b *testQP) { b.order(ifc.OpDestroyQP) },
		"peer failed":    func(b *testQP) { b.order(ifc.Op2ErrQP) },
		"GID removed":    func(b *testQP) { b.must(ifc.OpSetRoCEAddress, nil, nil) },
		"wrong PSN": func(b *testQP) {
			b.order(ifc.Op2RstQP)
			b.connect(b.number-1, ifc.Values{ifc.QPCNextRcvPSN: 5})
		},
		"port down": func(b *testQP) {
			in := layout(ifc.Values{ifc.AccessRegisterInRegisterID: registerStatus}, nil)
			ifc.Values{ifc.PAOSRegASE: 1, ifc.PAOSRegAdminStatus: 2}.Fill(ifc.AccessRegisterInRegisterData.From(in))
			b.must(ifc.OpAccessReg, nil, in)
		},
	} {
		t.Run(name, func(t *testing.T) {
			bubble(t, Options{}, func(v *driver) {
				a, b := v.newPair(serviceRC, ifc.Values{ifc.QPCRetryCount: 2, ifc.QPCPrimaryAddressPathAckTimeout: 10})
				silence(b)
				a.post(opWrite, remoteSegment(0, 0))
				a.post(opNop)
				wait(3*4096<<10 - 1)
				a.cq.expectNone()
				wait(1)
				a.cq.expect(cqeRequesterError, retryExceeded)
				a.cq.expect(cqeRequesterError, flushed)
			})
		})
	}
}

func TestQPConnectedToItselfReportsTheRealError(t *testing.T) {
	bubble(t, Options{}, func(v *driver) {
		q := v.newQP(serviceRC, v.newCQ(), nil)
		q.connect(q.number, nil)
		q.post(opWrite, remoteSegment(ramBase, v.key+1), inlineSegment("x"))
		q.cq.expect(cqeRequesterError, remoteAccess)
		v.expectEvents(eventAccessError)
		q.postReceive(ramBase, 8)
		wait(flushInterval)
		q.cq.expect(cqeResponderError, flushed)
	})
}

func TestUnreliableSenderGoesOnReceiving(t *testing.T) {
	bubble(t, Options{}, func(v *driver) {
		a, b := v.newPair(serviceUC, nil)
		a.post(opSend) // dropped
		a.cq.expect(cqeRequester, success)
		a.post(opSend, dataSegment(8, v.key+1, ramBase))
		a.post(opSend)
		a.cq.expect(cqeRequesterError, localProtection)
		a.cq.expect(cqeRequesterError, flushed)
		a.postReceive(ramBase, 8)
		b.post(opSend)
		a.cq.expect(cqeSend, success)
		a.order(ifc.OpSQErr2RTSQP)
		a.post(opSend)
		a.cq.expect(cqeRequester, success)
	})
}

func TestDatagrams(t *testing.T) {
	bubble(t, Options{}, func(v *driver) {
		a, b := v.newPair(serviceUD, nil)
		to, group := v.alloc(64), gid{10: 0xff, 0xff, 239, 0, 0, 1}
		b.postReceive(to, 64)
		a.post(opSend, vectorSegment(testGID, mac{}, b.number), inlineSegment("lost"))
		a.post(opSend, vectorSegment(group, mac{1}, multicastQPN), inlineSegment("lost"))
		b.cq.expectNone()

		in := layout(ifc.Values{objectNumber: b.number}, nil)
		copy(ifc.AttachToMCGInMulticastGID.From(in), group[:])
		v.must(ifc.OpAttachToMCG, nil, in)
		a.post(opSend, vectorSegment(group, mac{1}, multicastQPN), inlineSegment("seen"))
		if e := b.cq.expect(cqeSend, success); be.Uint32(e[cqeSource:]) != sourceHasHeader|sourceIPv4|uint32(a.number) {
			v.Errorf("completion %x names the wrong source", e)
		}
		v.expectText(to+20, "\x45\x00\x00\x38\x00\x00\x40\x00\x00\x11\x81\xb3\x0a\x00\x00\x01\xef\x00\x00\x01seen")
	})
}

func TestRegionOfScatteredPagesPastFourGiB(t *testing.T) {
	bubble(t, Options{}, func(v *driver) {
		const iova, logPage, pages = 0x7000000000, 20, 4098
		a, _ := v.newPair(serviceRC, nil)
		v.locked(func() { v.dev.pci.AddRAM(1<<40, make([]byte, 1<<logPage)) })
		table := slices.Repeat(be.AppendUint64(nil, 1<<40), pages)
		be.PutUint64(table[8*(pages-1):], ramBase+1<<logPage)
		key := v.newKey(ifc.Values{
			ifc.MKCAccessMode10: modePages, ifc.MKCLogPageSize: logPage, ifc.MKCStartAddr: iova, ifc.MKCLen: (pages-1)<<logPage + 4,
		}, table)
		a.post(opWrite, remoteSegment(iova+(pages-1)<<logPage-4, key), inlineSegment("leftover"))
		a.cq.expect(cqeRequester, success)
		v.expectText(ramBase+1<<logPage, "over")
		a.post(opWrite, remoteSegment(iova+(pages-1)<<logPage-3, key), inlineSegment("leftover"))
		a.cq.expect(cqeRequesterError, remoteAccess)
	})
}

func TestWindowOpensOnlyToItsQP(t *testing.T) {
	bubble(t, Options{}, func(v *driver) {
		a, b := v.newPair(serviceRC, nil)
		other, _ := v.newPair(serviceRC, nil)
		to := v.alloc(8)
		window := v.newKey(ifc.Values{ifc.MKCFree: 1, ifc.MKCUMREn: 1, ifc.MKCAccessMode10: modePieces}, make([]byte, 64))
		bind := func() {
			w := b.build(opUMR, make([]byte, umrTable-segmentSize), padded(dataSegment(8, v.key, to)))
			be.PutUint32(w[12:], window)
			w[umrFlags], w[umrTableSize+1] = umrInline|umrMustBeFree, 4
			be.PutUint64(w[umrMask:], 1<<29|1<<14|1)
			ifc.Values{ifc.MKCQPN: b.number, ifc.MKCLen: 8}.Fill(w[umrContext:])
			b.submit(w)
		}
		bind()
		b.cq.expect(cqeRequester, success)
		a.post(opWrite, remoteSegment(2, window), inlineSegment("mine"))
		v.expectText(to+2, "mine")
		other.post(opWrite, remoteSegment(2, window), inlineSegment("x"))
		other.cq.expect(cqeRequesterError, remoteAccess)
		bind()
		b.cq.expect(cqeRequesterError, bindError)
	})
}

// BenchmarkBulkWrite compares a write of 16 MiB, through pages that are not adjacent, with copy.
func BenchmarkBulkWrite(b *testing.B) {
	const size = 16 << 20
	v := newDriver(b, Options{}, 3*size)
	q, _ := v.newPair(serviceRC, nil)
	from, to := v.alloc(size), v.alloc(size)
	copy(v.at(from), strings.Repeat("x", size))
	var table []byte
	for at := uint64(size); at > 0; at -= pageSize {
		table = be.AppendUint64(table, to+at-pageSize)
	}
	key := v.newKey(ifc.Values{ifc.MKCAccessMode10: modePages, ifc.MKCLogPageSize: 12, ifc.MKCLen: size}, table)
	var model, plain time.Duration
	for b.Loop() {
		start := time.Now()
		q.post(opWrite, remoteSegment(0, key), dataSegment(size, v.key, from))
		q.cq.expect(cqeRequester, success)
		middle := time.Now()
		copy(v.at(to), v.at(from)[:size])
		model, plain = model+middle.Sub(start), plain+time.Since(middle)
	}
	b.ReportMetric(float64(model)/float64(plain), "x-copy")
}
