package pairtest

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"time"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/rendezvous"
)

// A channel is the control connection. The two hosts go through the same series of stages on it.
type channel struct {
	ctx    context.Context
	conn   net.Conn
	leads  bool
	config Config
	done   float64 // the share of the run
	err    error   // why the connection is of no further use
}

// In a stage, each host sends any number of values and then one end. A host that fails sends its end
// at once, which interrupts the other. The two are therefore in step again for the next stage.
type message struct {
	Value json.RawMessage `json:"value,omitempty"`
	End   *ending         `json:"end,omitempty"`
}

type ending struct {
	Failure *Failure `json:"failure,omitempty"`
}

// A stage is one test in progress.
type stage struct {
	*channel
	// ctx ends when the peer has ended the stage, or a step has taken too long.
	ctx      context.Context
	watchdog *time.Timer
	values   chan json.RawMessage
	closers  []io.Closer
	patterns uint64 // made so far; the count seeds the next
}

var (
	errPeerEnded = errors.New("the peer has ended the test")
	errSilence   = errors.New("nothing has arrived")
)

// runStage runs body on both hosts, and returns the same failure on both. It returns none once c.err is set.
func (c *channel) runStage(body func(*stage) error) *Failure {
	if c.err != nil {
		return nil
	}
	ctx, cancel := context.WithCancelCause(c.ctx)
	defer cancel(nil)
	// The peer can be one value ahead of the one that this host is about to take.
	s := &stage{channel: c, ctx: ctx, values: make(chan json.RawMessage, 2)}
	s.watchdog = time.AfterFunc(c.config.Timeout, func() { cancel(failf(CauseStalled, "%w for %v", errSilence, c.config.Timeout)) })
	var (
		theirs  *Failure
		readErr error
		read    = make(chan struct{})
	)
	go func() {
		defer close(read)
		theirs, readErr = s.readUntilEnd()
		close(s.values)
		if theirs != nil || readErr != nil {
			cancel(errPeerEnded)
		}
	}()

	err := body(s)
	if err == nil {
		err = s.sync() // the peer must be done with this host's queue pairs before they close
	}
	if err == nil {
		err = s.close()
	}
	s.watchdog.Stop()
	var own *Failure
	if err != nil && !errors.Is(err, errPeerEnded) {
		own = &Failure{Cause: causeOf(err), Detail: err.Error(), AtLeader: c.leads}
	}
	writeErr := s.write(message{End: &ending{own}})
	<-read
	_ = s.close() // the stage has failed already if anything is left

	if err := cmp.Or(context.Cause(c.ctx), readErr, writeErr); err != nil {
		c.err = fmt.Errorf("the control connection has failed: %w", err)
		return nil
	}
	if err != nil && own == nil && theirs == nil {
		c.err = fmt.Errorf("%w: it has ended a test early", rendezvous.ErrMalformed)
	}
	if theirs != nil {
		theirs.AtLeader = !c.leads
	}
	if c.leads {
		return moreTelling(own, theirs)
	}
	return moreTelling(theirs, own)
}

// moreTelling prefers any other failure to a stall, which is often only the other host's view of it.
func moreTelling(leaders, followers *Failure) *Failure {
	if leaders == nil || followers != nil && leaders.Cause == CauseStalled && followers.Cause != CauseStalled {
		return followers
	}
	return leaders
}

func (s *stage) readUntilEnd() (*Failure, error) {
	for {
		// The peer's watchdog ends a step after one Timeout, so this one means that its process is stuck or gone.
		if err := s.conn.SetReadDeadline(time.Now().Add(2 * s.config.Timeout)); err != nil {
			return nil, err
		}
		m, err := rendezvous.ReadMessage[message](s.conn)
		if err != nil {
			s.conn.Close() // which releases a write to a peer that does not read
			return nil, err
		}
		if m.End != nil {
			return m.End.Failure, nil
		}
		select {
		case s.values <- m.Value:
		default:
			s.conn.Close()
			return nil, fmt.Errorf("%w: it is out of step", rendezvous.ErrMalformed)
		}
	}
}

func (s *stage) write(m message) error {
	if err := s.conn.SetWriteDeadline(time.Now().Add(2 * s.config.Timeout)); err != nil {
		return err
	}
	return rendezvous.WriteMessage(s.conn, m)
}

// swap gives the peer a value, and returns the peer's. It ends one step and begins the next.
func swap[T any](s *stage, own T) (theirs T, err error) {
	s.watchdog.Stop()
	value, err := json.Marshal(own)
	if err == nil {
		err = s.write(message{Value: value})
	}
	if err != nil {
		return theirs, err
	}
	value, sent := <-s.values
	if !sent {
		return theirs, errPeerEnded
	}
	if s.config.Progress != nil {
		s.config.Progress(s.done)
	}
	s.watchdog.Reset(s.config.Timeout)
	if err := json.Unmarshal(value, &theirs); err != nil {
		return theirs, fmt.Errorf("%w: %w", rendezvous.ErrMalformed, err)
	}
	return theirs, nil
}

// decide is swap that returns the leader's value on both hosts.
func decide[T any](s *stage, own T) (T, error) {
	theirs, err := swap(s, own)
	if s.leads {
		return own, err
	}
	return theirs, err
}

// sync waits until the peer has come as far.
func (s *stage) sync() error {
	_, err := swap(s, true)
	return err
}

// repeat runs step at least once, and until the leader's clock says that Config.Duration is over.
func (s *stage) repeat(step func() error) error {
	for start := time.Now(); ; {
		if err := step(); err != nil {
			return err
		}
		again, err := decide(s, time.Since(start) < s.config.Duration)
		if err != nil || !again {
			return err
		}
	}
}

// closeLater has an object closed at the end of the stage, before those that were made earlier.
func (s *stage) closeLater(object io.Closer) { s.closers = append(s.closers, object) }

func (s *stage) close() (err error) {
	for _, object := range slices.Backward(s.closers) {
		err = errors.Join(err, object.Close())
	}
	s.closers = nil
	return err
}
