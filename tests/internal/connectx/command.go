package connectx

import (
	"slices"

	"github.com/pureverbs/pureverbs/tests/internal/connectx/ifc"
)

// The command queue, and the chains of mailboxes that hold all but 16 bytes of a message.
const (
	logCommandSlots = 5
	logCommandSize  = 6
	commandSize     = 1 << logCommandSize

	commandInLength  = 4
	commandInChain   = 8
	commandInHead    = 16
	commandOutHead   = 32
	commandOutChain  = 48
	commandOutLength = 56
	commandOwnership = 63
	headSize         = 16

	mailboxSize   = 576
	mailboxData   = 512
	mailboxNext   = 560
	mailboxNumber = 568

	maxInput  = 128 << 20 // a key's whole page table
	maxOutput = 1 << 20
	// Messages are padded to this size, so that no fixed field lies outside a short one.
	largestLayout = headSize + pageSize
)

// A status is the firmware's answer to a command.
type status byte

const (
	statusOK          status = 0x00
	statusBadOpcode   status = 0x02
	statusBadParam    status = 0x03
	statusBadResource status = 0x05
	statusOverLimit   status = 0x08
	statusBadQPState  status = 0x10
	statusCQTooSmall  status = 0x40
	statusBadLength   status = 0x50
)

// objectNumber is where nearly every command names its object, or returns a new one.
const objectNumber = ifc.DestroyQPInQPN

type command struct {
	in, out []byte
	length  int // of in, without the padding
}

func newCommand(in []byte, outLength int) *command {
	padding := make([]byte, max(0, largestLayout-len(in)))
	return &command{in: append(in, padding...), out: make([]byte, max(outLength, largestLayout)), length: len(in)}
}

func (c *command) opcode() ifc.Opcode { return ifc.Opcode(be.Uint16(c.in)) }
func (c *command) modifier() uint64   { return uint64(be.Uint16(c.in[6:])) }
func (c *command) object() uint64     { return objectNumber.Get(c.in) }

// tail returns the input from a field to its true end.
func (c *command) tail(f ifc.Field) []byte { return c.in[min(f.Offset(), c.length):c.length] }

// addresses returns the page list that ends the input.
func (c *command) addresses(f ifc.Field) (list []uint64) {
	for b := c.tail(f); len(b) >= 8; b = b[8:] {
		list = append(list, be.Uint64(b))
	}
	return list
}

// runCommands executes the commands in the slots whose bits are set.
func (d *device) runCommands(slots uint32) {
	queue := be.Uint64(d.registers[segQueueHigh:]) &^ (pageSize - 1)
	for slot := range uint64(1 << logCommandSlots) {
		if slots>>slot&1 == 0 {
			continue
		}
		// The driver polls for the command that creates the command EQ. An event
		// for it would complete that command twice.
		wantsEvent := d.listener(eventCommand) != nil
		if d.runCommand(d.descriptor(queue+commandSize*slot, commandSize)) && wantsEvent {
			d.postEvent(d.listener(eventCommand), eventCommand, be.AppendUint32(nil, 1<<slot))
		}
	}
}

// runCommand reports whether the slot held a command.
func (d *device) runCommand(slot []byte) bool {
	entry := slices.Clone(slot)
	if entry[commandOwnership]&1 == 0 {
		d.Misusef("the command doorbell names a slot that software owns")
		return false
	}
	inLength, outLength := be.Uint32(entry[commandInLength:]), be.Uint32(entry[commandOutLength:])
	in, out := slices.Clone(entry[commandInHead:][:headSize]), []byte{byte(statusBadLength), headSize - 1: 0}
	read := func(data []byte) { in = append(in, data...) }
	if inLength > maxInput || outLength > maxOutput {
		d.Misusef("a command has %d bytes of input and %d of output", inLength, outLength)
	} else if d.walkMailboxes(be.Uint64(entry[commandInChain:]), int(inLength), read) {
		c := newCommand(in, int(outLength))
		c.out[0] = byte(d.execute(c))
		d.Tracef("command %x: %x", c.in[:headSize], c.out[:headSize])
		out = c.out
		rest := out[headSize:]
		d.walkMailboxes(be.Uint64(entry[commandOutChain:]), int(outLength), func(data []byte) { rest = rest[copy(data, rest):] })
	}
	copy(entry[commandOutHead:][:headSize], out)
	entry[commandOwnership] = 0
	publish(slot, entry)
	return true
}

// walkMailboxes visits the parts of a message after its head, and reports whether the chain is sound.
func (d *device) walkMailboxes(address uint64, length int, visit func(data []byte)) bool {
	for n, left := uint32(0), length-headSize; left > 0; n, left = n+1, left-mailboxData {
		mailbox := d.dma(address, mailboxSize)
		if mailbox == nil || be.Uint32(mailbox[mailboxNumber:]) != n {
			d.Misusef("mailbox %d of a command is missing", n)
			return false
		}
		visit(mailbox[:min(left, mailboxData)])
		address = be.Uint64(mailbox[mailboxNext:])
	}
	return true
}
