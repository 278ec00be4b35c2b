package s3rdma

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/pureverbs/pureverbs/internal/engine/bufpool"
	"github.com/pureverbs/pureverbs/uverbs"
)

// A Server reads and writes the buffers that clients name in their tokens. It is safe for concurrent use.
type Server struct {
	config   Config
	adapter  adapter
	ethernet bool // whether its port is RoCE
	buffers  *bufpool.Pool
	turns    semaphore // one for each initiator that may exist
	closing  chan struct{}
	meter    meter

	mu     sync.Mutex
	closed bool
	hosts  map[address]*host
	idle   []*initiator
	cqs    map[*uverbs.CQ]struct{} // of all initiators
}

const defaultBufferBytes, mostBufferBytes = 4 << 20, 64 << 20

// NewServer returns a server. On a host without the DC transport it still succeeds: the server then declines every
// token, and Fallback says why.
func NewServer(config Config) (*Server, error) {
	s := &Server{config: config, closing: make(chan struct{}), hosts: map[address]*host{}, cqs: map[*uverbs.CQ]struct{}{}}
	if err := s.open(); err != nil {
		return nil, fmt.Errorf("s3rdma: create a server: %w", err)
	}
	return s, nil
}

func (s *Server) open() (err error) {
	if err := s.config.complete(); err != nil {
		return err
	}
	s.adapter, err = openAdapter(s.config.Device)
	if err != nil || s.adapter.fallback != nil {
		return err
	}
	s.turns = make(semaphore, s.config.MaxTransfers)
	budget := s.config.BufferBytes
	s.buffers = bufpool.New(s.adapter.pd, nil, bufpool.Config{
		Largest: pieceSize, Budget: max(cmp.Or(budget, defaultBufferBytes), pieceSize), MaxBudget: cmp.Or(budget, mostBufferBytes),
	})
	// The first initiator shows now whether the device takes the settings.
	first, err := s.takeInitiator()
	if err != nil {
		return errors.Join(err, s.Close())
	}
	s.idle, s.ethernet = append(s.idle, first), first.qp.Endpoint().LID == 0
	return nil
}

// Fallback returns nil if the server can use RDMA, and otherwise why not.
func (s *Server) Fallback() error { return s.adapter.fallback }

// PD returns the server's protection domain, or nil if it cannot use RDMA. Memory that is registered in it moves
// without a copy: when a handler or a Writer writes it, also through http.ServeContent with a bytes.Reader, and when a
// PUT's body or a Reader is read into it, for which it needs uverbs.LocalWrite.
func (s *Server) PD() *uverbs.PD { return s.adapter.pd }

// Close fails the transfers in progress, and closes the PD. Handler declines every token from then on.
func (s *Server) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return nil
	}
	s.closed = true
	close(s.closing)
	err := s.adapter.close(slices.Collect(maps.Keys(s.cqs))...)
	if s.buffers != nil {
		err = errors.Join(err, s.buffers.Close())
	}
	return err
}
