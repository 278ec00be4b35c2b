package perftest

import (
	"cmp"
	"math"

	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// A lane is a queue pair with its buffers, and its requests for the present round.
type lane struct {
	qp            *uverbs.QP
	receiver      receiver
	local, remote Address
	route         *uverbs.AH // if each request names its peer
	outbox, inbox int        // offsets in the session's memory

	traffic
}

// A receiver is a queue pair, or the SRQ of a DC target.
type receiver interface {
	PostRecv(reqs ...work.Recv) (int, error)
}

// traffic is the part of a lane that each round starts afresh. Its requests are
// built once and posted over and over. Their ID is the index of the lane.
type traffic struct {
	quota      uint64 // messages in each direction
	moderation uint64 // requests for each completion

	list              []work.Send
	out               cursor
	outBytes          []byte
	outAddr           uint64
	posted, completed uint64
	unsignaled        uint64 // requests since the last signalled one

	receive         [1]work.Recv
	in              cursor
	inAddr          uint64
	offered, filled uint64 // receives posted and completed
}

// A cursor steps small messages through a page, so that they do not all hit one
// cache line. With no stride it stays where it is.
type cursor struct{ at, stride, last int }

func (c *cursor) advance() {
	c.at += c.stride
	if c.at > c.last {
		c.at = 0
	}
}

func (s *session) cursorFor(size int) cursor {
	if s.Test.Latency || size > s.cycle/2 {
		return cursor{}
	}
	stride := roundUp(size, s.cacheLine)
	return cursor{stride: stride, last: s.cycle - stride}
}

func (o *Options) operation() work.Op {
	if o.CompareSwap {
		return work.OpCompareSwap
	}
	return map[Verb]work.Op{Send: work.OpSend, Write: work.OpWrite, Read: work.OpRead, Atomic: work.OpFetchAdd}[o.Test.Verb]
}

// load builds every lane's requests for messages of one size, and posts its receives.
func (s *session) load(size int) error {
	for i := range s.lanes {
		l := &s.lanes[i]
		l.traffic = traffic{quota: cmp.Or(uint64(s.Iterations), math.MaxUint64), moderation: uint64(s.CQMod)}
		if s.sends {
			s.loadSends(l, uint64(i), size)
		}
		if s.receives {
			if err := s.loadReceives(l, uint64(i), size); err != nil {
				return err
			}
		}
	}
	return nil
}

// dest is for after the second swap of addresses: in the first, a DC target of perftest has no number yet.
func (s *session) dest(l *lane) work.Dest {
	switch {
	case l.route == nil:
		return work.Dest{}
	case s.Transport == uverbs.DCI:
		return l.route.DCDest(l.remote.QPN, dcKey)
	}
	return l.route.Dest(l.remote.QPN, uverbs.DefaultQKey)
}

func (s *session) loadSends(l *lane, id uint64, size int) {
	first := s.memory.Slice(l.outbox, l.outbox+size)
	l.out, l.outAddr, l.outBytes = s.cursorFor(size), first.Addr, s.memory.Bytes()[l.outbox:][:s.span]
	l.list = make([]work.Send, s.PostList)
	for i := range l.list {
		r := &l.list[i]
		*r = work.Send{ID: id, Op: s.operation(), Dest: s.dest(l)}
		if r.Op == work.OpFetchAdd {
			r.Add = 1
		}
		if s.Test.Verb != Send {
			r.Remote = work.Remote{Len: uint64(size), Key: l.remote.RKey}
		}
		if size <= s.Inline {
			r.Inline = l.outBytes[:size]
		} else {
			r.Local = []work.SGE{first}
		}
		if (i+1)%s.CQMod != 0 {
			r.Flags = work.Unsignaled
		}
		l.aim(r)
	}
}

func (s *session) loadReceives(l *lane, id uint64, size int) error {
	first := s.memory.Slice(l.inbox-s.connection().header, l.inbox+size)
	l.in, l.inAddr = s.cursorFor(size), first.Addr
	l.receive[0] = work.Recv{ID: id, Local: []work.SGE{first}}
	for range s.RxDepth {
		if err := l.offer(); err != nil {
			return err
		}
	}
	return nil
}

// aim points r at the next place in both ends' buffers.
func (l *lane) aim(r *work.Send) {
	at := l.out.at
	r.Remote.Addr = l.remote.VAddr + uint64(at)
	if len(r.Local) > 0 {
		r.Local[0].Addr = l.outAddr + uint64(at)
	} else {
		r.Inline = l.outBytes[at:][:len(r.Inline)]
	}
	l.out.advance()
}

// post posts the list once. A longer list has its flags and addresses for good.
func (l *lane) post() error {
	if len(l.list) > 1 {
		l.posted += uint64(len(l.list))
		_, err := l.qp.PostSend(l.list...)
		return err
	}
	r := &l.list[0]
	l.posted++
	l.unsignaled++
	r.Flags = work.Unsignaled
	if l.unsignaled == l.moderation || l.posted == l.quota {
		r.Flags, l.unsignaled = 0, 0
	}
	_, err := l.qp.PostSend(l.list...)
	if l.out.stride != 0 {
		l.aim(r)
	}
	return err
}

// retire notes a send completion, and returns the number of requests that it stands for.
func (l *lane) retire() uint64 {
	n := min(l.moderation, l.posted-l.completed)
	l.completed += n
	return n
}

// offer posts a receive, unless the round needs no more.
func (l *lane) offer() error {
	if l.offered == l.quota {
		return nil
	}
	l.offered++
	l.receive[0].Local[0].Addr = l.inAddr + uint64(l.in.at)
	l.in.advance()
	_, err := l.receiver.PostRecv(l.receive[:]...)
	return err
}

// failure explains a completion that did not succeed.
func (l *lane) failure(c *work.Completion) error {
	if c.Status == work.StatusFlushed {
		return cmp.Or(l.qp.Err(), c.Err())
	}
	return c.Err()
}
