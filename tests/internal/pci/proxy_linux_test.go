package pci

import (
	"bufio"
	"io"
	"os"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"
)

// A fakeQEMU speaks the proxy's side of the protocol.
type fakeQEMU struct {
	*testing.T
	*Bus
	card *echoCard
}

// The test's card has two BARs at these addresses, and its MSI-X table in the first.
const (
	registerBAR, otherBAR = 0xc0000000, 0xc0100000
	tableOffset           = 0x2000
	ramBase               = 0x100000
)

// An echoCard copies what is written to its second BAR to the same offset in RAM, and interrupts.
type echoCard struct {
	function *Function
	log      Log
}

func (c *echoCard) Function() *Function                 { return c.function }
func (*echoCard) Read(bar int, offset, _ uint64) uint64 { return uint64(bar)<<16 | offset }
func (*echoCard) Settle()                               {}
func (*echoCard) Reset()                                {}
func (*echoCard) Halt()                                 {}

func (c *echoCard) Write(bar int, offset uint64, data []byte) {
	if bar != 2 {
		c.log.Misusef("register %#x takes no write", offset)
		return
	}
	copy(c.function.DMA(ramBase+offset, uint64(len(data))), data)
	c.function.Interrupt(0)
}

func startFakeQEMU(t *testing.T) fakeQEMU {
	card := new(echoCard)
	bus, err := Start(func(signal Signal) Model {
		card.function = NewFunction(Identity{Vendor: 0x1234, Device: 0x5678, BARs: [6]uint32{0: 1 << 16, 2: 4096}, Vectors: 2, TableOffset: tableOffset}, signal)
		return Model{Name: "echo", Lock: new(sync.Mutex), Log: &card.log, Cards: []Device{card}, Control: func(io.ReadWriter) {}}
	})
	if err != nil {
		t.Fatal(err)
	}
	q := fakeQEMU{t, bus, card}
	q.call(proxyConfigWrite, configAccess(firstBAR, registerBAR))
	q.call(proxyConfigWrite, configAccess(firstBAR+8, otherBAR))
	return q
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

func (q fakeQEMU) barWrite(address uint64, data []byte) {
	payload := native.AppendUint64(nil, address)
	payload = append(append(payload, data...), make([]byte, 8-len(data))...)
	q.call(proxyBarWrite, native.AppendUint32(payload, uint32(len(data))))
}

func TestProxyReachesEachBARAndSharedMemory(t *testing.T) {
	q := startFakeQEMU(t)
	if id := q.call(proxyConfigRead, configAccess(0, 0)); id != 0x56781234 {
		t.Errorf("PCI id %#x", id)
	}
	ram, err := os.CreateTemp(t.TempDir(), "ram")
	if err != nil {
		t.Fatal(err)
	}
	defer ram.Close()
	const pageSize = 4096
	page := make([]byte, pageSize)
	if _, err := ram.Write(page); err != nil {
		t.Fatal(err)
	}
	table := make([]byte, proxyMaxPayload)
	native.PutUint64(table, ramBase)
	native.PutUint64(table[8*proxyRegions:], pageSize)
	q.send(proxyMemory, table, unix.UnixRights(int(ram.Fd())))
	q.barWrite(otherBAR+8, []byte("word"))
	if _, err := ram.ReadAt(page, 0); err != nil || string(page[8:12]) != "word" {
		t.Errorf("RAM starts with %x, %v", page[:16], err)
	}
	if got := q.call(proxyBarRead, native.AppendUint32(append(native.AppendUint64(nil, otherBAR+4), make([]byte, 8)...), 4)); got != 2<<16|4 {
		t.Errorf("a read of the second BAR reached %#x", got)
	}
	if err := q.Stop(); err != nil {
		t.Error(err)
	}
}

func TestInterruptWaitsUntilItsVectorIsUnmasked(t *testing.T) {
	q := startFakeQEMU(t)
	q.barWrite(otherBAR, []byte{1})
	q.call(proxyConfigWrite, configAccess(msixCapability, 1<<31))
	q.barWrite(registerBAR+tableOffset, le.AppendUint64(nil, 0xfee00000))
	q.barWrite(registerBAR+tableOffset+8, le.AppendUint64(nil, 0x22))
	if line, err := bufio.NewReader(q.Files[socketInterrupts]).ReadString('\n'); line != "writel 0xfee00000 0x22\n" {
		t.Errorf("qtest got %q, %v", line, err)
	}
	if err := q.Stop(); err != nil {
		t.Error(err)
	}
}

func TestMisuseAndBrokenProtocolFailTheRun(t *testing.T) {
	q := startFakeQEMU(t)
	q.barWrite(registerBAR+0x1000, []byte{1})
	q.barWrite(0x5000, []byte{1})
	q.send(99, nil, nil)
	err := q.Stop()
	for _, want := range []string{"register 0x1000", "in no BAR", "unknown message 99"} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
