//go:build system && cgo && linux

package main

import (
	"errors"

	"github.com/pureverbs/pureverbs/internal/bridge"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// A goPlayer is a queue pair of package uverbs, used as any program would.
type goPlayer struct {
	device      *uverbs.Device
	qp          *uverbs.QP
	cq          *uverbs.CQ
	sends       []work.Send
	recvs       []work.Recv
	completions []work.Completion
}

func openGo(m *machine, w workload, single bool) (player, error) {
	device, err := bridge.Get[uverbs.Device, uverbs.PD, uverbs.CQ, uverbs.QP]().Open(m, "")
	if err != nil {
		return nil, err
	}
	p := &goPlayer{device: device, completions: make([]work.Completion, w.completions())}
	if err := p.build(w, single); err != nil {
		return nil, errors.Join(err, p.close())
	}
	return p, nil
}

func (p *goPlayer) build(w workload, single bool) error {
	pd, err := p.device.NewPD()
	if err != nil {
		return err
	}
	mr, err := pd.Alloc(w.batch*w.length, uverbs.LocalWrite)
	if err != nil {
		return err
	}
	if p.cq, err = p.device.NewCQ(uverbs.CQConfig{Size: lapRequests, SingleGoroutine: single}); err != nil {
		return err
	}
	sges, inline := w.limits()
	p.qp, err = pd.NewQP(uverbs.QPConfig{
		SendCQ: p.cq, SendDepth: lapRequests, RecvDepth: lapRequests, MaxSendSGE: sges, MaxRecvSGE: sges, MaxInline: inline,
		SingleGoroutine: single,
	})
	if err != nil {
		return err
	}
	remote := work.Remote{Addr: remoteAddress, Len: uint64(len(mr.Bytes())), Key: remoteKey}
	for i := range w.batch {
		id, from, to := uint64(i+1), i*w.length, (i+1)*w.length
		var local []work.SGE
		for j := range w.sges {
			local = append(local, mr.Slice(from+j*w.length/w.sges, from+(j+1)*w.length/w.sges))
		}
		if w.receives() {
			p.recvs = append(p.recvs, work.Recv{ID: id, Local: local})
			continue
		}
		send := work.Send{ID: id, Op: w.op, Local: local}
		if w.sges == 0 {
			send.Inline = mr.Bytes()[from:to]
		}
		if w.hasRemote() {
			send.Remote = remote.Slice(from, to)
		}
		if w.op == work.OpFetchAdd {
			send.Add = addend
		}
		if !w.signalled(i) {
			send.Flags = work.Unsignaled
		}
		p.sends = append(p.sends, send)
	}
	return p.qp.Connect(p.qp.Endpoint(), uverbs.ConnectConfig{})
}

func (p *goPlayer) post() bool {
	var err error
	if p.recvs != nil {
		_, err = p.qp.PostRecv(p.recvs...)
	} else {
		_, err = p.qp.PostSend(p.sends...)
	}
	return err == nil
}

func (p *goPlayer) poll() uint64 {
	n, _ := p.cq.Poll(p.completions) // an error comes with no completions
	return sumOf(p.completions[:n], p.recvs != nil)
}

// lap has a loop for each queue, as peer.c has.
func (p *goPlayer) lap(batches int) (sum uint64) {
	if p.recvs != nil {
		for range batches {
			if _, err := p.qp.PostRecv(p.recvs...); err != nil {
				break
			}
			n, _ := p.cq.Poll(p.completions)
			sum += sumOf(p.completions[:n], true)
		}
		return sum
	}
	for range batches {
		if _, err := p.qp.PostSend(p.sends...); err != nil {
			break
		}
		n, _ := p.cq.Poll(p.completions)
		sum += sumOf(p.completions[:n], false)
	}
	return sum
}

func sumOf(completions []work.Completion, lengths bool) (sum uint64) {
	for i := range completions {
		if c := &completions[i]; c.Status == work.StatusSuccess {
			sum += c.ID
			if lengths {
				sum += uint64(c.Len)
			}
		}
	}
	return sum
}

func (p *goPlayer) close() error { return p.device.Close() }
