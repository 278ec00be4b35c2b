package uverbs

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
)

// kind orders the objects so that each comes before those that it may depend on.
type kind uint8

const (
	kindQP kind = iota
	kindMW
	kindAH
	kindSRQ
	kindMR
	kindPD
	kindCQ
	kindDevice
)

// A node is an object's place in the graph of what depends on what. The graph keeps every open object reachable,
// and ensures that no handle is used after it is destroyed.
type node struct {
	device *Device
	kind   kind
	name   string // as errors call the object

	stop    func()       // if not nil, runs first on close: it turns away posters, pollers and waiters
	release func() error // runs last on close, when nothing uses the object
	stash   func() error // of a CQ: it moves all completions out of the ring

	closing sync.Once
	users   sync.WaitGroup
	parents []*node

	mu       sync.Mutex
	closed   bool
	children map[*node]struct{}
}

// wrap names the operation and the object in a failure.
func (n *node) wrap(op string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %s: %w", n.name, op, explain(n.device.Name(), err))
}

// enter keeps the object open until leave.
func (n *node) enter() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed {
		return ErrClosed
	}
	if err := n.device.lostErr(); err != nil {
		return err
	}
	n.users.Add(1)
	return nil
}

func (n *node) leave() { n.users.Done() }

// do runs an operation while the object is open.
func (n *node) do(op string, run func() error) error {
	if err := n.enter(); err != nil {
		return n.wrap(op, err)
	}
	defer n.leave()
	return n.wrap(op, run())
}

// create runs build while n and the other parents are open. If build succeeds, child then depends on all of them.
func (n *node) create(op string, child *node, others []*node, build func() error) error {
	return n.do(op, func() error {
		for _, other := range others {
			if err := other.enter(); err != nil {
				return fmt.Errorf("%s: %w", other.name, err)
			}
			defer other.leave() // all stay entered until the child is linked
		}
		child.device = n.device
		if err := n.device.checkRoom(child.kind); err != nil {
			return err
		}
		if err := build(); err != nil {
			return err
		}
		n.device.objects[child.kind].Add(1)
		child.parents = append([]*node{n}, others...)
		for _, parent := range child.parents {
			parent.mu.Lock()
			if parent.children == nil {
				parent.children = map[*node]struct{}{}
			}
			parent.children[child] = struct{}{}
			parent.mu.Unlock()
		}
		return nil
	})
}

// close closes the children and then the object. A second caller waits for the first and returns nil.
func (n *node) close() error {
	var errs []error
	n.closing.Do(func() {
		n.mu.Lock()
		n.closed = true
		n.mu.Unlock()
		if n.stop != nil {
			n.stop()
		}
		n.users.Wait()

		n.mu.Lock()
		children := slices.SortedFunc(maps.Keys(n.children), func(a, b *node) int { return cmp.Compare(a.kind, b.kind) })
		n.mu.Unlock()
		for _, child := range children {
			errs = append(errs, child.close())
		}
		// A lost device has destroyed its objects, or will when it is closed.
		if err := n.wrap("close", n.release()); !errors.Is(err, ErrDeviceLost) && n.device.lostErr() == nil {
			errs = append(errs, err)
		}
		n.device.objects[n.kind].Add(-1)
		for _, parent := range n.parents {
			parent.mu.Lock()
			delete(parent.children, n)
			parent.mu.Unlock()
		}
	})
	return errors.Join(errs...)
}
