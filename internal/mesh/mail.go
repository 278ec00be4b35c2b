package mesh

import (
	"bytes"
	"maps"
	"slices"
)

// maxUnread bounds the messages of one member that wait for a call to take them.
const maxUnread = 4096

// A mailbox has one member's unread messages on one channel.
type mailbox struct {
	channel  Channel
	messages [][]byte
	removals uint64 // Mesh.removals when the last message came
}

// mailboxes holds a member's mailboxes that are not empty. Most often there is at most one,
// so the first is stored in place, where it needs neither an allocation nor a map lookup.
type mailboxes struct {
	first  mailbox // unused while it is empty
	others map[Channel]*mailbox
}

// find returns nil if the channel has no mail.
func (b *mailboxes) find(channel Channel) *mailbox {
	switch {
	case b.first.channel == channel && len(b.first.messages) > 0:
		return &b.first
	case len(b.others) == 0:
		return nil
	}
	return b.others[channel]
}

// open returns a channel's mailbox, to which the caller adds a message.
func (b *mailboxes) open(channel Channel) *mailbox {
	if box := b.find(channel); box != nil {
		return box
	}
	if len(b.first.messages) == 0 {
		b.first.channel = channel
		return &b.first
	}
	if b.others == nil {
		b.others = map[Channel]*mailbox{}
	}
	b.others[channel] = &mailbox{channel: channel}
	return b.others[channel]
}

func (b *mailboxes) all() []*mailbox {
	boxes := slices.Collect(maps.Values(b.others))
	if len(b.first.messages) > 0 {
		boxes = append(boxes, &b.first)
	}
	return boxes
}

// takePiece adds a frame to the message that is arriving, and stores the message once it is whole. mu is held, here and below.
func (p *peer) takePiece(f frame) {
	m := p.mesh
	p.partial = append(p.partial, f.payload...)
	if len(p.partial) > MaxMail {
		m.fail(p, Violation("it sent a message of over %d bytes", MaxMail))
		return
	}
	if f.kind == framePart {
		return
	}
	message := p.partial
	p.partial = nil
	switch {
	case f.channel.isOwn() && !m.ownChannels[f.channel]: // the multicast or heap that had the channel is closed
	case f.kind == frameWithdraw && p.withdraw(f.channel, message):
	case f.kind == frameMail || m.pairing[pairing{p.rank, f.channel}]:
		p.keep(f.channel, message)
	}
}

func (p *peer) keep(channel Channel, message []byte) {
	m := p.mesh
	if p.unread == maxUnread && !p.dropOrphans() {
		m.fail(p, Violation("it sent over %d messages that no call has asked for", maxUnread))
		return
	}
	box := p.mail.open(channel)
	box.messages, box.removals = append(box.messages, message), m.removals
	p.unread++
	m.changed.Broadcast()
}

// dropOrphans drops the mailbox that has got no mail for the most removals of members, and reports false if all have had
// mail since the last removal. No call reads the mail of a team that has lost a member, and a channel does not show which that is.
func (p *peer) dropOrphans() bool {
	oldest, removals := Channel(0), p.mesh.removals
	for _, box := range p.mail.all() {
		if box.removals < removals {
			oldest, removals = box.channel, box.removals
		}
	}
	if removals == p.mesh.removals {
		return false
	}
	p.dropMailbox(oldest)
	return true
}

// withdraw drops the mail that starts with prefix, and reports whether it was still unread.
func (p *peer) withdraw(channel Channel, prefix []byte) bool {
	return p.dropMail(channel, func(message []byte) bool { return bytes.HasPrefix(message, prefix) })
}

// dropMail reports whether any message was unwanted.
func (p *peer) dropMail(channel Channel, unwanted func([]byte) bool) bool {
	before := p.unread
	if box := p.mail.find(channel); box != nil {
		p.leaveMail(box, slices.DeleteFunc(box.messages, unwanted))
	}
	return p.unread < before
}

func (p *peer) hasMail(channel Channel) bool { return p.mail.find(channel) != nil }

func (p *peer) takeMail(channel Channel) []byte {
	box := p.mail.find(channel)
	first := box.messages[0]
	p.leaveMail(box, slices.Delete(box.messages, 0, 1))
	return first
}

func (p *peer) dropMailbox(channel Channel) { p.dropMail(channel, func([]byte) bool { return true }) }

// leaveMail replaces a mailbox's messages by those that remain, and updates the count of unread ones.
func (p *peer) leaveMail(box *mailbox, rest [][]byte) {
	p.unread -= len(box.messages) - len(rest)
	box.messages = rest
	if len(rest) == 0 && box != &p.mail.first {
		delete(p.mail.others, box.channel)
	}
}
