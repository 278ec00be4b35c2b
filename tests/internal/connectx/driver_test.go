package connectx

import (
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pureverbs/pureverbs/tests/internal/connectx/ifc"
)

const ramBase = 1 << 20

// A driver works a device through its registers and memory alone, as the kernel does.
type driver struct {
	testing.TB
	dev      *device
	ram      []byte
	free     uint64
	commands uint64 // the address of the command queue
	mailbox  uint64

	uar, eq, pd uint64
	eqRing      uint64
	eventsRead  uint64
	key         uint32 // covers all RAM, by physical address
	half        uint64
}

var (
	testGID = gid{10: 0xff, 0xff, 10, 0, 0, 1}
	testMAC = mac{2, 5: 1}
)

// bubble runs a test on a fresh device, with time that passes only in wait.
func bubble(t *testing.T, options Options, test func(*driver)) {
	synctest.Test(t, func(t *testing.T) { test(newDriver(t, options, 2<<20)) })
}

func wait(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func newDriver(t testing.TB, options Options, ramSize int) *driver {
	return driveCard(t, newFabric(options, func(uint64, uint32) {}).cards[0], ramSize)
}

// driveCard gives the card memory that no other card sees.
func driveCard(t testing.TB, card *device, ramSize int) *driver {
	v := &driver{TB: t, dev: card, ram: make([]byte, ramSize), free: ramBase}
	v.dev.pci.AddRAM(ramBase, v.ram)
	t.Cleanup(func() {
		v.locked(v.dev.halt)
		if reports := v.dev.TakeMisuse(); len(reports) > 0 {
			t.Errorf("unexpected misuse: %q", reports)
		}
	})
	v.commands, v.mailbox = v.alloc(pageSize), v.alloc(128<<10)
	v.start()
	return v
}

// start does what a driver does when it is loaded.
func (v *driver) start() {
	v.write(segQueueHigh, be.AppendUint32(nil, uint32(v.commands>>32)))
	v.write(segQueueLow, be.AppendUint32(nil, uint32(v.commands)))
	v.uar, v.pd = v.must(ifc.OpAllocUAR, nil, nil), v.must(ifc.OpAllocPD, nil, nil)
	v.eq, v.eqRing = v.newEQ(^uint64(1<<eventCommand | 1))
	v.key = v.newKey(ifc.Values{ifc.MKCLength64: 1}, nil)
	if !v.dev.infiniBand() {
		v.setAddress(0, v.gid(), nil)
	}
}

// gid and mac return the card's first address. Card 0 has testGID and testMAC.
func (v *driver) gid() gid { return gid{10: 0xff, 0xff, 10, 0, 0, byte(1 + v.dev.index)} }
func (v *driver) mac() mac { return mac{2, 5: byte(1 + v.dev.index)} }

// setAddress makes an entry for RoCE v2 on IPv4, but for what entry says.
func (v *driver) setAddress(index uint64, address gid, entry ifc.Values) {
	in := layout(ifc.Values{ifc.SetRoCEAddressInRoCEAddressIndex: index, ifc.SetRoCEAddressInRoCEAddressRoCEVersion: 2}, nil)
	link := v.mac()
	copy(entry.Fill(ifc.SetRoCEAddressInRoCEAddress.From(in)), address[:])
	copy(ifc.SetRoCEAddressInRoCEAddressSourceMAC4732.From(in), link[:])
	v.must(ifc.OpSetRoCEAddress, nil, in)
}

func (v *driver) locked(f func()) {
	v.dev.mu.Lock()
	defer v.dev.mu.Unlock()
	f()
}

func (v *driver) alloc(size uint64) uint64 {
	address := v.free
	v.free += (size + pageSize - 1) &^ (pageSize - 1)
	return address
}

func (v *driver) at(address uint64) []byte { return v.ram[address-ramBase:] }

// store writes a doorbell record.
func (v *driver) store(address uint64, value uint32) {
	v.locked(func() { be.PutUint32(v.at(address), value) })
}

func (v *driver) write(offset uint64, data []byte) {
	v.locked(func() {
		v.dev.barWrite(offset, data)
		v.dev.settle()
	})
}

func (v *driver) expectMisuse(want string) {
	v.Helper()
	v.locked(func() {
		if reports := v.dev.TakeMisuse(); len(reports) == 0 || !strings.Contains(reports[0], want) {
			v.Errorf("misuse reports %q, want the first to say %q", reports, want)
		}
	})
}

func layout(values ifc.Values, in []byte) []byte {
	if in == nil {
		in = make([]byte, 512)
	}
	return values.Fill(in)
}

// withPages returns a command that ends with the pages of a buffer.
func withPages(address, size uint64) []byte {
	in := make([]byte, ifc.CreateQPInPAs.Offset()) // the same in every such command
	for at := uint64(0); at < size; at += pageSize {
		in = be.AppendUint64(in, address+at)
	}
	return in
}

// command returns the output, whose first byte is the status.
func (v *driver) command(op ifc.Opcode, values ifc.Values, in []byte) []byte {
	in = layout(values, in)
	be.PutUint16(in, uint16(op))
	entry, outBox := v.at(v.commands), v.mailbox
	clear(v.at(outBox)[:mailboxSize])
	box := outBox + 1024
	be.PutUint64(entry[commandInChain:], box)
	for n, part := range slices.Collect(slices.Chunk(in[headSize:], mailboxData)) {
		copy(v.at(box), part)
		be.PutUint32(v.at(box)[mailboxNumber:], uint32(n))
		be.PutUint64(v.at(box)[mailboxNext:], box+1024)
		box += 1024
	}
	copy(entry[commandInHead:], in[:headSize])
	be.PutUint32(entry[commandInLength:], uint32(len(in)))
	be.PutUint64(entry[commandOutChain:], outBox)
	be.PutUint32(entry[commandOutLength:], headSize+mailboxData)
	entry[commandOwnership] = 1
	v.write(segDoorbell, be.AppendUint32(nil, 1))
	return slices.Concat(entry[commandOutHead:][:headSize], v.at(outBox)[:mailboxData])
}

// must returns the number of the object that the command has made, if any.
func (v *driver) must(op ifc.Opcode, values ifc.Values, in []byte) uint64 {
	v.Helper()
	out := v.command(op, values, in)
	if out[0] != 0 {
		v.Fatalf("command %#x: status %#x", op, out[0])
	}
	return objectNumber.Get(out)
}

func (v *driver) newEQ(events uint64) (number, ring uint64) {
	ring = v.alloc(pageSize)
	for i := range uint64(pageSize / eqeSize) {
		v.at(ring + i*eqeSize)[eqeSize-1] = 1
	}
	in := withPages(ring, pageSize)
	be.PutUint64(ifc.CreateEQInEventBitmask.From(in), events)
	v.eventsRead = 0
	return v.must(ifc.OpCreateEQ, ifc.Values{ifc.CreateEQInEQContextEntryLogEQSize: 6}, in), ring
}

// events consumes the EQ.
func (v *driver) events() (types []eventType) {
	for ; ; v.eventsRead++ {
		e := v.at(v.eqRing + v.eventsRead%64*eqeSize)
		if uint64(e[eqeSize-1]) != v.eventsRead/64%2 {
			v.write(v.uar*pageSize+uarArmEQ, be.AppendUint32(nil, uint32(v.eq<<24|v.eventsRead)))
			return types
		}
		types = append(types, eventType(e[1]))
	}
}

func (v *driver) expectEvents(want ...eventType) {
	v.Helper()
	if got := v.events(); !slices.Equal(got, want) {
		v.Errorf("events %#x, want %#x", got, want)
	}
}

// newKey makes a key with every right, but for what context says.
func (v *driver) newKey(context ifc.Values, table []byte) uint32 {
	in := append(make([]byte, ifc.CreateMkeyInKLMPAsMTT.Offset()), table...)
	context.Fill(ifc.Values{
		ifc.MKCPD: v.pd, ifc.MKCQPN: anyQP, localWrite: 1, remoteRead: 1, remoteWrite: 1, remoteAtomic: 1,
		ifc.MKCTranslationsOctwordSize: uint64(len(table)+octword-1) / octword,
	}.Fill(ifc.CreateMkeyInMemoryKeyMkeyEntry.From(in)))
	return uint32(v.must(ifc.OpCreateMkey, nil, in) << 8)
}

type testCQ struct {
	*driver
	number, ring, record, logSize uint64
	polled                        uint32
}

func (v *driver) newCQRing(logSize uint64) uint64 {
	ring := v.alloc(64 << logSize)
	for i := range uint64(1) << logSize {
		v.at(ring + 64*i)[cqeOwnership] = 0xf0
	}
	return ring
}

func (v *driver) newCQ() *testCQ {
	const logSize = 4
	c := &testCQ{driver: v, ring: v.newCQRing(logSize), record: v.alloc(8), logSize: logSize}
	c.number = v.must(ifc.OpCreateCQ, ifc.Values{
		ifc.CreateCQInCQContextLogCQSize: logSize, ifc.CreateCQInCQContextUARPage: v.uar,
		ifc.CreateCQInCQContextCEQNOrApuElement: v.eq, ifc.CreateCQInCQContextDbrAddr: c.record,
	}, withPages(c.ring, 64<<logSize))
	return c
}

// poll returns the next entry, or nil.
func (c *testCQ) poll() *cqe {
	var e cqe
	c.locked(func() { e = cqe(c.at(c.ring + uint64(c.polled)%(1<<c.logSize)*64)) })
	if e[cqeOwnership] >= 0xf0 || uint32(e[cqeOwnership]&1) != c.polled>>c.logSize&1 {
		return nil
	}
	c.polled++
	c.store(c.record, c.polled)
	return &e
}

func (c *testCQ) expect(kind byte, s syndrome) *cqe {
	c.Helper()
	e := c.poll()
	if e == nil || e[cqeOwnership]&0xf0 != kind || kind >= cqeRequesterError && e[cqeSyndrome] != byte(s) {
		c.Fatalf("completion %x, want kind %#x and syndrome %#x", e, kind, s)
	}
	return e
}

func (c *testCQ) expectNone() {
	c.Helper()
	if e := c.poll(); e != nil {
		c.Fatalf("unexpected completion %x", e)
	}
}

func (c *testCQ) arm(word uint32) {
	c.store(c.record+4, word)
	c.write(c.uar*pageSize+uarArmCQ, be.AppendUint64(nil, uint64(word)<<32|c.number))
}
