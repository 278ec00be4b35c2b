package group

import (
	"context"
	"math"
	"slices"

	"github.com/pureverbs/pureverbs/internal/engine/reactor"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/fifo"
)

// A MessageType says which handlers get a request's completion. Types are local to a member, and the peer never sees
// them: a message that arrives has the type of the receive that it fills.
type MessageType uint8

// Ignored is the type without handlers.
const Ignored MessageType = 0

// MaxID is the highest ID of a request, 2⁵⁶ - 1. The request's type takes the other 8 bits of its tag.
const MaxID = 1<<idBits - 1

const idBits = 56

// A tag is a request's type and ID.
type tag uint64

func (t tag) messageType() MessageType { return MessageType(t >> idBits) }

func (t tag) id() uint64 { return uint64(t) & MaxID }

// Handlers get the completions of the requests of one type. Each request reaches its handler once, when the device
// has finished with its memory. Any handler may be nil.
//
// All the handlers of a group run one at a time, in the order of completion, in a goroutine of the group. A handler may
// make any call, including blocking ones and Close, but must not wait for another handler. While it blocks,
// the other handlers wait, and calls, tasks and multicasts carry on.
type Handlers struct {
	_ struct{}

	Send, Recv, Write func(Completion)
}

// A Completion is the outcome of a request.
type Completion struct {
	_ struct{}

	Link *Link  // on which the request was posted
	Rank int    // of the member at the other end
	ID   uint64 // of the request
	Imm  uint32 // that was sent or received
	Len  int    // bytes moved
	// Err is nil, or why the link has ended. Imm and Len are then 0.
	Err error
}

type namedHandlers struct {
	name string
	Handlers
}

// A dispatcher runs the handlers in a goroutine of its own, because they may block and the engine's completers may not.
// The group's lock guards it.
type dispatcher struct {
	types   []namedHandlers // type t is at index t - 1
	calls   fifo.Queue[handlerCall]
	called  reactor.Cond
	stopped bool
}

type handlerCall struct {
	handler    func(Completion)
	completion Completion
}

// NewMessageType registers handlers under a name that is new in the group. A group has room for 255 types.
func (g *Group) NewMessageType(name string, handlers Handlers) (MessageType, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	var err error
	switch {
	case g.closed:
		err = errClosed
	case slices.ContainsFunc(g.types, func(other namedHandlers) bool { return other.name == name }):
		err = fault.Invalid("the group has a type of that name; keep the one that was returned for it")
	case len(g.types) == math.MaxUint8:
		err = fault.Invalid("the group has its %d types; tell further requests apart by their IDs", math.MaxUint8)
	}
	if err != nil {
		return Ignored, g.callError(err, "create message type %q", name)
	}
	g.types = append(g.types, namedHandlers{name, handlers})
	if len(g.types) == 1 {
		go g.dispatch()
	}
	return MessageType(len(g.types)), nil
}

// tagOf checks a request's type and ID. mu is held.
func (g *Group) tagOf(t MessageType, id uint64) (tag, error) {
	if int(t) > len(g.types) {
		return 0, fault.Invalid("message type %d is not of this group; get one from NewMessageType", t)
	}
	if id > MaxID {
		return 0, fault.Invalid("ID %#x has more than %d bits", id, idBits)
	}
	return tag(t)<<idBits | tag(id), nil
}

// report queues the call of a request's handler, and returns false if it has none. mu is held.
func (g *Group) report(r *request, completion Completion) bool {
	t := r.tag.messageType()
	if t == Ignored {
		return false
	}
	handlers := &g.types[t-1]
	handler := [...]func(Completion){opSend: handlers.Send, opRecv: handlers.Recv, opWrite: handlers.Write}[r.op]
	if handler != nil {
		completion.ID = r.tag.id()
		g.calls.Push(handlerCall{handler, completion})
		g.called.Signal()
	}
	return handler != nil
}

func (g *Group) dispatch() {
	for {
		call, more := g.nextCall()
		if !more {
			return
		}
		call.handler(call.completion)
	}
}

func (g *Group) nextCall() (call handlerCall, more bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for g.calls.Len() == 0 {
		if g.stopped {
			return call, false
		}
		_ = g.called.Wait(context.Background(), g.mesh.Set(), &g.mu) // the context never ends
	}
	return g.calls.Pop(), true
}

// stopDispatcher ends the dispatcher once it has made the calls that are queued.
func (g *Group) stopDispatcher() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.stopped = true
	g.called.Signal()
}
