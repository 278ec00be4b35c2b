package socket_test

import (
	"bytes"
	"errors"
	"io"
	"syscall"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/work"
)

// A streamModel is what docs/wire.md says that a stream makes of a peer's requests, while nobody reads.
type streamModel struct {
	data          []byte
	chunks        int
	owed          uint32 // credits that the peer may return
	escaped       bool
	ended, failed bool
}

const (
	rawWindow, rawChunk = 16, 1024

	rawCredit, rawEnd, rawEscape = 0xf1a1, 0xf1a2, 0xf1a4
)

func (m *streamModel) returnCredits(count uint32) {
	m.failed = m.failed || count > m.owed
	m.owed -= count
}

func (m *streamModel) take(op work.Op, imm uint32, data []byte) {
	escaped := m.escaped
	switch m.escaped = false; {
	case op == work.OpWrite: // a probe
		m.escaped = escaped
	case op != work.OpWriteImm:
		if op == work.OpSendImm && len(data) <= rawChunk {
			m.returnCredits(imm)
		}
		// The handshake's credit came back with the answer, so the whole window is free.
		if m.chunks++; len(data) == 0 || len(data) > rawChunk || m.chunks > rawWindow {
			m.failed = true
		} else {
			m.data = append(m.data, data...)
		}
	case escaped:
		m.failed = true
	case imm>>16 == rawCredit:
		m.returnCredits(imm & 0xffff)
	case imm>>16 == rawEscape:
		m.escaped = true
	default:
		m.ended, m.failed = imm>>16 == rawEnd, imm>>16 != rawEnd
	}
}

// FuzzStream has a peer post any requests: of each 7 bytes, one is the operation, two the length and four the immediate.
func FuzzStream(f *testing.F) {
	const abc = "00 0003 00000000"
	for _, seed := range []string{
		"", abc, "00 0000 00000000", "00 0400 00000000", abc + "00 0401 00000000", "01 0001 00000001", "01 0001 00000002", "03 0000 00000000" + abc,
		"02 0000 f1a10001 02 0000 f1a10001", abc + "02 0000 f1a30001", "02 0000 f1a40000" + abc, "02 0000 f1a40000", abc + "02 0000 00000007", "02 0000 f1af0000",
	} {
		f.Add(expect.Unhex(seed))
	}
	f.Add(bytes.Repeat(expect.Unhex(abc), rawWindow))
	f.Add(bytes.Repeat(expect.Unhex(abc), rawWindow+1))
	f.Fuzz(func(t *testing.T, script []byte) {
		if testbed.Real() {
			t.Skip("it runs in process")
		}
		r := newRig(t, "rdma", smallBuffer)
		p, _ := greetRaw(t, r, streamHello)
		server := r.accept(t)
		source, err := p.qp.PD().Register(testbed.Pattern(2*rawChunk, 1), 0)
		expect.OK(t, err)
		model := streamModel{owed: 1} // for the listener's answer
		var requests []work.Send
		for !model.ended && !model.failed {
			step := expect.Unhex("02 0000 f1a20000")
			if len(requests) < 4*rawWindow {
				script = script[copy(step, script):]
			}
			request := work.Send{Op: []work.Op{work.OpSend, work.OpSendImm, work.OpWriteImm, work.OpWrite}[step[0]%4]}
			for _, b := range step[3:] {
				request.Imm = request.Imm<<8 | uint32(b)
			}
			var data []byte
			if start, size := len(requests), (int(step[1])<<8|int(step[2]))%1100; step[0]%4 < 2 && size > 0 {
				data, request.Local = source.Bytes()[start:][:size], []work.SGE{source.Slice(start, start+size)}
			}
			model.take(request.Op, request.Imm, data)
			requests = append(requests, request)
		}
		if p.post(requests...); model.chunks > rawWindow {
			p.awaitDisconnection() // reading would give it credit
		}
		got, err := io.ReadAll(server)
		if !bytes.Equal(got, model.data) || (err == nil) != model.ended || err != nil && !errors.Is(err, syscall.ECONNRESET) {
			t.Fatalf("read %d bytes and %v, want %d and an end (%v)", len(got), err, len(model.data), model.ended)
		}
	})
}
