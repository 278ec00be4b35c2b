package pairtest

import (
	"slices"
	"time"

	"github.com/pureverbs/pureverbs/work"
)

const (
	// burstTime is how long a measurement runs between two steps.
	burstTime = 40 * time.Millisecond
	// maxRoundTrips bounds the samples of latency that are kept.
	maxRoundTrips = 1 << 20
	streamDepth   = 64
	// The immediate of the last message of a burst.
	lastOfBurst = 1
)

// latency times round trips of an 8-byte send.
func (r *rail) latency(s *stage) error {
	l, err := r.openLane(s, laneConfig{transport: r.reliable, depth: shallowDepth, area: wordSize})
	if err != nil {
		return err
	}
	p := &pingPong{lane: l, buffer: l.receiveOf(wordSize)}
	for range 2 { // one receive is always posted while the other is being replaced
		if _, err := l.postRecv(p.buffer); err != nil {
			return err
		}
	}
	if err := s.sync(); err != nil {
		return err
	}
	if !r.leads {
		return s.repeat(p.echo)
	}
	if err := s.repeat(p.time); err != nil {
		return err
	}
	slices.Sort(p.trips)
	r.result.Latency, r.result.TailLatency = p.trips[len(p.trips)/2]/2, p.trips[len(p.trips)*99/100]/2
	return nil
}

func (l *lane) receiveOf(size int) work.Recv {
	return work.Recv{Local: []work.SGE{l.mr.Slice(l.area, l.area+size)}}
}

type pingPong struct {
	*lane
	inFlight int
	arrived  bool   // a message waits to be taken
	imm      uint32 // of that message
	buffer   work.Recv
	trips    []time.Duration
	room     [4]work.Completion
	payload  [wordSize]byte
}

func (p *pingPong) time() error {
	for start, imm := time.Now(), uint32(0); imm != lastOfBurst; {
		sent := time.Now()
		if sent.Sub(start) >= burstTime {
			imm = lastOfBurst
		}
		if err := p.send(imm); err != nil {
			return err
		}
		if _, err := p.receive(); err != nil {
			return err
		}
		if len(p.trips) < maxRoundTrips {
			p.trips = append(p.trips, time.Since(sent))
		}
	}
	return p.pollUntil(func() bool { return p.inFlight == 0 })
}

func (p *pingPong) echo() (err error) {
	for imm := uint32(0); imm != lastOfBurst; {
		if imm, err = p.receive(); err != nil {
			return err
		}
		if err := p.send(imm); err != nil {
			return err
		}
	}
	return p.pollUntil(func() bool { return p.inFlight == 0 })
}

func (p *pingPong) send(imm uint32) error {
	if err := p.pollUntil(func() bool { return p.inFlight < p.depth }); err != nil {
		return err
	}
	p.inFlight++
	_, err := p.qp.PostSend(work.Send{Op: work.OpSendImm, Imm: imm, Inline: p.payload[:], Dest: p.dest})
	return err
}

func (p *pingPong) receive() (imm uint32, err error) {
	if err := p.pollUntil(func() bool { return p.arrived }); err != nil {
		return 0, err
	}
	p.arrived = false
	_, err = p.postRecv(p.buffer)
	return p.imm, err
}

func (p *pingPong) pollUntil(done func() bool) error {
	for !done() {
		completions, err := p.wait(p.stage.ctx, p.room[:])
		if err != nil {
			return err
		}
		for i := range completions {
			if c := &completions[i]; c.Op.IsRecv() {
				p.arrived, p.imm = true, c.Imm
			} else {
				p.inFlight--
			}
		}
	}
	return nil
}

// bandwidth measures each direction alone, and keeps its best burst. It uses writes, or what the device has in their place.
func (r *rail) bandwidth(s *stage) error {
	op := work.OpSend
	if r.supports(r.reliable, work.OpWrite) {
		op = work.OpWrite
	} else if r.supports(r.reliable, work.OpRead) {
		op = work.OpRead
	}
	var best float64 // of the requests that this host posts
	for _, posts := range []bool{r.leads, !r.leads} {
		l, err := r.openLane(s, laneConfig{transport: r.reliable, depth: streamDepth, area: 4 * largeSize, relaxed: true})
		if err != nil {
			return err
		}
		size := int(min(l.limits[op].Bytes, largeSize))
		step := func() error { return nil } // the target of a one-sided request has nothing to do
		if posts {
			step = func() error {
				gbps, err := l.stream(request{op: op, size: size})
				best = max(best, gbps)
				return err
			}
		} else if op == work.OpSend {
			step = func() error { return l.drain(size) }
			if _, err := l.postRecv(slices.Repeat([]work.Recv{l.receiveOf(size)}, l.depth)...); err != nil {
				return err
			}
		}
		if err := inTurn(s.sync, func() error { return s.repeat(step) }); err != nil {
			return err
		}
	}
	theirs, err := swap(s, best)
	r.result.GbpsOut, r.result.GbpsIn = best, theirs
	if op == work.OpRead {
		r.result.GbpsOut, r.result.GbpsIn = theirs, best
	}
	return err
}

// stream repeats a request for one burst. It starts with one in flight and allows one
// more after each completion, so that a slow rail is not given more than it can carry in time.
func (l *lane) stream(r request) (gbps float64, err error) {
	var sends []work.Send
	for at := 0; at+r.size <= l.area; at += largeSize {
		sends = append(sends, l.encode(r, at))
	}
	room := make([]work.Completion, l.depth)
	start, posted, completed := time.Now(), 0, 0
	for {
		if posted == 0 || time.Since(start) < burstTime {
			for ; posted-completed < min(completed+1, l.depth); posted++ {
				if _, err := l.qp.PostSend(sends[posted%len(sends)]); err != nil {
					return 0, err
				}
			}
		}
		if completed == posted {
			break
		}
		done, err := l.wait(l.stage.ctx, room)
		if err != nil {
			return 0, err
		}
		completed += len(done)
	}
	gbps = float64(completed) * float64(r.size) * 8 / float64(time.Since(start).Nanoseconds())
	if r.isSend() {
		err = l.do(work.Send{Op: work.OpSendImm, Imm: lastOfBurst, Dest: l.dest})
	}
	return gbps, err
}

// drain receives one burst of sends.
func (l *lane) drain(size int) error {
	room, buffer := make([]work.Completion, l.depth), l.receiveOf(size)
	for ended := false; !ended; {
		done, err := l.wait(l.stage.ctx, room)
		if err != nil {
			return err
		}
		for i := range done {
			ended = ended || done[i].HasImm
			if _, err := l.postRecv(buffer); err != nil {
				return err
			}
		}
	}
	return nil
}
