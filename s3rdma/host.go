package s3rdma

import (
	"context"
	"fmt"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/pureverbs/pureverbs/uverbs"
)

// keptHosts bounds the address handles that outlast their transfers.
const keptHosts = 4096

// An address identifies the port of a client's host.
type address struct {
	gid netip.Addr
	lid uint16
}

func (a address) String() string {
	if a.lid != 0 {
		return fmt.Sprint("LID ", a.lid)
	}
	return a.gid.String()
}

// addressOf ignores the LID on RoCE. Otherwise one host could pass for many by varying it.
func (s *Server) addressOf(token *Token) address {
	if s.ethernet {
		return address{gid: token.GID}
	}
	return address{token.GID, token.LID}
}

// A host is what the transfers to one address share.
type host struct {
	address
	turns     semaphore // fewer than the server's, so that a dead host leaves initiators to the others
	resolving semaphore // one turn, for whoever makes the handle
	handle    atomic.Pointer[uverbs.AH]

	// The server's lock guards these.
	users   int
	suspect bool // a transfer has failed, perhaps because the address has moved to another adapter
}

func (s *Server) enterHost(at address) (*host, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return nil, uverbs.ErrClosed
	}
	h := s.hosts[at]
	if h == nil {
		h = &host{address: at, turns: make(semaphore, max(s.config.MaxTransfers/2, 1)), resolving: make(semaphore, 1)}
		s.hosts[at] = h
	}
	h.users++
	return h, nil
}

func (s *Server) leaveHost(h *host, failed bool) {
	s.mu.Lock()
	h.users--
	h.suspect = h.suspect || failed
	forget := h.users == 0 && (h.suspect || len(s.hosts) > keptHosts)
	if forget {
		delete(s.hosts, h.address)
	}
	s.mu.Unlock()
	if handle := h.handle.Load(); forget && handle != nil {
		_ = handle.Close() // what is left ends with the PD
	}
}

// resolve returns the host's address handle, and creates it if need be. That can take a second, so the caller must not
// hold an initiator yet.
func (s *Server) resolve(ctx context.Context, h *host) (*uverbs.AH, error) {
	if handle := h.handle.Load(); handle != nil {
		return handle, nil
	}
	if err := s.acquire(ctx, h.resolving); err != nil {
		return nil, err
	}
	defer h.resolving.release()
	if handle := h.handle.Load(); handle != nil {
		return handle, nil
	}
	handle, err := s.adapter.pd.NewAH(uverbs.Endpoint{GID: h.gid, LID: h.lid}, uverbs.AHConfig{Port: s.config.Port, Source: s.config.Source, Path: s.config.Path})
	h.handle.Store(handle)
	return handle, err
}

// A semaphore holds an element for each turn that is taken.
type semaphore chan struct{}

func (turns semaphore) release() { <-turns }

func (s *Server) acquire(ctx context.Context, turns semaphore) error {
	select {
	case turns <- struct{}{}:
		return nil
	default:
	}
	defer s.countStall(time.Now())
	timer := time.NewTimer(s.config.Timeout)
	defer timer.Stop()
	select {
	case turns <- struct{}{}:
		return nil
	case <-timer.C:
		return fmt.Errorf("%w: the transfer has waited %v for its turn; raise MaxTransfers or Timeout", uverbs.ErrQueueFull, s.config.Timeout)
	case <-s.closing:
		return uverbs.ErrClosed
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (s *Server) countStall(since time.Time) {
	s.meter.add(stalledNanoseconds, uint64(time.Since(since)))
}
