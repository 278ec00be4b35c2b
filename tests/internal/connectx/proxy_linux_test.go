package connectx

import (
	"bufio"
	"io"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// A fakeQEMU speaks the proxy's side of the protocol.
type fakeQEMU struct {
	*testing.T
	*Model
}

func startFakeQEMU(t *testing.T) fakeQEMU {
	card, err := Start(Options{})
	if err != nil {
		t.Fatal(err)
	}
	return fakeQEMU{t, card}
}

func (q fakeQEMU) send(kind uint32, payload, rights []byte) {
	m := append(native.AppendUint64(append(native.AppendUint32(nil, kind), 0, 0, 0, 0), uint64(len(payload))), payload...)
	if err := unix.Sendmsg(int(q.Files[socketProxy].Fd()), m, rights, nil, 0); err != nil {
		q.Fatal(err)
	}
}

func (q fakeQEMU) call(kind uint32, payload []byte) uint64 {
	q.send(kind, payload, nil)
	var reply [proxyHeaderSize + 8]byte
	if _, err := io.ReadFull(q.Files[socketProxy], reply[:]); err != nil {
		q.Fatal(err)
	}
	return native.Uint64(reply[proxyHeaderSize:])
}

func configAccess(offset, value uint32) []byte {
	return native.AppendUint32(native.AppendUint32(native.AppendUint32(nil, offset), value), 4)
}

func (q fakeQEMU) barWrite(offset uint64, data []byte) {
	payload := native.AppendUint64(nil, 0xc0000000+offset)
	payload = append(append(payload, data...), make([]byte, 8-len(data))...)
	q.call(proxyBarWrite, native.AppendUint32(payload, uint32(len(data))))
}

func TestProxyRunsACommandInSharedMemory(t *testing.T) {
	q := startFakeQEMU(t)
	if id := q.call(proxyConfigRead, configAccess(0, 0)); id != 0x101815b3 {
		t.Errorf("PCI id %#x", id)
	}
	ram, err := os.CreateTemp(t.TempDir(), "ram")
	if err != nil {
		t.Fatal(err)
	}
	defer ram.Close()
	page := make([]byte, pageSize)
	page[commandInHead], page[commandOwnership] = 0xff, 1
	if _, err := ram.Write(page); err != nil {
		t.Fatal(err)
	}
	table := make([]byte, proxyMaxPayload)
	native.PutUint64(table, ramBase)
	native.PutUint64(table[8*proxyRegions:], pageSize)
	q.send(proxyMemory, table, unix.UnixRights(int(ram.Fd())))
	q.barWrite(segQueueLow, be.AppendUint32(nil, ramBase))
	q.barWrite(segDoorbell, be.AppendUint32(nil, 1))
	if _, err := ram.ReadAt(page, 0); err != nil || page[commandOwnership] != 0 || status(page[commandOutHead]) != statusBadOpcode {
		t.Errorf("the command ended as %x, %v", page[:commandSize], err)
	}
	if err := q.Stop(); err != nil {
		t.Error(err)
	}
}

func TestInterruptWaitsUntilItsVectorIsUnmasked(t *testing.T) {
	q := startFakeQEMU(t)
	q.fabric.mu.Lock()
	q.fabric.cards[0].pci.pending[0] = true
	q.fabric.mu.Unlock()
	q.call(proxyConfigWrite, configAccess(msixCapability, 1<<31))
	q.barWrite(msixTable, le.AppendUint64(nil, 0xfee00000))
	q.barWrite(msixTable+8, le.AppendUint64(nil, 0x22))
	if line, err := bufio.NewReader(q.Files[socketInterrupts]).ReadString('\n'); line != "writel 0xfee00000 0x22\n" {
		t.Errorf("qtest got %q, %v", line, err)
	}
	if err := q.Stop(); err != nil {
		t.Error(err)
	}
}

func TestMisuseAndBrokenProtocolFailTheRun(t *testing.T) {
	q := startFakeQEMU(t)
	q.barWrite(segTimer, []byte{1})
	q.send(99, nil, nil)
	err := q.Stop()
	for _, want := range []string{"register 0x1000", "unknown message 99"} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
