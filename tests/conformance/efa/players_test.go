//go:build kernel && efa

package efa

import (
	"bufio"
	"flag"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

var newerLibefa = flag.String("libefa", "", "the `directory` of a libefa that can write, in place of Debian's")

// A player is a queue pair and a region, on one library. The ID of a request or a receive is its index in its batch.
type player interface {
	identity() *identity
	aim(peer *identity)
	post(receives [][]span, requests []request)
	wait(count int) []work.Completion
}

type identity struct {
	memory                   []byte
	gid                      netip.Addr
	qpn, localKey, remoteKey uint32
	writes                   bool
}

// cPlayer is efa_peer.
type cPlayer struct {
	t      *testing.T
	id     identity
	input  io.Writer
	output *bufio.Reader
}

func startC(t *testing.T, node *testbed.Node, transport uverbs.Transport) player {
	file, err := os.Create(filepath.Join(t.TempDir(), "region"))
	expect.OK(t, err)
	defer file.Close()
	expect.OK(t, file.Truncate(regionSize))
	p := &cPlayer{t: t}
	p.id.memory, err = unix.Mmap(int(file.Fd()), 0, regionSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	expect.OK(t, err)
	t.Cleanup(func() { expect.OK(t, unix.Munmap(p.id.memory)) })

	cmd := exec.CommandContext(testbed.Context(t), "efa_peer", node.Name, transport.String(), fmt.Sprint(depth), file.Name(), fmt.Sprint(uint64(address)))
	cmd.Stderr = t.Output()
	if *newerLibefa != "" {
		cmd.Env = append(cmd.Environ(), "LD_LIBRARY_PATH="+*newerLibefa)
	}
	input, err := cmd.StdinPipe()
	expect.OK(t, err)
	output, err := cmd.StdoutPipe()
	expect.OK(t, err)
	expect.OK(t, cmd.Start())
	t.Cleanup(func() {
		_, _ = input.Close(), cmd.Wait() // each of its answers has been checked
	})
	p.input, p.output = input, bufio.NewReader(output)

	var gid string
	_, err = fmt.Fscanln(p.output, &gid, &p.id.qpn, &p.id.localKey, &p.id.remoteKey, &p.id.writes)
	expect.OK(t, err)
	p.id.gid = netip.MustParseAddr(gid)
	return p
}

func (p *cPlayer) identity() *identity { return &p.id }

func (p *cPlayer) say(lines string) {
	_, err := io.WriteString(p.input, lines)
	expect.OK(p.t, err)
}

func (p *cPlayer) awaitAnswer() {
	_, err := p.output.ReadString('\n')
	expect.OK(p.t, err)
}

func (p *cPlayer) aim(peer *identity) {
	p.say(fmt.Sprintln("peer", peer.gid, peer.qpn, peer.remoteKey))
	p.awaitAnswer()
}

func (p *cPlayer) post(receives [][]span, requests []request) {
	opcodes := map[work.Op]int{
		work.OpSend: abi.WRSend, work.OpSendImm: abi.WRSendWithImm, work.OpRead: abi.WRRDMARead, work.OpWrite: abi.WRRDMAWrite, work.OpWriteImm: abi.WRRDMAWriteWithImm,
	}
	var lines strings.Builder
	for id, list := range receives {
		fmt.Fprintln(&lines, "receive", id, text(list))
	}
	for id, r := range requests {
		fmt.Fprintln(&lines, "request", id, opcodes[r.op], r.immediate, map[bool]int{true: 1}[r.inline], r.remote, text(r.list))
	}
	p.say(lines.String() + "post\n")
	p.awaitAnswer()
}

func text(list []span) string {
	words := fmt.Sprint(len(list))
	for _, s := range list {
		words += fmt.Sprintf(" %d %d", s.offset, s.length)
	}
	return words
}

func (p *cPlayer) wait(count int) []work.Completion {
	p.say(fmt.Sprintln("wait", count))
	done := make([]work.Completion, count)
	for i := range done {
		c := &done[i]
		_, err := fmt.Fscanln(p.output, &c.ID, &c.Status, &c.Len, &c.HasImm, &c.Imm, &c.SourceQPN)
		expect.OK(p.t, err)
	}
	return done
}

// goPlayer does the same through package uverbs.
type goPlayer struct {
	t      *testing.T
	id     identity
	pd     *uverbs.PD
	cq     *uverbs.CQ
	qp     *uverbs.QP
	region *uverbs.MR
	dest   work.Dest
	remote work.Remote
}

func startGo(t *testing.T, node *testbed.Node, transport uverbs.Transport) player {
	p, features := &goPlayer{t: t}, node.Device.Features()
	access := uverbs.LocalWrite | map[bool]uverbs.Access{true: uverbs.RemoteRead}[features.Reads] | map[bool]uverbs.Access{true: uverbs.RemoteWrite}[features.Writes]
	var err error
	p.pd, err = node.Device.NewPD()
	expect.OK(t, err)
	memory := make([]byte, regionSize)
	p.region, err = p.pd.RegisterAt(memory, address, access)
	expect.OK(t, err)
	p.cq, err = node.Device.NewCQ(uverbs.CQConfig{Size: 2 * depth})
	expect.OK(t, err)
	p.qp, err = p.pd.NewQP(uverbs.QPConfig{
		Transport: transport, SendCQ: p.cq, SendDepth: depth, RecvDepth: depth, MaxSendSGE: maxSendSGE, MaxRecvSGE: maxRecvSGE, MaxInline: maxInline,
	})
	expect.OK(t, err)
	expect.OK(t, p.qp.Activate())
	p.id = identity{memory, p.qp.Endpoint().GID, p.qp.Number(), p.region.Slice(0, 1).Key, p.region.Remote().Key, features.Writes}
	return p
}

func (p *goPlayer) identity() *identity { return &p.id }

func (p *goPlayer) aim(peer *identity) {
	route, err := p.pd.NewAH(uverbs.Endpoint{GID: peer.gid}, uverbs.AHConfig{})
	expect.OK(p.t, err)
	p.dest, p.remote = route.Dest(peer.qpn, uverbs.DefaultQKey), work.Remote{Addr: address, Len: regionSize, Key: peer.remoteKey}
}

func (p *goPlayer) sges(list []span) (sges []work.SGE) {
	for _, s := range list {
		sges = append(sges, p.region.Slice(s.offset, s.offset+s.length))
	}
	return sges
}

func (p *goPlayer) post(receives [][]span, requests []request) {
	recvs, sends := make([]work.Recv, len(receives)), make([]work.Send, len(requests))
	for id, list := range receives {
		recvs[id] = work.Recv{ID: uint64(id), Local: p.sges(list)}
	}
	for id, r := range requests {
		// An immediate that the operation does not use must not reach the device.
		send := work.Send{ID: uint64(id), Op: r.op, Imm: r.immediate, Local: p.sges(r.list), Dest: p.dest}
		if r.inline {
			send.Local, send.Inline = nil, p.id.memory[r.list[0].offset:][:r.list[0].length]
		}
		if r.op != work.OpSend && r.op != work.OpSendImm {
			send.Remote = p.remote.Slice(r.remote, regionSize)
		}
		sends[id] = send
	}
	_, err := p.qp.PostRecv(recvs...)
	expect.OK(p.t, err)
	_, err = p.qp.PostSend(sends...)
	expect.OK(p.t, err)
}

func (p *goPlayer) wait(count int) []work.Completion {
	ctx, done := testbed.Context(p.t), make([]work.Completion, count)
	for n := 0; n < count; {
		more, err := p.cq.Wait(ctx, done[n:])
		expect.OK(p.t, err)
		n += more
	}
	return done
}
