package group

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/uverbs"
)

// Features says which of a group's jobs its device does for it.
type Features struct {
	_ struct{}

	// TaskOffload would mean that the adapter runs tasks by itself. It is false on every device:
	// the member's CPU runs each step when it polls the completion that the step waits for.
	TaskOffload bool
}

// Features returns the group's features. uverbs.Features has those of the device itself.
func (*Group) Features() Features { return Features{} }

// A Task is a list of steps that are posted together and run in order, without the
// program's help and without waiting for its handlers. Add the steps, then call Post.
// A mistake in a step comes back from Post. To stop a task, close one of its links.
type Task struct {
	group *Group
	done  chan struct{}

	// The group's lock guards these.
	steps  []step // those that are left
	links  []*Link
	posted bool
	err    error
}

type stepKind uint8

const (
	stepWait stepKind = iota
	stepEnable
	stepPost
)

type step struct {
	kind    stepKind
	queue   *Queue
	count   int64
	request request
}

var errPosted = fault.Explain(uverbs.ErrState, "the task has been posted; make a new one")

// NewTask returns a task without steps.
func (g *Group) NewTask() *Task { return &Task{group: g, done: make(chan struct{})} }

// Wait adds a step that waits for count completions on a queue, and uses them up. Every completion since the link
// was made counts, whether a task or the program posted its request, and each counts toward only one Wait.
func (t *Task) Wait(queue *Queue, count int) *Task {
	return t.add(queue, func() (step, error) { return countingStep(stepWait, count) })
}

// EnableSend adds a step that releases count more of the sends and writes that a managed link holds back,
// in the order in which they were posted. They need not have been posted yet.
func (t *Task) EnableSend(link *Link, count int) *Task {
	return t.add(queueOf(link, opSend), func() (step, error) {
		if !link.sends.managed {
			return step{}, fault.Invalid("the link holds no sends back; set Managed in its LinkConfig")
		}
		return countingStep(stepEnable, count)
	})
}

// Send adds a step that posts a send. A managed link holds it back like any other send.
// If the queue is full, the send waits for room while the task goes on.
func (t *Task) Send(link *Link, send Send) *Task {
	return t.add(queueOf(link, opSend), func() (step, error) { return postingStep(send.check(t.group)) })
}

// Recv adds a step that posts a receive. If the queue is full, the receive waits for room while the task goes on.
func (t *Task) Recv(link *Link, recv Recv) *Task {
	return t.add(queueOf(link, opRecv), func() (step, error) { return postingStep(recv.check(t.group)) })
}

func queueOf(link *Link, op operation) *Queue {
	switch {
	case link == nil:
		return nil
	case op == opRecv:
		return &link.recvs
	}
	return &link.sends
}

func countingStep(kind stepKind, count int) (step, error) {
	if count < 0 || int64(count) > math.MaxInt32 {
		return step{}, fault.OutOfRange("count", count, math.MaxInt32, "the count is %d, but must be between 0 and %d", count, math.MaxInt32)
	}
	return step{kind: kind, count: int64(count)}, nil
}

func postingStep(r request, err error) (step, error) { return step{kind: stepPost, request: r}, err }

// add appends a step, or keeps the first mistake for Post.
func (t *Task) add(queue *Queue, build func() (step, error)) *Task {
	t.group.mu.Lock()
	defer t.group.mu.Unlock()
	if t.posted || t.err != nil {
		return t
	}
	s, err := step{}, fault.Invalid("its link is nil, or of another group")
	if queue != nil && queue.link != nil && queue.link.group == t.group {
		s, err = build()
	}
	if err != nil {
		t.err = fmt.Errorf("step %d: %w", len(t.steps), err)
		return t
	}
	s.queue = queue
	t.steps = append(t.steps, s)
	if !slices.Contains(t.links, queue.link) {
		t.links = append(t.links, queue.link)
	}
	return t
}

// Post starts the task. If it returns an error, no step has run. A task is posted only once, and ignores steps that are added later.
func (t *Task) Post() error {
	t.group.mu.Lock()
	defer t.group.mu.Unlock()
	if t.posted {
		return t.group.callError(errPosted, "post a task")
	}
	t.posted = true
	err := t.err
	for _, l := range t.links {
		l.tasks = append(l.tasks, t)
		if l.err != nil && t.needs(l) {
			err = cmp.Or(err, l.err)
		}
	}
	if err != nil {
		t.end(err)
		return t.group.callError(err, "post a task")
	}
	t.advance()
	return nil
}

// Done returns a channel that is closed when the last step has run, or the task has failed.
// The task's requests may still be pending then, unless its last step waits for them.
func (t *Task) Done() <-chan struct{} { return t.done }

// Err returns nil, unless Done is closed and the task has failed. A task fails when a link that it still needs ends.
func (t *Task) Err() error {
	t.group.mu.Lock()
	defer t.group.mu.Unlock()
	if !t.posted {
		return nil
	}
	return t.err
}

// advance runs steps until a Wait lacks completions, and reports whether the task has ended. mu is held, here and below.
func (t *Task) advance() (ended bool) {
	for ; len(t.steps) > 0; t.steps = t.steps[1:] {
		switch s, q := &t.steps[0], t.steps[0].queue; {
		case s.kind == stepWait && q.unclaimed >= s.count:
			q.unclaimed -= s.count
		case q.link.err != nil:
			t.end(q.link.err)
			return true
		case s.kind == stepWait:
			return false
		case s.kind == stepEnable:
			q.enabled += s.count
			q.pump()
		default:
			q.push(&s.request)
		}
	}
	t.end(nil)
	return true
}

// needs reports whether the remaining steps need more of a link than the completions that it has had already.
func (t *Task) needs(l *Link) bool {
	left := map[*Queue]int64{&l.sends: l.sends.unclaimed, &l.recvs: l.recvs.unclaimed}
	for i := range t.steps {
		if s := &t.steps[i]; s.queue.link == l {
			left[s.queue] -= s.count
			if s.kind != stepWait || left[s.queue] < 0 {
				return true
			}
		}
	}
	return false
}

func (t *Task) linkEnded(l *Link) {
	if t.needs(l) {
		l.reported = true
		t.end(l.err)
	}
}

func (t *Task) end(err error) {
	for _, l := range t.links {
		l.tasks = slices.DeleteFunc(l.tasks, func(other *Task) bool { return other == t })
	}
	t.steps, t.links, t.err = nil, nil, err
	close(t.done)
}
