package uverbs

import (
	"context"
	"fmt"
	"iter"

	"github.com/pureverbs/pureverbs/abi"
)

// EventType says what an asynchronous event reports.
type EventType uint8

// The types of event, grouped by the field of [Event] that names their subject. Zero is no event.
const (
	EventDeviceLost EventType = 1 + abi.EventDeviceFatal // the device has failed or is being removed; no event follows

	EventPortActive       EventType = 1 + abi.EventPortActive       // the port can carry data
	EventPortDown         EventType = 1 + abi.EventPortErr          // the port's link is down
	EventGIDChange        EventType = 1 + abi.EventGIDChange        // the port's addresses have changed
	EventLIDChange        EventType = 1 + abi.EventLIDChange        // the subnet manager has given the port another LID
	EventPKeyChange       EventType = 1 + abi.EventPKeyChange       // the port's partitions have changed
	EventSMChange         EventType = 1 + abi.EventSMChange         // the subnet has another manager
	EventClientReregister EventType = 1 + abi.EventClientReregister // the subnet manager asks its clients to register again

	EventCQError EventType = 1 + abi.EventCQErr // the CQ has overflowed, and fails with ErrOverrun

	EventQPFatal          EventType = 1 + abi.EventQPFatal          // the device has failed the queue pair
	EventQPInvalidRequest EventType = 1 + abi.EventQPReqErr         // the peer sent an invalid request
	EventQPAccessError    EventType = 1 + abi.EventQPAccessErr      // the peer used a wrong key or range, or lacks the right
	EventQPEstablished    EventType = 1 + abi.EventCommEst          // the first packet has arrived in StateReadyToReceive
	EventQPPaused         EventType = 1 + abi.EventSQDrained        // the requests that had begun before Pause have ended
	EventQPLastReceive    EventType = 1 + abi.EventQPLastWQEReached // the failed queue pair takes no more buffers from its SRQ

	EventSRQError EventType = 1 + abi.EventSRQErr          // the SRQ has failed for good
	EventSRQLimit EventType = 1 + abi.EventSRQLimitReached // the SRQ has fewer receives than SetLimit asked for
)

var eventNames = map[EventType]string{
	EventDeviceLost: "device lost", EventPortActive: "port active", EventPortDown: "port down",
	EventGIDChange: "GID table changed", EventLIDChange: "LID changed", EventPKeyChange: "partition keys changed",
	EventSMChange: "subnet manager changed", EventClientReregister: "subnet manager asks clients to register again",
	EventCQError: "completion queue overrun", EventQPFatal: "fatal queue pair error",
	EventQPInvalidRequest: "the peer sent an invalid request", EventQPAccessError: "the peer used a wrong key or range, or lacks the right",
	EventQPEstablished: "first packet arrived", EventQPPaused: "send queue paused", EventQPLastReceive: "last shared receive taken",
	EventSRQError: "fatal shared receive queue error", EventSRQLimit: "shared receive queue below its limit",
}

// String returns the event in words.
func (t EventType) String() string { return nameOf(eventNames, t, "event") }

// An Event is something that a device reports outside of completions. At most one of Port, CQ, QP and SRQ is set,
// and names what the event is about.
type Event struct {
	_ struct{}

	Type EventType
	Port int
	CQ   *CQ
	QP   *QP
	SRQ  *SRQ
	// Missed is how many events were dropped just before this one, because the program had fallen 1,024 events
	// behind.
	Missed int
}

// String returns the event and its subject in words.
func (e Event) String() string {
	switch {
	case e.CQ != nil:
		return fmt.Sprintf("%s: %v", e.CQ.node.name, e.Type)
	case e.QP != nil:
		return fmt.Sprintf("%s: %v", e.QP.node.name, e.Type)
	case e.SRQ != nil:
		return fmt.Sprintf("%s: %v", e.SRQ.node.name, e.Type)
	case e.Port != 0:
		return fmt.Sprintf("port %d: %v", e.Port, e.Type)
	}
	return e.Type.String()
}

// Events returns the device's events from the moment of the call on. The sequence can be ranged over once. It ends
// when ctx does, or when the device is closed or lost. Every caller of Events gets every event, and no event needs
// to be acknowledged.
func (d *Device) Events(ctx context.Context) iter.Seq[Event] {
	l := d.events.listen()
	stop := context.AfterFunc(ctx, func() { d.events.forget(l) })
	return func(yield func(Event) bool) {
		defer d.events.forget(l)
		defer stop()
		for {
			event, more := d.events.next(l)
			if !more || !yield(event) {
				return
			}
		}
	}
}
