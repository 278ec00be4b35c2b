package tally

import "sync"

// Counts is a pointer to a snapshot S of counters, to which another can be added.
type Counts[S any] interface {
	*S
	Add(more S)
}

// A Source is an object that has counters.
type Source[S any] interface {
	Snapshot() S
}

// A Sum adds up the counters of a changing set of objects. It keeps the last counts of those
// that have left, so that its totals never fall. The zero value is ready for concurrent use.
type Sum[S any, P Counts[S]] struct {
	mu      sync.Mutex
	members map[Source[S]]struct{}
	left    S
}

// Join makes the counters of an object part of the sum.
func (s *Sum[S, P]) Join(member Source[S]) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.members == nil {
		s.members = map[Source[S]]struct{}{}
	}
	s.members[member] = struct{}{}
}

// Leave keeps the present counts of a member, and forgets the member. Only the first call counts.
func (s *Sum[S, P]) Leave(member Source[S]) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, joined := s.members[member]; joined {
		delete(s.members, member)
		P(&s.left).Add(member.Snapshot())
	}
}

// Total returns the sum over all members, past and present.
func (s *Sum[S, P]) Total() (total S) {
	s.mu.Lock()
	defer s.mu.Unlock()
	P(&total).Add(s.left)
	for member := range s.members {
		P(&total).Add(member.Snapshot())
	}
	return total
}
