//go:build kernel && efa

package efa

import (
	"bytes"
	"encoding/binary"
	"slices"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/tests/internal/efa/control"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

func TestMain(m *testing.M) { testbed.Main(m) }

var le = binary.LittleEndian

// The other tests of these guests skip what a device lacks.
func TestGuestHasEFAs(t *testing.T) {
	if device := testbed.One(t).Device; device.Info().Driver != "efa" || device.Features().Ordered || !device.Supports(uverbs.SRD) || !device.Supports(uverbs.UD) {
		t.Errorf("%+v has the features %+v", device.Info(), device.Features())
	}
}

// TestSameAsLibefa runs one script from libefa to us and then from us to libefa. It checks every byte
// that moves, and compares the descriptors and doorbells that each library gave the device in each role.
func TestSameAsLibefa(t *testing.T) {
	for _, transport := range []uverbs.Transport{uverbs.SRD, uverbs.UD} {
		t.Run(transport.String(), func(t *testing.T) {
			a, b := testbed.Pair(t)
			theirSender, ourSender := startC(t, a, transport), startGo(t, a, transport)
			writes := theirSender.identity().writes
			if *newerLibefa != "" && !writes {
				t.Fatalf("the libefa in %s cannot write", *newerLibefa)
			}
			ops := slices.DeleteFunc([]work.Op{work.OpSend, work.OpSendImm, work.OpRead, work.OpWrite, work.OpWriteImm}, func(op work.Op) bool {
				return !a.Device.Supports(transport, op) || !writes && (op == work.OpWrite || op == work.OpWriteImm)
			})
			author := newAuthor(transport, ops)
			script := author.script(batches())
			theirSends, ourReceives := record(newExchange(t, theirSender, startGo(t, b, transport), author.header), script)
			ourSends, theirReceives := record(newExchange(t, ourSender, startC(t, b, transport), author.header), script)
			compare(t, "request", theirSends.Sends, ourSends.Sends)
			compare(t, "receive descriptor", theirReceives.Receives, ourReceives.Receives)
			if !slices.Equal(theirSends.SendDoorbells, ourSends.SendDoorbells) || !slices.Equal(theirReceives.ReceiveDoorbells, ourReceives.ReceiveDoorbells) {
				t.Errorf("libefa rang %v and %v\nwe rang     %v and %v", theirSends.SendDoorbells, theirReceives.ReceiveDoorbells, ourSends.SendDoorbells, ourReceives.ReceiveDoorbells)
			}
			t.Logf("compared %d requests of %v, %d receive descriptors and %d doorbells",
				len(ourSends.Sends), ops, len(ourReceives.Receives), len(ourSends.SendDoorbells)+len(ourReceives.ReceiveDoorbells))
		})
	}
}

// A libefa that cannot write is still the target of writes.
func TestWritesReachLibefa(t *testing.T) {
	a, b := testbed.Pair(t)
	if !a.Device.Features().Writes {
		t.Skip("the device cannot write")
	}
	script := newAuthor(uverbs.SRD, []work.Op{work.OpWrite, work.OpWriteImm}).script(batches() / 2)
	newExchange(t, startGo(t, a, uverbs.SRD), startC(t, b, uverbs.SRD), 0).run(script)
}

func batches() int {
	if testing.Short() {
		return 24
	}
	return 200
}

// record runs a script from card 0 to card 1, and returns what each was given, without what is a player's own.
func record(e *exchange, script []batch) (sender, receiver *control.Recording) {
	from, to := e.from.identity(), e.to.identity()
	sender, err := control.Record(0, uint16(from.qpn), func() {
		var err error
		receiver, err = control.Record(1, uint16(to.qpn), func() { e.run(script) })
		expect.OK(e.t, err)
	})
	expect.OK(e.t, err)
	for _, wqe := range sender.Sends {
		anonymizeRequest(wqe, from, to)
	}
	for _, descriptor := range receiver.Receives {
		const first = 1 << 30
		if le.Uint32(descriptor[12:])&first != 0 {
			clear(descriptor[8:10]) // the ID, which each library picks in its own way
		}
		cancel(descriptor[12:], to.localKey)
	}
	return sender, receiver
}

// cancel turns a field that holds the given value into zero.
func cancel(field []byte, value uint32) { le.PutUint32(field, le.Uint32(field)^value) }

// anonymizeRequest clears the ID and the address handle, which the arrival of the data has proved, and cancels the peer's number and the keys.
func anonymizeRequest(wqe []byte, from, to *identity) {
	const operation, inline, firstKey, secondKey = 0x0f, 0x20, 36, 52
	clear(wqe[0:2])
	clear(wqe[12:14])
	cancel(wqe[4:], to.qpn)
	switch {
	case wqe[2]&operation != 0:
		cancel(wqe[firstKey:], to.remoteKey)
		cancel(wqe[secondKey:], from.localKey)
	case wqe[2]&inline == 0:
		for _, key := range []int{firstKey, secondKey}[:le.Uint16(wqe[6:])] {
			cancel(wqe[key:], from.localKey)
		}
	}
}

func compare(t *testing.T, what string, theirs, ours [][]byte) {
	if len(theirs) != len(ours) || len(ours) == 0 {
		t.Fatalf("the device got %d %ss from libefa, and %d from us", len(theirs), what, len(ours))
	}
	for i := range ours {
		if !bytes.Equal(theirs[i], ours[i]) {
			t.Fatalf("%s %d:\nlibefa %x\nours   %x", what, i, theirs[i], ours[i])
		}
	}
}
