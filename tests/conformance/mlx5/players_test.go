//go:build kernel && mlx5

package mlx5

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/binary"
	"fmt"
	"io"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// A player carries out scripts on one library.
type player interface {
	identity() *identity
	play(script []batch)
	// fill sends and receives rounds times maxBatch messages of one block each.
	fill(rounds int)
}

// An identity is what a player got from the kernel, and what it told it.
type identity struct {
	qpn, receiver                  uint32 // they differ only on DC
	localKey, remoteKey, windowKey uint32
	// commands has the driver-private input of the last command of each kind.
	commands map[commandKind][]byte
}

type commandKind struct {
	object, method uint16
	write          uint32 // the command within INVOKE_WRITE
}

// cPlayer is mlx5_replay, on libmlx5.
type cPlayer struct {
	t      *testing.T
	id     identity
	input  io.Writer
	output *bufio.Scanner
}

func startC(t *testing.T, device, kind string, gidIndex, depth int) *cPlayer {
	cmd := exec.CommandContext(testbed.Context(t), "mlx5_replay", device, kind, strconv.Itoa(gidIndex), strconv.Itoa(depth))
	cmd.Stderr = t.Output()
	input, err := cmd.StdinPipe()
	expect.OK(t, err)
	output, err := cmd.StdoutPipe()
	expect.OK(t, err)
	expect.OK(t, cmd.Start())
	t.Cleanup(func() {
		_, _ = input.Close(), cmd.Wait() // each of its answers has been checked
	})

	p := &cPlayer{t: t, input: input, output: bufio.NewScanner(output), id: identity{commands: map[commandKind][]byte{}}}
	for p.output.Scan() && strings.HasPrefix(p.output.Text(), "command") {
		var (
			kind commandKind
			data []byte
		)
		_, err := fmt.Sscanf(p.output.Text(), "command %d %d %d %x", &kind.object, &kind.method, &kind.write, &data)
		expect.OK(t, err)
		p.id.commands[kind] = data
	}
	_, err = fmt.Sscanf(p.output.Text(), "ready %d %d %d %d %d", &p.id.qpn, &p.id.receiver, &p.id.localKey, &p.id.remoteKey, &p.id.windowKey)
	expect.OK(t, err)
	return p
}

func (p *cPlayer) identity() *identity { return &p.id }
func (p *cPlayer) play(script []batch) { p.say(text(script)) }
func (p *cPlayer) fill(rounds int)     { p.say(fmt.Sprintln("f", rounds)) }

func (p *cPlayer) say(lines string) {
	_, err := io.WriteString(p.input, lines+"m\n")
	if err != nil || !p.output.Scan() || p.output.Text() != "mark" {
		p.t.Fatalf("mlx5_replay did not finish its script (%v)", err)
	}
}

// goPlayer does the same through package uverbs.
type goPlayer struct {
	loop
	id       identity
	receiver interface {
		PostRecv(...work.Recv) (int, error)
	}
	window    *uverbs.MW
	windowKey uint32
	dest      work.Dest
}

func startGo(t *testing.T, name, kind string, gidIndex, depth int) *goPlayer {
	p := &goPlayer{loop: loop{t: t}, id: identity{commands: map[commandKind][]byte{}}}
	device := testbed.Open(t, recordingSystem{kernel.Host(), p.id.commands}, name).Device
	var err error
	p.pd, err = device.NewPD()
	expect.OK(t, err)
	memory := make([]byte, regionSize)
	for i := range sourceSize {
		memory[i] = byte(i%251 + 1)
	}
	p.region, err = p.pd.RegisterAt(memory, iova, everyRight|uverbs.BindWindows)
	expect.OK(t, err)
	p.window, err = p.pd.NewMW()
	expect.OK(t, err)
	p.sendCQ, err = device.NewCQ(uverbs.CQConfig{Size: cqSize})
	expect.OK(t, err)
	p.recvCQ, err = device.NewCQ(uverbs.CQConfig{Size: 1})
	expect.OK(t, err)
	expect.OK(t, p.recvCQ.Resize(cqSize))

	gids, err := device.GIDs(1)
	expect.OK(t, err)
	source := gids[slices.IndexFunc(gids, func(g uverbs.GID) bool { return g.Index == gidIndex })]
	config := uverbs.QPConfig{
		Transport: map[string]uverbs.Transport{"uc": uverbs.UC, "ud": uverbs.UD, "dc": uverbs.DCI}[kind], SendCQ: p.sendCQ, RecvCQ: p.recvCQ, Source: source,
		SendDepth: depth, RecvDepth: depth, MaxSendSGE: maxSGE, MaxRecvSGE: maxSGE, MaxInline: maxInline, Windows: kind != "ud" && kind != "dc",
	}
	if hasSRQ(kind) {
		config.SRQ, err = p.pd.NewSRQ(uverbs.SRQConfig{Depth: depth, MaxSGE: maxSGE})
		expect.OK(t, err)
		p.receiver = config.SRQ
	}
	if kind == "dc" {
		target, err := p.pd.NewQP(uverbs.QPConfig{Transport: uverbs.DCT, RecvCQ: p.recvCQ, SRQ: config.SRQ, Source: source, Target: uverbs.TargetConfig{Key: dcKey}})
		expect.OK(t, err)
		p.id.receiver, config.SRQ = target.Number(), nil
	}
	p.qp, err = p.pd.NewQP(config)
	expect.OK(t, err)
	if p.receiver == nil {
		p.receiver = p.qp
	}
	p.connect(source)
	p.id.receiver = cmp.Or(p.id.receiver, p.qp.Number())
	p.id.qpn, p.id.localKey, p.id.remoteKey = p.qp.Number(), p.region.Slice(0, 1).Key, p.region.Remote().Key
	return p
}

func (p *goPlayer) connect(source uverbs.GID) {
	transport := p.qp.Config().Transport
	if transport != uverbs.UD && transport != uverbs.DCI {
		expect.OK(p.t, p.qp.Connect(p.qp.Endpoint(), uverbs.ConnectConfig{}))
		return
	}
	if transport == uverbs.UD {
		expect.OK(p.t, p.qp.Init(uverbs.InitAttr{QKey: qkey}))
	}
	expect.OK(p.t, p.qp.Activate())
	ah, err := p.pd.NewAH(p.qp.Endpoint(), uverbs.AHConfig{Source: source, Path: datagramPath})
	expect.OK(p.t, err)
	p.dest = ah.Dest(p.qp.Number(), qkey)
	if transport == uverbs.DCI {
		p.dest = ah.DCDest(p.id.receiver, dcKey)
	}
}

func (p *goPlayer) identity() *identity { return &p.id }

func (p *goPlayer) play(script []batch) {
	for _, b := range script {
		for _, list := range b.receives {
			_, err := p.receiver.PostRecv(work.Recv{Local: p.sges(list)})
			expect.OK(p.t, err)
		}
		reqs := make([]work.Send, len(b.requests))
		for i, r := range b.requests {
			reqs[i] = p.translate(r)
			reqs[i].Flags = r.flags
		}
		p.post(reqs...)
		p.succeed(p.sendCQ, b.signalled())
		p.succeed(p.recvCQ, len(b.receives))
	}
}

func (p *goPlayer) fill(rounds int) {
	receives := slices.Repeat([]work.Recv{{Local: p.sges([]span{{sourceSize, 64}})}}, maxBatch)
	sends := slices.Repeat([]work.Send{{Flags: work.Unsignaled, Local: p.sges([]span{{0, 1}}), Dest: p.dest}}, maxBatch)
	sends[maxBatch-1].Flags = 0
	for range rounds {
		_, err := p.receiver.PostRecv(receives...)
		expect.OK(p.t, err)
		p.post(sends...)
		p.succeed(p.sendCQ, 1)
		p.succeed(p.recvCQ, maxBatch)
	}
}

func (p *goPlayer) sges(list []span) (sges []work.SGE) {
	for _, s := range list {
		sges = append(sges, p.region.Slice(s.offset, s.offset+s.length))
	}
	return sges
}

func (p *goPlayer) translate(r request) work.Send {
	// Fields that the operation does not use are set all the same, and must not reach the device.
	send := work.Send{Op: r.op, Imm: r.immediate, Add: r.a, Compare: r.a, Swap: r.b, Invalidate: p.windowKey, Dest: p.dest}
	if r.inline {
		send.Inline = p.region.Bytes()[r.list[0].offset:][:r.list[0].length]
	} else {
		send.Local = p.sges(r.list)
	}
	switch r.op {
	case work.OpWrite, work.OpWriteImm, work.OpRead, work.OpFetchAdd, work.OpCompareSwap:
		send.Remote = p.region.Remote().Slice(r.remote, regionSize)
	case work.OpBind:
		var err error
		send, err = p.window.Bind(p.region, r.remote, r.remote+int(r.a), uverbs.Access(r.b))
		expect.OK(p.t, err)
		if p.windowKey = send.Remote.Key; p.id.windowKey == 0 {
			p.id.windowKey = retag(p.windowKey, -1)
		}
	}
	return send
}

// retag returns the key of a window after so many more binds.
func retag(key uint32, binds int) uint32 { return key&^0xff | (key+uint32(binds))&0xff }

// recordingSystem notes the driver-private input of commands.
type recordingSystem struct {
	kernel.System
	commands map[commandKind][]byte
}

type recordingFile struct {
	kernel.File
	commands map[commandKind][]byte
}

func (s recordingSystem) Open(device kernel.Device) (kernel.File, error) {
	file, err := s.System.Open(device)
	return recordingFile{file, s.commands}, err
}

func (f recordingFile) Call(m *kernel.Method) error {
	if in := m.Attr(abi.AttrUHWIn); in != nil && m.Object != abi.MLX5ObjectUAR {
		kind := commandKind{object: m.Object, method: m.ID}
		if m.Object == abi.ObjectDevice && m.ID == abi.MethodInvokeWrite {
			kind.write = binary.NativeEndian.Uint32(m.Attr(abi.AttrWriteCmd).Data)
		}
		f.commands[kind] = bytes.Clone(in.Data)
	}
	return f.File.Call(m)
}
