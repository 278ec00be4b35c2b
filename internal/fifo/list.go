package fifo

// A List is a queue from which an item can also be removed out of turn. Unlike container/list, it
// links nodes that its user allocates, so they can be reused. The zero value is empty.
type List[T any] struct{ first, last *Node[T] }

// A Node is an item, which is in at most one List.
type Node[T any] struct {
	Value      T
	prev, next *Node[T]
}

// Next returns the node after n, or nil. n must be in a list.
func (n *Node[T]) Next() *Node[T] { return n.next }

// First returns the oldest node, or nil.
func (l *List[T]) First() *Node[T] { return l.first }

// IsEmpty reports whether the list has no nodes.
func (l *List[T]) IsEmpty() bool { return l.first == nil }

// PushBack makes n the last node.
func (l *List[T]) PushBack(n *Node[T]) {
	n.prev, n.next = l.last, nil
	if l.last != nil {
		l.last.next = n
	} else {
		l.first = n
	}
	l.last = n
}

// PushFront makes n the first node.
func (l *List[T]) PushFront(n *Node[T]) {
	n.prev, n.next = nil, l.first
	if l.first != nil {
		l.first.prev = n
	} else {
		l.last = n
	}
	l.first = n
}

// Remove takes out a node that is in the list.
func (l *List[T]) Remove(n *Node[T]) {
	if n.prev != nil {
		n.prev.next = n.next
	} else {
		l.first = n.next
	}
	if n.next != nil {
		n.next.prev = n.prev
	} else {
		l.last = n.prev
	}
}

// PopFront removes and returns the first node, or returns nil.
func (l *List[T]) PopFront() *Node[T] {
	n := l.first
	if n != nil {
		l.Remove(n)
	}
	return n
}
