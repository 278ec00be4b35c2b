package socket

import (
	"context"

	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/work"
)

// A Buffer is registered memory from a Sender's pool, for one message.
type Buffer struct {
	// Data is the message. It starts empty, with a capacity of Config.BufferSize. Append to it, or reslice it.
	Data []byte

	sender *Sender
	memory []byte
	sge    work.SGE // over RDMA
	out    bool     // whether the program has it; guarded by the sender's lock
}

// Buffer takes a buffer from the pool, and waits for one if necessary. Pass the buffer to SendBuffer, or call its Release.
func (s *Sender) Buffer(ctx context.Context) (*Buffer, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(s.free) == 0 && s.err == nil {
		if err := s.freed.Wait(ctx, s.set, &s.mu); err != nil {
			return nil, err
		}
	}
	return s.takeBuffer()
}

// TryBuffer is like Buffer, but returns ErrNoRoom instead of waiting.
func (s *Sender) TryBuffer() (*Buffer, error) {
	s.set.Poll()
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.takeBuffer()
}

func (s *Sender) takeBuffer() (*Buffer, error) {
	last := len(s.free) - 1
	if s.err != nil {
		return nil, s.opError("send", s.err)
	}
	if last < 0 {
		return nil, ErrNoRoom
	}
	b := s.free[last]
	if b.memory == nil { // over TCP, memory needs no registration, so it is allocated on first use
		b.memory = make([]byte, s.config.BufferSize)
	}
	s.free, b.out, b.Data = s.free[:last], true, b.memory[:0]
	return b, nil
}

// Release puts a buffer back into the pool without sending it. After SendBuffer, neither b nor its Data may be used.
func (b *Buffer) Release() {
	s := b.sender
	s.mu.Lock()
	defer s.mu.Unlock()
	if b.out {
		s.putBuffer(b)
	}
}

func (s *Sender) putBuffer(b *Buffer) {
	s.free, b.out = append(s.free, b), false
	s.freed.Signal()
}

// SendBuffer sends b.Data as one message. It never waits, and never returns ErrNoRoom. The buffer returns to the pool once
// the message was sent or has failed. Later sends, Flush and Close report such a failure. If SendBuffer's error matches
// uverbs.ErrInvalid, the caller still owns the buffer.
func (s *Sender) SendBuffer(b *Buffer) error {
	if err := s.admitBuffer(b); err != nil {
		return s.meter.failed(s.opError("send", err))
	}
	size := len(b.Data)
	moved := size > 0 && &b.Data[0] != &b.memory[0]
	if moved {
		copy(b.memory, b.Data) // the program has replaced Data, or cut off its start
	}
	var err error
	if s.rdma != nil {
		err = s.rdma.sendBuffer(b, size)
	} else {
		err = s.tcp.sendBuffer(b, size)
	}
	if err != nil {
		s.bufferDone(b, err)
		return s.opError("send", err)
	}
	s.meter.sent.count(int64(size), size > session.MaxInline && s.rdma != nil && !moved)
	return nil
}

func (s *Sender) admitBuffer(b *Buffer) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if b == nil || b.sender != s || !b.out {
		return fault.Invalid("the buffer is not one that this Sender has handed out; take a new one for each message")
	}
	if len(b.Data) > len(b.memory) {
		return fault.Exceeded("BufferSize", len(b.Data), len(b.memory), "the message has %d bytes, but Config.BufferSize is %d", len(b.Data), len(b.memory))
	}
	if err := checkSize(int64(len(b.Data)), s.peer.limit, "BufferSize"); err != nil {
		return err
	}
	if s.err != nil {
		s.putBuffer(b)
		return s.err
	}
	b.out = false
	s.pending++
	return nil
}

// bufferDone is called by a transport when it has finished with a buffer.
func (s *Sender) bufferDone(b *Buffer, err error) {
	if err != nil {
		s.meter.errors.Add(err)
	}
	s.mu.Lock()
	s.settle(err)
	s.putBuffer(b)
	s.mu.Unlock()
}
