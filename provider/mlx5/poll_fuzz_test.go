//go:build linux && (amd64 || arm64)

package mlx5

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// FuzzPoll plays scripts of posts, polls, resizes and resets against a device
// that is honest until the script has it corrupt the ring. Until then exactly the
// right completions must come. Afterwards Poll may fail with ErrBroken, but must
// not panic, write outside dst, upset a ledger, or report what is not pending.
func FuzzPoll(f *testing.F) {
	for _, script := range seedScripts(32) {
		f.Add(script)
	}
	f.Fuzz(func(t *testing.T, script []byte) { play(t, script, map[string]bool{}) })
}

func TestScriptsReachEveryKindOfEntry(t *testing.T) {
	seen := map[string]bool{}
	for _, script := range seedScripts(1500) {
		t.Run("", func(t *testing.T) { play(t, script, seen) })
	}
	for _, size := range []int{64, 128} {
		for _, event := range []string{
			"send", "receive", "datagram", "shared receive", "failed send", "failed receive", "failed shared receive", "page fault",
			"resize", "resize of a corrupt ring", "reset over entries", "close over entries", "completion from a corrupt ring",
			"matches no queue pair", "unknown kind", "no mark of the resize", "while it was being shrunk",
			"no request: send", "no request: receive", "no request: shared receive", "no request: error",
		} {
			if !seen[fmt.Sprint(size, event)] {
				t.Errorf("with entries of %d bytes, no script reaches %q", size, event)
			}
		}
	}
}

func seedScripts(count int) [][]byte {
	random, scripts := rand.NewChaCha8([32]byte{}), make([][]byte, count)
	for i := range scripts {
		scripts[i] = make([]byte, 200)
		_, _ = random.Read(scripts[i]) // it never fails
	}
	return scripts
}

const scriptDepth = 4

// The queue pairs of a script.
const (
	connected = iota
	datagram
	sharing
	scriptQPs
)

// A request is one that the device holds, under the counter that its completion gets.
type request struct {
	id      uint64
	counter uint32
	hidden  bool // a marker
}

type scriptQP struct {
	*testQP
	sends, recvs []request
}

type player struct {
	*rig
	script []byte
	seen   map[string]bool
	cq     *testCQ
	srq    *testSRQ
	qps    [scriptQPs]scriptQP
	shared []request

	lastID  uint64
	pending map[uint64]*testQP // nil for a request of the SRQ
	due     []uint64           // what an honest ring holds
	corrupt bool
	broken  bool // package uverbs polls no more
}

func play(t *testing.T, script []byte, seen map[string]bool) {
	p := &player{rig: newRig(t), script: script, seen: seen, pending: map[uint64]*testQP{}}
	p.cq = p.newCQ(provider.CQSpec{Size: 7, EntrySize: 64 << p.next(2), Timestamps: p.next(2) == 1})
	p.cq.producer = [...]uint32{0, 1<<24 - 16, 1<<32 - 16}[p.next(3)]
	p.cq.consume(p.cq.producer)
	p.srq, _ = p.newSRQ(scriptDepth - 1)
	for i := range p.qps {
		p.open(i)
	}
	steps := []func(int){
		p.postSend, p.postSend, p.postRecv, p.postRecv, p.completeSend, p.completeSend, p.completeRecv, p.completeRecv,
		p.completeSend, p.completeRecv, p.poll, p.poll, p.resize, p.clean, p.forge, p.scribble,
	}
	for len(p.script) > 0 && !p.broken {
		steps[p.next(len(steps))](p.next(scriptQPs))
		p.checkLedgers()
	}
	if p.drain(); !p.corrupt && len(p.due) > 0 {
		t.Errorf("%v never came", p.due)
	}
}

// next takes a number below limit from the script.
func (p *player) next(limit int) (n int) {
	if len(p.script) > 0 {
		n, p.script = int(p.script[0])%limit, p.script[1:]
	}
	return n
}

func (p *player) note(event string) { p.seen[fmt.Sprint(int(p.cq.entrySize), event)] = true }

func (p *player) open(i int) {
	spec := qpSpec(scriptDepth)
	switch i {
	case datagram:
		spec.Send.Service, spec.Send.Routes = services[provider.UD], new(provider.Routes)
	case sharing:
		spec.SRQ = p.srq.SRQ
	}
	p.qps[i] = scriptQP{testQP: p.newQP(p.cq, spec)}
	p.qps[i].skipTo([...]uint32{0, 1<<16 - 2, 1<<32 - 2}[p.next(3)])
}

func (p *player) postSend(i int) {
	q := &p.qps[i]
	p.lastID++
	r := request{id: p.lastID, counter: q.sendRing.head, hidden: i == datagram || p.next(8) == 0}
	if r.hidden {
		if q.Sends().Pending() == scriptDepth {
			return
		}
		p.check(q.PostMarker())
	} else {
		send := [...]work.Send{{Local: local}, {Inline: make([]byte, 200)}, {Op: work.OpBind, Remote: remote}}[p.next(3)]
		send.ID = r.id
		if _, err := q.PostSend([]work.Send{send}); p.full(err) {
			return
		}
		p.pending[r.id] = q.testQP
	}
	q.sends = append(q.sends, r)
}

func (p *player) postRecv(i int) {
	q := &p.qps[i]
	p.lastID++
	recv := []work.Recv{{ID: p.lastID, Local: []work.SGE{{Len: 64, Key: uint32(p.lastID)}}}}
	if i == sharing {
		if _, err := p.srq.PostRecv(recv); !p.full(err) {
			p.pending[p.lastID] = nil
		}
	} else if _, err := q.PostRecv(recv); !p.full(err) {
		q.recvs, p.pending[p.lastID] = append(q.recvs, request{id: p.lastID, counter: be.Uint32(q.words) - 1}), q.testQP
	}
}

func (p *player) full(err error) bool {
	if !errors.Is(err, fault.ErrQueueFull) {
		p.check(err)
	}
	return err != nil
}

// hasRoom reports whether the device may write an entry besides a resize's mark.
func (p *player) hasRoom() bool {
	return (p.cq.producer-be.Uint32(p.cq.words))&0xffffff < uint32(p.cq.Size())
}

// complete writes an honest entry, with a syndrome that counts only in an error's.
func (p *player) complete(q *scriptQP, kind uint8, r request, event string) []byte {
	e := p.cq.push(q.testQP, kind, r.counter)
	if e[55] = 0x05; !r.hidden {
		p.due = append(p.due, r.id)
		p.note(event)
	}
	return e
}

func (p *player) completeSend(i int) {
	q := &p.qps[i]
	if len(q.sends) == 0 || !p.hasRoom() {
		return
	}
	skipped := p.next(len(q.sends)) // as if they were unsignalled
	if p.next(4) == 0 {
		p.complete(q, kindSendError, q.sends[skipped], "failed send")
	} else {
		p.complete(q, kindSent, q.sends[skipped], "send")
	}
	q.sends = q.sends[skipped+1:]
}

func (p *player) completeRecv(i int) {
	q, at := &p.qps[i], 0
	held, event := &q.recvs, [...]string{"receive", "datagram", "shared receive"}[i]
	if i == sharing {
		for slot, key, ok := p.srq.consume(); ok; slot, key, ok = p.srq.consume() {
			p.shared = append(p.shared, request{id: uint64(key), counter: slot})
		}
		held, at = &p.shared, p.next(max(len(p.shared), 1))
	}
	if len(*held) == 0 || !p.hasRoom() {
		return
	}
	switch r, choice := (*held)[at], uint8(p.next(6)); {
	case choice == 5 && i == sharing:
		r.hidden = true
		copy(p.complete(q, kindRecvError, r, "")[54:], []byte{vendorPageFault, syndromeAborted})
		p.note("page fault")
	case choice >= 4:
		p.complete(q, kindRecvError, r, "failed "+event)
	default:
		p.complete(q, kindRecvWrite+choice, r, event)
	}
	*held = slices.Delete(*held, at, at+1)
}

// forge writes an entry of any kind for a real queue pair, which scribble would seldom hit upon.
func (p *player) forge(i int) {
	q := &p.qps[i]
	kinds := [...]uint8{kindSent, kindRecv, kindSendError, kindRecvError, uint8(p.next(16))}
	counters := [...]uint32{q.sendRing.head - uint32(p.next(8)), uint32(p.next(8)), 0xffff}
	e := p.cq.push(q.testQP, kinds[p.next(len(kinds))], counters[p.next(len(counters))])
	if p.corrupt = true; p.next(2) == 0 {
		e[54], e[55] = vendorPageFault, syndromeAborted
	}
}

// scribble changes any byte near the consumer, and more often one that Poll reads.
func (p *player) scribble(ahead int) {
	size := int(p.cq.entrySize)
	entry := p.cq.entries[(int(p.cq.consumer&p.cq.ring.mask)+ahead)*size%len(p.cq.entries):][:size]
	offsets := [...]int{p.next(size), size - 64 + 35, size - 64 + 59, size - 64 + 61, size - 1, size - 1}
	entry[offsets[p.next(len(offsets))]] ^= byte(p.next(256))
	p.corrupt = true
}

func (p *player) poll(int) { p.pollInto(p.next(10)) }

func (p *player) drain() {
	for !p.broken && p.pollInto(4) > 0 {
	}
}

func (p *player) pollInto(room int) int {
	guard := work.Completion{ID: 1 << 63}
	dst := slices.Repeat([]work.Completion{guard}, room+1)
	n, err := p.cq.Poll(dst[:room])
	if dst[room] != guard || be.Uint32(p.cq.words) != p.cq.consumer&0xffffff {
		p.t.Fatalf("behind dst is %+v; the record is %x after %#x entries", dst[room], p.cq.words, p.cq.consumer)
	}
	for _, c := range dst[:n] {
		if owner, pending := p.pending[c.ID]; !pending || owner != nil && owner.Number() != c.QPN {
			p.t.Fatalf("polled %+v, which is not pending there", c)
		}
		if delete(p.pending, c.ID); p.corrupt {
			p.note("completion from a corrupt ring")
		} else if len(p.due) == 0 || p.due[0] != c.ID {
			p.t.Fatalf("polled %+v, want the first of %v", c, p.due)
		} else {
			p.due = p.due[1:]
		}
	}
	if !p.corrupt && n < room && len(p.due) > 0 {
		p.t.Fatalf("polled %d with room for %d (%v), and %v wait", n, room, err, p.due)
	}
	p.checkError(err)
	return n
}

func (p *player) checkError(err error) {
	if err == nil {
		return
	}
	if p.broken = true; !p.corrupt || !errors.Is(err, provider.ErrBroken) {
		p.t.Fatalf("corrupt: %v; got %v", p.corrupt, err)
	}
	for _, cause := range []string{"matches no queue pair", "unknown kind", "no mark of the resize", "while it was being shrunk"} {
		if strings.Contains(err.Error(), cause) {
			p.note(cause)
			return
		}
	}
	switch e := p.cq.ring.at(p.cq.consumer); {
	case e.kind() >= kindSendError:
		p.note("no request: error")
	case e.kind() == kindSent:
		p.note("no request: send")
	case e.qpn.Host()&numberMask == p.qps[sharing].Number():
		p.note("no request: shared receive")
	default:
		p.note("no request: receive")
	}
}

func (p *player) resize(i int) {
	p.onResize = func(driver abi.MLX5ResizeCQ, in abi.ResizeCQ) error {
		if p.next(2) == 0 {
			p.completeSend(i)
			p.completeRecv(i)
		}
		if p.next(8) == 0 {
			p.corrupt = true
		} else {
			p.cq.push(nil, kindResized, 0)
		}
		if p.cq.producer-p.cq.consumer > in.CQE+1 {
			p.corrupt = true // a device refuses to shrink below what it holds
		}
		p.cq.entries = p.at(driver.BufAddr, (in.CQE+1)*uint32(driver.CQESize))
		return nil
	}
	before := p.cq.Size()
	switch err := p.cq.Resize(1 << p.next(5)); {
	case errors.Is(err, fault.ErrInvalid):
	case err != nil || p.cq.Size() == before:
		p.checkError(err)
	case p.corrupt:
		p.note("resize of a corrupt ring")
	default:
		p.note("resize")
	}
}

// clean resets or replaces a queue pair. Package uverbs empties the ring first,
// so an entry that is left is one that the device wrote too late.
func (p *player) clean(i int) {
	q, late, replace := &p.qps[i], p.next(4) == 0, p.next(2) == 0
	if !late {
		p.drain()
	} else if p.cq.waiting() > 0 {
		p.corrupt = true
		p.note(map[bool]string{false: "reset over entries", true: "close over entries"}[replace])
	}
	for id, owner := range p.pending {
		if owner == q.testQP {
			delete(p.pending, id)
		}
	}
	if replace {
		p.close(q.testQP)
		p.open(i)
	} else {
		q.Reset()
		q.sends, q.recvs = nil, nil
	}
}

// checkLedgers sees that no count has run backwards, and that each WQE of the SRQ is pending or else once in its list.
func (p *player) checkLedgers() {
	for i, q := range p.qps {
		if q.Sends().Pending() > scriptDepth || q.Recvs().Pending() > scriptDepth {
			p.t.Fatalf("QP %d has %d sends and %d receives pending", i, q.Sends().Pending(), q.Recvs().Pending())
		}
	}
	s := p.srq
	number, seen := s.ledger.Tag(s.ledger.Posted), map[uint32]bool{}
	for seq := s.ledger.Posted; seq != s.ledger.Retired+s.ring.mask+1; seq++ {
		if number != s.ledger.Tag(seq) || s.ledger.Find(number) != nil || seen[number] {
			p.t.Fatalf("the SRQ's list is wrong at WQE %d", number)
		}
		seen[number], number = true, uint32(be.Uint16(s.wqes[number*32+2:]))
	}
	for number := range s.ring.mask + 1 {
		if !seen[number] && s.ledger.Find(number) == nil {
			p.t.Fatalf("the SRQ's WQE %d is neither free nor pending", number)
		}
	}
}
