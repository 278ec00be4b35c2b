//go:build kernel && mlx5

package mlx5

import (
	"bytes"
	"encoding/binary"
	"maps"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/tests/internal/connectx/control"
	"github.com/pureverbs/pureverbs/work"
)

var be = binary.BigEndian

// TestSameAsLibmlx5 has both libraries carry out one script, and compares what
// the device and the kernel got. The intended differences are in ignoreInSend,
// ignoreInReceive and commandFormats, and nowhere else.
func TestSameAsLibmlx5(t *testing.T) {
	const roceV1, roceV2 = 2, 3 // the GIDs of the IPv4 address
	const shallow, deep = 11, maxBatch
	for _, test := range []struct {
		name, kind string
		gidIndex   int
		requests   int
		// A deep queue goes on across the wrap of the 16-bit counters. A shallow one laps its ring often.
		depth int
	}{
		{"RC", "rc", roceV2, 3000, shallow},
		{"RC, deep", "rc", roceV2, 800, deep},
		{"SRQ", "srq", roceV2, 300, shallow},
		{"SRQ, deep", "srq", roceV2, 400, deep},
		{"DC", "dc", roceV2, 600, shallow},
		{"UC", "uc", roceV2, 600, shallow},
		{"UD over RoCE v2", "ud", roceV2, 600, shallow},
		{"UD over RoCE v1", "ud", roceV1, 200, shallow},
	} {
		t.Run(test.name, func(t *testing.T) {
			if testing.Short() && test.depth == deep {
				t.Skip("it takes 65,536 requests to wrap")
			}
			device := testbed.One(t).Name
			c := &comparison{t: t, shared: hasSRQ(test.kind), dc: test.kind == "dc", players: [...]player{
				startC(t, device, test.kind, test.gidIndex, test.depth), startGo(t, device, test.kind, test.gidIndex, test.depth),
			}}
			c.compareCommands()
			author := &author{Rand: rand.New(rand.NewPCG(5, uint64(test.requests))), kind: test.kind}
			c.compare(author.script(test.requests))
			if test.depth == deep {
				// Each counter has its own wrap: the send queue's counts blocks, the other receives.
				c.crossWrap(&c.blocks, author.script(test.requests/2))
				c.crossWrap(&c.receives, author.script(test.requests/2))
			}
			if test.depth == shallow && (c.splitInline == 0 || test.kind == "rc" && c.splitOther == 0) {
				t.Errorf("%d inline and %d other WQEs crossed the end of our ring; change the seed", c.splitInline, c.splitOther)
			}
			t.Logf("compared %d sends and %d receives; %d crossed the end of our ring, %d of them in inline data",
				c.comparedSends, c.comparedReceives, c.splitInline+c.splitOther, c.splitInline)
		})
	}
}

type comparison struct {
	t          *testing.T
	players    [2]player // libmlx5, then ours
	shared, dc bool

	blocks, receives                int // posted so far
	comparedSends, comparedReceives int
	splitInline, splitOther         int
}

func (c *comparison) crossWrap(counter *int, script []batch) {
	const wrap = 1 << 16
	rounds := (wrap - 1 - *counter) / maxBatch
	for _, p := range c.players {
		p.fill(rounds)
	}
	c.blocks, c.receives = c.blocks+rounds*maxBatch, c.receives+rounds*maxBatch
	before := *counter
	if c.compare(script); before >= wrap || *counter <= wrap {
		c.t.Errorf("the script took a counter from %d to %d, not across its wrap", before, *counter)
	}
}

func (c *comparison) compare(script []batch) {
	t := c.t
	var (
		tapes  [2]control.Recording
		counts [2]control.Counts
	)
	for i, p := range c.players {
		id := p.identity()
		qpns := slices.Compact([]uint32{id.qpn, id.receiver})
		for _, qpn := range qpns {
			expect.OK(t, control.StartRecording(qpn))
		}
		p.play(script)
		for _, qpn := range qpns {
			expect.OK(t, control.StopRecording(qpn))
			tape, err := control.TakeRecording(qpn)
			expect.OK(t, err)
			tapes[i].Sends, tapes[i].Receives = append(tapes[i].Sends, tape.Sends...), append(tapes[i].Receives, tape.Receives...)
		}
		var err error
		counts[i], err = control.Counters(id.qpn)
		expect.OK(t, err)
	}
	if counts[0] != counts[1] {
		t.Errorf("libmlx5 rang %+v\nwe rang      %+v", counts[0], counts[1])
	}

	var (
		requests []request
		receives int
	)
	for _, b := range script {
		requests, receives = append(requests, b.requests...), receives+len(b.receives)
	}
	for _, tape := range tapes {
		if len(tape.Sends) != len(requests) || len(tape.Receives) != receives {
			t.Fatalf("the device saw %d sends and %d receives, not %d and %d", len(tape.Sends), len(tape.Receives), len(requests), receives)
		}
	}
	twins := c.twinWords()
	for i, r := range requests {
		theirs, ours := tapes[0].Sends[i], tapes[1].Sends[i]
		if len(theirs) != len(ours) || !twins.same(ignoreInSend(theirs, r, c.dc), ignoreInSend(ours, r, c.dc)) {
			t.Fatalf("request %d, %+v:\nlibmlx5 %x\nours    %x", i, r, theirs, ours)
		}
		c.advance(r, len(ours))
	}
	for i := range receives {
		if theirs, ours := ignoreInReceive(tapes[0].Receives[i], c.shared), ignoreInReceive(tapes[1].Receives[i], c.shared); !twins.same(theirs, ours) {
			t.Fatalf("receive %d:\nlibmlx5 %x\nours    %x", i, theirs, ours)
		}
	}
	c.receives, c.comparedSends, c.comparedReceives = c.receives+receives, c.comparedSends+len(requests), c.comparedReceives+receives
}

// advance counts the blocks of a WQE, and notes if our ring ended within it.
func (c *comparison) advance(r request, size int) {
	ring := int(decode[abi.MLX5CreateQP](c.players[1].identity().commands[createQP]).SQWQECount)
	blocks := (size + 63) / 64
	if split := c.blocks%ring+blocks > ring; split && r.inline {
		c.splitInline++
	} else if split {
		c.splitOther++
	}
	c.blocks += blocks
}

// ignoreInSend zeroes the bytes that the device does not read. libmlx5 leaves them
// as the last lap had them, and its ring is of another size.
func ignoreInSend(wqe []byte, r request, dc bool) []byte {
	wqe = bytes.Clone(wqe)
	if dc && r.op != work.OpSendImm && r.op != work.OpWriteImm { // the immediate, which the ibv_wr functions do not clear
		clear(wqe[12:16])
	}
	switch {
	case r.inline: // the padding after the data
		clear(wqe[len(wqe)-(-(4+r.list[0].length))&15:])
	case r.op == work.OpFetchAdd: // the operand to compare with
		clear(wqe[len(wqe)-24:][:8])
	case r.op == work.OpBind: // the fields of the key that the request's mask does not select
		wqe[65], wqe[67] = 0, 0
		clear(wqe[72:80])
		clear(wqe[96:128])
	case r.op == work.OpInvalidate: // likewise
		clear(wqe[65:68])
		clear(wqe[72:128])
	}
	return wqe
}

// ignoreInReceive drops what follows the end of the list, and the link of an SRQ:
// libmlx5 has twice the WQEs, and reuses them in another order.
func ignoreInReceive(wqe []byte, shared bool) []byte {
	if shared {
		wqe = wqe[16:]
	}
	for end := 0; end < len(wqe); end += 16 {
		if be.Uint64(wqe[end:]) == 0x100 {
			return wqe[:end+16]
		}
	}
	return wqe
}

// twins holds the words that differ only because the players have their own QP numbers and keys.
type twins map[[2]uint32]bool

func (c *comparison) twinWords() twins {
	a, b := c.players[0].identity(), c.players[1].identity()
	set := twins{{a.localKey, b.localKey}: true, {a.remoteKey, b.remoteKey}: true, {a.receiver | 1<<31, b.receiver | 1<<31}: true}
	for i := range 256 {
		keyA, keyB := retag(a.windowKey, i), retag(b.windowKey, i)
		set[[2]uint32{keyA, keyB}] = true
		set[[2]uint32{a.qpn<<8 | keyA&0xff, b.qpn<<8 | keyB&0xff}] = true
		set[[2]uint32{a.qpn<<8 | uint32(i), b.qpn<<8 | uint32(i)}] = true
	}
	return set
}

func (set twins) same(a, b []byte) bool {
	if len(a) != len(b) {
		return false
	}
	for i := 0; i < len(a); i += 4 {
		if words := [2]uint32{be.Uint32(a[i:]), be.Uint32(b[i:])}; words[0] != words[1] && !set[words] {
			return false
		}
	}
	return true
}

func decode[T any](b []byte) (v T) {
	copy(kernel.Bytes(&v), b)
	return v
}

const ownNumber = "an address or number of each process's own"

var createQP = commandKind{object: abi.ObjectQP, method: abi.MethodQPCreate}

// commandFormats has each command with driver-private input, and why some of its fields may differ.
var commandFormats = map[commandKind]struct {
	format reflect.Type
	differ map[string]string
}{
	{object: abi.ObjectDevice, method: abi.MethodGetContext}: {format: reflect.TypeFor[abi.MLX5AllocUContextReqV2]()},
	{object: abi.ObjectCQ, method: abi.MethodCQCreate}: {
		reflect.TypeFor[abi.MLX5CreateCQ](), map[string]string{"BufAddr": ownNumber, "DBAddr": ownNumber, "UARPageIndex": ownNumber},
	},
	{object: abi.ObjectDevice, method: abi.MethodInvokeWrite, write: abi.CmdResizeCQ}: {
		reflect.TypeFor[abi.MLX5ResizeCQ](), map[string]string{"BufAddr": ownNumber},
	},
	{object: abi.ObjectSRQ, method: abi.MethodSRQCreate}: {
		reflect.TypeFor[abi.MLX5CreateSRQ](), map[string]string{"BufAddr": ownNumber, "DBAddr": ownNumber},
	},
	createQP: {
		reflect.TypeFor[abi.MLX5CreateQP](), map[string]string{
			"BufAddr": ownNumber, "DBAddr": ownNumber, "BFRegIndex": ownNumber,
			"SQWQECount": "libmlx5 reserves room in each WQE for a bind and for data together",
		},
	},
}

func (c *comparison) compareCommands() {
	theirs, ours := c.players[0].identity().commands, c.players[1].identity().commands
	if c.dc { // to modify a target, libmlx5 sends zeros where we send nothing, which the kernel takes alike
		maps.DeleteFunc(theirs, func(kind commandKind, data []byte) bool {
			return ours[kind] == nil && len(bytes.Trim(data, "\x00")) == 0
		})
	}
	if len(theirs) != len(ours) || len(ours) < len(commandFormats)-1 {
		c.t.Fatalf("libmlx5 has private input for %v, we for %v", slices.Collect(maps.Keys(theirs)), slices.Collect(maps.Keys(ours)))
	}
	for kind := range theirs {
		command := commandFormats[kind]
		a, b := bytes.Clone(theirs[kind]), bytes.Clone(ours[kind])
		if command.format == nil || len(a) != int(command.format.Size()) || len(a) != len(b) {
			c.t.Fatalf("command %v:\nlibmlx5 %x\nours    %x", kind, a, b)
		}
		for name := range command.differ {
			field, _ := command.format.FieldByName(name)
			clear(a[field.Offset:][:field.Type.Size()])
			clear(b[field.Offset:][:field.Type.Size()])
		}
		if !bytes.Equal(a, b) {
			c.t.Errorf("%v:\nlibmlx5 %x\nours    %x", command.format, theirs[kind], ours[kind])
		}
	}
}
