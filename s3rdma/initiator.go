package s3rdma

import (
	"context"
	"errors"
	"time"

	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

const (
	// pieceSize is the most that one request moves.
	pieceSize = 256 << 10
	// batchSize is how many requests share a doorbell and a completion. One batch is posted while another runs.
	batchSize = 16
	depth     = 2 * batchSize
	// window is how many of the pool's buffers one transfer holds.
	window = 4

	recoveryTime = 5 * time.Second
)

// An initiator is a DC queue pair with its CQ. It serves one transfer at a time, because a failed request flushes all
// those behind it.
type initiator struct {
	qp          *uverbs.QP
	cq          *uverbs.CQ
	requests    [batchSize]work.Send
	elements    [batchSize]work.SGE
	completions [window]work.Completion
}

// takeInitiator returns an idle initiator, or makes one. The caller has a turn.
func (s *Server) takeInitiator() (*initiator, error) {
	s.mu.Lock()
	if last := len(s.idle) - 1; last >= 0 && !s.closed {
		in := s.idle[last]
		s.idle = s.idle[:last]
		s.mu.Unlock()
		return in, nil
	}
	s.mu.Unlock()

	cq, err := s.adapter.pd.Device().NewCQ(uverbs.CQConfig{Size: depth})
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	s.cqs[cq] = struct{}{} // if Close has passed, the PD refuses the queue pair
	s.mu.Unlock()
	in := &initiator{cq: cq}
	for i := range in.requests {
		in.requests[i].Local = in.elements[i : i+1]
	}
	in.qp, err = s.adapter.pd.NewQP(uverbs.QPConfig{
		Transport: uverbs.DCI, SendCQ: cq, SendDepth: depth, MaxSendSGE: 1, MaxInline: -1,
		Port: s.config.Port, Source: s.config.Source, PlainDoorbell: true,
	})
	if err == nil {
		err = in.qp.ActivateWith(s.config.connectConfig())
	}
	if err != nil {
		return nil, errors.Join(err, s.destroy(in))
	}
	return in, nil
}

// returnInitiator makes an initiator idle. clean says that all its requests have succeeded. Once it returns, the device
// no longer uses the memory of those requests.
func (s *Server) returnInitiator(in *initiator, clean bool) {
	if !clean && in.recover() != nil {
		_ = s.destroy(in) // the transfer has its own error to report
		return
	}
	s.mu.Lock()
	s.idle = append(s.idle, in)
	s.mu.Unlock()
}

func (in *initiator) recover() error {
	ctx, cancel := context.WithTimeout(context.Background(), recoveryTime)
	defer cancel()
	err := in.qp.Recover(ctx)
	for flushed := 1; flushed > 0 && err == nil; {
		flushed, err = in.cq.Poll(in.completions[:])
	}
	return err
}

// destroy closes the CQ, and with it the queue pair.
func (s *Server) destroy(in *initiator) error {
	err := in.cq.Close()
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.cqs, in.cq)
	return err
}
