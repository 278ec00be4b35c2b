package mesh

import (
	"bytes"
	"cmp"
	"context"
	"iter"
	"slices"

	"github.com/pureverbs/pureverbs/internal/fault"
)

// A Pass is one exchange of data among all members of a team, in ⌈log₂ n⌉ rounds. In each round a member sends one
// message and receives one, from the same neighbors as in a barrier, and it forwards what it holds for
// members further on. These are Bruck's algorithms for all-gather and all-to-all.
//
// Members are named by their index in Ranks. The zero Pass carries no data.
type Pass struct {
	// ToAll is what this member gives to every member, unless ToEach is set.
	ToAll []byte
	// ToEach has a part for each member.
	ToEach [][]byte
	// Size returns how many bytes one member gives to another. It must be the same function on all members.
	Size func(from, to int) int
}

// A relay is the progress of a Relay or Split, which lasts while the call is canceled and repeated.
type relay struct {
	// slots[k] starts as the part for the member k places after this one, and ends as the part from the member k places before.
	slots    [][]byte
	sent     bool   // whether this round's message has been sent
	arriving []byte // the start of this round's message
	mismatch []byte // the message that reports different calls, once this member knows of any

	firstResult [][]byte // set once a second pass has begun
	founding    []*Team  // the teams that a Split is to make
}

// Mismatch returns the error for two members whose collective calls differ.
func Mismatch(a, b int) error {
	return fault.Invalid("ranks %d and %d differ in this collective call or its arguments, or one of them has refused it; all must make the same call", min(a, b), max(a, b))
}

// Relay runs a pass, and returns what each member has given to this one. call describes the collective in 4 to 255 bytes.
// Unless it is the same on all members, all of them get a Mismatch, and the team stays usable.
//
// If next is not nil, it gets the result, and may ask for a second pass, whose result Relay then returns. It runs
// under the mesh's lock, and again if the call is repeated. A canceled Relay is resumed by one with the same call and data.
func (t *Team) Relay(ctx context.Context, call []byte, first Pass, next func([][]byte) (Pass, bool)) (parts [][]byte, err error) {
	t.mesh.mu.Lock()
	defer t.mesh.mu.Unlock()
	err = t.inTurn(ctx, func(c *collective) (err error) {
		parts, err = t.relay(ctx, c, call, first, next)
		return err
	})
	return parts, err
}

func (t *Team) relay(ctx context.Context, c *collective, call []byte, first Pass, next func([][]byte) (Pass, bool)) (parts [][]byte, err error) {
	offer := slices.Concat(call, first.ToAll, slices.Concat(first.ToEach...))
	if !c.begun() {
		c.offering, c.offer, c.relay = true, offer, new(relay)
		t.beginPass(c, first)
	} else if c.relay == nil || !bytes.Equal(c.offer, offer) {
		return nil, errUnfinished
	}
	r := c.relay
	parts = r.firstResult
	if parts == nil {
		parts, err = t.runPass(ctx, c, call, first)
	}
	if err == nil && next != nil {
		if second, wanted := next(parts); wanted {
			if r.firstResult == nil {
				r.firstResult = parts
				t.beginPass(c, second)
			}
			parts, err = t.runPass(ctx, c, call, second)
		}
	}
	if c.distance == 0 {
		c.offering, c.offer = false, nil
	}
	return parts, err
}

// beginPass copies this member's data, because the caller may reuse its memory once a canceled call has returned.
func (t *Team) beginPass(c *collective, pass Pass) {
	n := len(t.peers)
	slots := make([][]byte, n)
	slots[0] = bytes.Clone(pass.ToAll)
	for k := range pass.ToEach {
		slots[k] = bytes.Clone(pass.ToEach[(t.self+k)%n])
	}
	c.distance, c.relay.slots = 1, slots
}

// runPass runs the rounds that are left. It sets c.distance to 0 if it gets through them all.
func (t *Team) runPass(ctx context.Context, c *collective, call []byte, pass Pass) ([][]byte, error) {
	n, r := len(t.peers), c.relay
	for ; c.distance < n; c.distance *= 2 {
		if !r.sent {
			r.sent = true
			t.sendRound((t.self+c.distance)%n, r.message(call, t.hops(pass, c.distance)))
		}
		if err := t.receiveRound(ctx, r, t.peers[(t.self+n-c.distance)%n], call, t.hops(pass, c.distance)); err != nil {
			// The neighbors of earlier rounds are told too, because they may be in the next pass already.
			t.passOnDeparture(c, 1, err)
			return nil, err
		}
		r.sent = false
	}
	c.distance = 0
	if a, b, differ := parseMismatch(r.mismatch); differ {
		return nil, Mismatch(a, b)
	}
	parts := make([][]byte, n)
	for k, part := range r.slots {
		parts[(t.self+n-k)%n] = part
	}
	return parts, nil
}

// A hop is one part's move in a round, from a slot of the sender to a slot of the receiver.
type hop struct {
	source, target int
	size           int // of the part that this member receives
}

// hops lists the moves of the round in which members send to those a distance after them.
func (t *Team) hops(pass Pass, distance int) iter.Seq[hop] {
	n := len(t.peers)
	return func(yield func(hop) bool) {
		for k := distance; k < n && pass.Size != nil; k++ {
			var h hop
			switch {
			case pass.ToEach == nil && k < 2*distance:
				h = hop{k - distance, k, pass.Size((t.self+n-k)%n, t.self)}
			case pass.ToEach != nil && k&distance != 0:
				// The part travels k places in all, one bit of k in each round.
				origin := (t.self + n - k%(2*distance)) % n
				h = hop{k, k, pass.Size(origin, (origin+k)%n)}
			default:
				continue
			}
			if !yield(h) {
				return
			}
		}
	}
}

// message returns what this member sends in a round.
func (r *relay) message(call []byte, hops iter.Seq[hop]) []byte {
	if r.mismatch != nil {
		return r.mismatch
	}
	message := roundHeader(call)
	for h := range hops {
		message = append(message, r.slots[h.source]...)
	}
	return message
}

// sendRound sends a message of any length as mail. The first piece that is shorter than MaxMail ends it.
func (t *Team) sendRound(to int, message []byte) {
	for ; len(message) >= MaxMail; message = message[MaxMail:] {
		t.sendTo(to, frameMail, message[:MaxMail])
	}
	t.sendTo(to, frameMail, message)
}

// receiveRound waits for a round's message, and puts its parts into their slots.
func (t *Team) receiveRound(ctx context.Context, r *relay, from *peer, call []byte, hops iter.Seq[hop]) error {
	header := roundHeader(call)
	due := len(header)
	for h := range hops {
		due += h.size
	}
	for whole := false; !whole; {
		if err := t.awaitMail(ctx, from); err != nil {
			return err
		}
		piece := from.takeMail(t.channel)
		if len(r.arriving) <= due { // the rest of an overlong message is not needed to refuse it
			r.arriving = append(r.arriving, piece...)
		}
		whole = len(piece) < MaxMail
	}
	message := r.arriving
	r.arriving = nil

	leaver, namesLeaver := parseRank(message)
	a, b, reportsMismatch := parseMismatch(message)
	data, sameCall := bytes.CutPrefix(message, header)
	switch {
	case namesLeaver && t.has(leaver):
		return &MemberError{Rank: leaver, Err: ErrLeft}
	case namesLeaver, reportsMismatch && (!t.has(a) || !t.has(b)):
		t.mesh.fail(from, Violation("in a collective call, it names a rank that is no member"))
		return cmp.Or(from.err, errClosed)
	case r.mismatch != nil:
	case reportsMismatch:
		r.mismatch = message
	case !sameCall:
		r.mismatch = mismatchMessage(from.rank, t.mesh.rank)
	case len(message) != due:
		t.mesh.fail(from, Violation("its data for a collective call is not the %d bytes that are due", due-len(header)))
		return cmp.Or(from.err, errClosed)
	default:
		for h := range hops {
			r.slots[h.target], data = data[:h.size:h.size], data[h.size:]
		}
	}
	return nil
}

// roundHeader starts a message with data. Such a message is longer than a rank, and does not start with 0.
func roundHeader(call []byte) []byte { return append([]byte{byte(len(call))}, call...) }

func mismatchMessage(a, b int) []byte { return appendRank(appendRank([]byte{0}, a), b) }

func parseMismatch(message []byte) (a, b int, valid bool) {
	if len(message) != 1+2*rankSize || message[0] != 0 {
		return 0, 0, false
	}
	a, validA := parseRank(message[1 : 1+rankSize])
	b, validB := parseRank(message[1+rankSize:])
	return a, b, validA && validB
}
