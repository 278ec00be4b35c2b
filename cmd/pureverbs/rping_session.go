package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/pureverbs/pureverbs/cm"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// Every message is a buffer's address, key and size, big-endian. The server's are only a go-ahead.
const rpingMessageSize = 16

func appendRpingMessage(b []byte, buffer work.Remote) []byte {
	b = binary.BigEndian.AppendUint64(b, buffer.Addr)
	b = binary.BigEndian.AppendUint32(b, buffer.Key)
	return binary.BigEndian.AppendUint32(b, uint32(buffer.Len))
}

func parseRpingMessage(b []byte) (work.Remote, error) {
	if len(b) != rpingMessageSize {
		return work.Remote{}, fmt.Errorf("the peer sent a message of %d bytes, and rping's have %d; is it another program?", len(b), rpingMessageSize)
	}
	return work.Remote{Addr: binary.BigEndian.Uint64(b), Key: binary.BigEndian.Uint32(b[8:]), Len: uint64(binary.BigEndian.Uint32(b[12:]))}, nil
}

// fillPing writes the text of ping number n, which ends with a NUL.
func fillPing(p []byte, n int) {
	const first, letters = 'A', 'z' - 'A' + 1
	rest := p[copy(p, fmt.Sprintf("rdma-ping-%d: ", n)):]
	for i := range rest {
		rest[i] = byte(first + (n+i)%letters)
	}
	p[len(p)-1] = 0
}

// An rpingSession is one connection. It has one request in flight at a time, and one receive.
type rpingSession struct {
	*rping
	pd    *uverbs.PD
	cq    *uverbs.CQ
	qp    *uverbs.QP
	inbox *uverbs.MR

	sending, received bool
	receivedLen       uint32
}

// converse makes a queue pair, has establish connect it, runs talk, and closes conn.
func (r *rping) converse(ctx context.Context, conn *cm.Conn,
	establish func(context.Context, *uverbs.QP, cm.Params) error, talk func(*rpingSession, context.Context) error,
) (err error) {
	device := r.config.Device
	if device == nil {
		if device, err = uverbs.Open(conn.DeviceName()); err != nil {
			return errors.Join(err, conn.Close())
		}
		defer device.Close()
	}
	s := &rpingSession{rping: r}
	defer s.close()
	defer conn.Close()
	if err := s.open(device); err != nil {
		return err
	}
	if err := establish(ctx, s.qp, cm.Params{QP: uverbs.ConnectConfig{MaxReads: 1}}); err != nil {
		return err
	}
	r.trace("connected %v to %v on %s, QP %d", conn.LocalAddr(), conn.RemoteAddr(), device.Name(), s.qp.Number())

	// A request that is posted after the end may never complete.
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() {
		<-conn.Done()
		cancel()
	}()
	err = talk(s, ctx)
	switch ended := conn.Err(); {
	case err == nil:
		return conn.Disconnect()
	case errors.Is(err, work.StatusRetryExceeded):
		return fmt.Errorf("the peer at %v went away: its device does not answer, so its host has died or the network is cut (%w)",
			conn.RemoteAddr(), work.StatusRetryExceeded)
	case ended == nil || !errors.Is(err, context.Canceled) && !errors.Is(err, work.StatusFlushed):
		return err
	case r.server && errors.Is(ended, cm.ErrDisconnected): // the only way in which a client says that it is done
		r.trace("%v", ended)
		return nil
	default:
		return ended
	}
}

func (s *rpingSession) open(device *uverbs.Device) (err error) {
	if s.pd, err = device.NewPD(); err != nil {
		return err
	}
	if s.cq, err = device.NewCQ(uverbs.CQConfig{Size: 2}); err != nil {
		return err
	}
	if s.qp, err = s.pd.NewQP(uverbs.QPConfig{SendCQ: s.cq, SendDepth: 1, RecvDepth: 1}); err != nil {
		return err
	}
	if s.inbox, err = s.pd.Alloc(rpingMessageSize, uverbs.LocalWrite); err != nil {
		return err
	}
	return s.postReceive()
}

func (s *rpingSession) close() {
	if s.cq != nil {
		defer s.cq.Close()
	}
	if s.pd != nil {
		defer s.pd.Close()
	}
}

func (s *rpingSession) postReceive() error {
	s.received = false
	_, err := s.qp.PostRecv(work.Recv{Local: []work.SGE{s.inbox.Slice(0, rpingMessageSize)}})
	return err
}

// poll takes one completion.
func (s *rpingSession) poll(ctx context.Context) error {
	var done [1]work.Completion
	if _, err := s.cq.Wait(ctx, done[:]); err != nil {
		return err
	}
	c := &done[0]
	if c.Op == work.OpRecv {
		s.received, s.receivedLen = true, c.Len
	} else {
		s.sending = false
	}
	return c.Err()
}

// do runs a request to its completion.
func (s *rpingSession) do(ctx context.Context, request work.Send) error {
	_, err := s.qp.PostSend(request)
	for s.sending = true; err == nil && s.sending; {
		err = s.poll(ctx)
	}
	return err
}

// pollOrProbe asks a silent peer's device for a sign of life, because a host that dies sends
// no notice. The probe is a write of no bytes, which needs no key and which no program sees.
func (s *rpingSession) pollOrProbe(ctx context.Context) error {
	limited, cancel := context.WithTimeout(ctx, rpingProbeAfter)
	defer cancel()
	if err := s.poll(limited); !errors.Is(err, context.DeadlineExceeded) || ctx.Err() != nil {
		return err
	}
	s.trace("probing the silent peer")
	return s.do(ctx, work.Send{Op: work.OpWrite})
}

func (s *rpingSession) receive(ctx context.Context) (work.Remote, error) {
	for !s.received {
		if err := s.pollOrProbe(ctx); err != nil {
			return work.Remote{}, err
		}
	}
	buffer, err := parseRpingMessage(s.inbox.Bytes()[:min(s.receivedLen, rpingMessageSize)])
	if err != nil {
		return buffer, err
	}
	return buffer, s.postReceive()
}

// exchange sends a message and returns the peer's next.
func (s *rpingSession) exchange(ctx context.Context, buffer work.Remote) (work.Remote, error) {
	if err := s.do(ctx, work.Send{Op: work.OpSend, Inline: appendRpingMessage(nil, buffer)}); err != nil {
		return work.Remote{}, err
	}
	return s.receive(ctx)
}

// ping is the client's side.
func (s *rpingSession) ping(ctx context.Context) error {
	source, err := s.pd.Alloc(s.size, uverbs.RemoteRead)
	if err != nil {
		return err
	}
	sink, err := s.pd.Alloc(s.size, uverbs.LocalWrite|uverbs.RemoteWrite)
	if err != nil {
		return err
	}
	for n := 0; s.count == 0 || n < s.count; n++ {
		if err := ctx.Err(); err != nil {
			return err
		}
		fillPing(source.Bytes(), n)
		for _, buffer := range [...]*uverbs.MR{source, sink} {
			s.trace("ping %d: offering %v", n, buffer.Remote())
			if _, err := s.exchange(ctx, buffer.Remote()); err != nil {
				return fmt.Errorf("ping %d: %w", n, err)
			}
		}
		if s.validate && !bytes.Equal(source.Bytes(), sink.Bytes()) {
			return fmt.Errorf("ping %d: data mismatch: the server wrote back other bytes than it was given", n)
		}
		if s.verbose {
			text, _, _ := bytes.Cut(sink.Bytes(), []byte{0})
			s.say(s.stdout, "ping data: %s", text)
		}
	}
	return nil
}

// echo is the server's side. It ends only with an error.
func (s *rpingSession) echo(ctx context.Context) error {
	buffer, err := s.pd.Alloc(s.size, uverbs.LocalWrite)
	if err != nil {
		return err
	}
	for source, err := s.receive(ctx); ; source, err = s.exchange(ctx, work.Remote{}) {
		if err == nil {
			err = s.echoOne(ctx, buffer, source)
		}
		if err != nil {
			return err
		}
	}
}

func (s *rpingSession) echoOne(ctx context.Context, buffer *uverbs.MR, source work.Remote) error {
	if source.Len == 0 || source.Len > uint64(s.size) {
		return fmt.Errorf("the client's ping has %d bytes, but this server takes 1 to %d; give both sides the same -S", source.Len, s.size)
	}
	s.trace("reading %v", source)
	if err := s.do(ctx, work.Send{Op: work.OpRead, Local: []work.SGE{buffer.Slice(0, int(source.Len))}, Remote: source}); err != nil {
		return err
	}
	text, _, _ := bytes.Cut(buffer.Bytes()[:source.Len], []byte{0})
	if s.verbose {
		s.say(s.stdout, "server ping data: %s", text)
	}
	sink, err := s.exchange(ctx, work.Remote{})
	if err != nil {
		return err
	}
	size := min(len(text)+1, int(source.Len)) // with the NUL, if there is one
	if uint64(size) > sink.Len {
		return fmt.Errorf("the client offers %d bytes for the answer to a ping of %d", sink.Len, size)
	}
	s.trace("writing %d bytes to %v", size, sink)
	return s.do(ctx, work.Send{Op: work.OpWrite, Local: []work.SGE{buffer.Slice(0, size)}, Remote: sink})
}
