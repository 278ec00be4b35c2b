package socket

import (
	"context"
	"errors"
	"net"
	"sync"

	"github.com/pureverbs/pureverbs/internal/engine/reactor"
	"github.com/pureverbs/pureverbs/internal/engine/session"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/fifo"
)

// A Sender is one connection to a Receiver. Its messages arrive whole and in order.
// Its methods are safe for concurrent use. It must be closed, even after it has failed.
type Sender struct {
	config        Config
	network       string
	local, remote *net.TCPAddr
	peer          greeting
	// Exactly one of these is set. They are not behind an interface, because the arguments of Send would then escape to the
	// heap.
	rdma *rdmaSender
	tcp  *tcpSender
	// set is what waiters poll; nil over TCP.
	set     *reactor.Set
	closing func() error
	meter   *meter

	// mu is never held while calling a transport, because the transport's callbacks take it.
	mu      sync.Mutex
	free    []*Buffer
	results fifo.Queue[Result]
	replies fifo.Queue[session.Message]
	keys    int   // between Send and Completed
	pending int   // messages that a transport has
	lost    bool  // whether any message has failed
	cause   error // why messages fail
	err     error // why no more can be sent: cause, or net.ErrClosed if Close came first
	ended   bool  // whether the connection has ended

	freed, completed, replied, drained reactor.Cond
}

// A Result is the outcome of a message that was passed to Send.
type Result struct {
	_ struct{}

	Key uint64
	// Err is nil if the peer's device has the message. Over TCP, nil only means that this machine's kernel has the message,
	// and Flush or Close confirms its arrival. If Err is not nil, the message may or may not have arrived.
	Err error
}

// DialSender connects to a Receiver at "host:port". The network is "rdma", "tcp", "tcp4" or "tcp6".
// Over RDMA the peer may also be a message endpoint of libfabric's verbs provider.
func DialSender(ctx context.Context, network, addr string, config Config) (*Sender, error) {
	s := &Sender{meter: new(meter)}
	if err := s.dial(ctx, network, addr, config); err != nil {
		failedDials.Add(err)
		return nil, setupError("dial", network, err)
	}
	s.meter.connected(s.rdma != nil)
	s.meter.join()
	s.closing = sync.OnceValue(s.close)
	return s, nil
}

func (s *Sender) dial(ctx context.Context, network, addr string, config Config) (err error) {
	if s.network, err = parseNetwork(network, messageNetworks); err != nil {
		return err
	}
	if s.config, err = config.complete(); err != nil {
		return err
	}
	for range s.config.Buffers {
		s.free = append(s.free, &Buffer{sender: s})
	}
	if s.network == networkRDMA {
		return s.dialRDMA(ctx, addr)
	}
	return s.dialTCP(ctx, addr)
}

// LocalAddr returns this side's *net.TCPAddr.
func (s *Sender) LocalAddr() net.Addr { return s.local }

// RemoteAddr returns the peer's *net.TCPAddr.
func (s *Sender) RemoteAddr() net.Addr { return s.remote }

// PeerData returns the Receiver's Config.UserData.
func (s *Sender) PeerData() []byte { return s.peer.userData }

func (s *Sender) opError(op string, err error) error {
	return &net.OpError{Op: op, Net: s.network, Source: s.local, Addr: s.remote, Err: err}
}

// Register lets Send take parts from the given memory, until Close. The memory may come from the Go heap or from mmap. It
// must hold no Go pointers, and a mapping must stay in place until Close.
func (s *Sender) Register(memory []byte) error {
	s.mu.Lock()
	err := s.err
	s.mu.Unlock()
	switch {
	case err != nil:
	case len(memory) == 0:
		err = fault.Invalid("the memory is empty")
	case s.rdma != nil:
		err = s.rdma.register(memory)
	default:
		s.tcp.register(memory)
	}
	if err != nil {
		return s.opError("register", err)
	}
	return nil
}

// Send sends the parts as one message, without a copy and without waiting. Each part must lie in memory that was passed to
// Register. key is any number by which the caller recognizes the message.
//
// If Send returns nil, Completed will return key exactly once, and the parts must not change until then. If Send returns
// an error, nothing was sent, and Completed will not return key. Send returns ErrNoRoom while Config.SendDepth keys have
// not been collected. It refuses a message that is too large for the Receiver or has an unregistered part, and the
// connection then stays up.
func (s *Sender) Send(key uint64, parts ...[]byte) error {
	var size int64
	for _, part := range parts {
		size += int64(len(part))
	}
	err := checkSize(size, s.peer.limit, "BufferSize")
	if len(parts) > s.config.MaxParts {
		err = fault.Exceeded("MaxParts", len(parts), s.config.MaxParts, "the message has %d parts, but Config.MaxParts is %d", len(parts), s.config.MaxParts)
	}
	if err == nil {
		err = s.admitKey()
	}
	if err == ErrNoRoom {
		return err
	} else if err != nil {
		return s.meter.failed(s.opError("send", err))
	}
	if s.rdma != nil {
		err = s.rdma.send(key, parts)
	} else {
		err = s.tcp.send(key, parts)
	}
	if err != nil {
		s.withdrawKey()
		return s.meter.failed(s.opError("send", err))
	}
	s.meter.sent.count(size, s.rdma != nil)
	return nil
}

func checkSize(size int64, limit int, field string) error {
	if size > int64(limit) {
		return fault.Exceeded(field, size, limit, "a message of %d bytes is larger than the peer's buffers of %d; split it, or raise Config.%s there", size, limit, field)
	}
	return nil
}

func errUnregistered(part int) error {
	return fault.Invalid("part %d does not lie within memory that was given to Register; register it, or copy it into a Buffer", part)
}

func (s *Sender) admitKey() (err error) {
	s.mu.Lock()
	switch {
	case s.err != nil:
		err = s.err
	case s.keys == s.config.SendDepth:
		err = ErrNoRoom
	default:
		s.keys++
		s.pending++
	}
	s.mu.Unlock()
	return err
}

func (s *Sender) withdrawKey() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.keys--
	s.completed.Broadcast()
	s.settle(nil)
}

// keyDone is called by a transport when it has finished with the message of a key.
func (s *Sender) keyDone(key uint64, err error) {
	s.mu.Lock()
	s.settle(err)
	if err != nil {
		err = s.opError("send", s.cause)
		s.meter.errors.Add(err)
	}
	s.results.Push(Result{Key: key, Err: err})
	s.completed.Broadcast()
	s.mu.Unlock()
}

// settle counts a message as no longer pending. mu is held.
func (s *Sender) settle(err error) {
	if err != nil && !s.lost {
		s.lost = true
		s.fail(err)
	}
	s.pending--
	if s.pending == 0 {
		s.drained.Broadcast()
	}
}

// fail records why pending messages fail, unless that is known. mu is held.
func (s *Sender) fail(why error) {
	if s.cause == nil {
		s.cause = why
	}
	s.refuse(why)
}

// refuse turns further messages away. mu is held.
func (s *Sender) refuse(why error) {
	if s.err == nil {
		s.err = why
	}
	s.freed.Broadcast()
	s.completed.Broadcast()
	s.replied.Broadcast()
	s.drained.Broadcast()
}

// end is called by a transport when the connection has ended.
func (s *Sender) end(why error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ended = true
	s.fail(why)
}

// Completed waits until at least one message from Send has ended. It fills results with as many as have ended, in the
// order in which they were sent, and returns their number. If ctx has already ended, Completed does not wait, but still
// returns the results that are ready. Once the connection has ended or is closed, it returns the remaining results first,
// and then the error.
func (s *Sender) Completed(ctx context.Context, results []Result) (int, error) {
	if len(results) == 0 {
		return 0, s.opError("send", fault.Invalid("Completed was given no room for a result"))
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.results.Len() == 0 {
		if s.err != nil && s.keys == 0 {
			return 0, s.opError("send", s.err)
		}
		if err := s.completed.Wait(ctx, s.set, &s.mu); err != nil {
			return 0, err
		}
	}
	n := min(len(results), s.results.Len())
	for i := range n {
		results[i] = s.results.Pop()
	}
	s.keys -= n
	s.completed.Broadcast() // other callers may have nothing left to wait for
	return n, nil
}

// Flush waits until the peer's machine has every message, and returns an error if any has
// failed. Over TCP on other systems than Linux, it waits only until this machine's kernel has them.
func (s *Sender) Flush(ctx context.Context) error {
	if err := s.awaitPending(ctx); err != nil || s.tcp == nil {
		return err
	}
	return s.tcp.flush(ctx)
}

// awaitPending waits until the transport is done with every message, and returns an error if any has failed.
func (s *Sender) awaitPending(ctx context.Context) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.pending > 0 {
		if err := s.drained.Wait(ctx, s.set, &s.mu); err != nil {
			return err
		}
	}
	if s.lost {
		return s.opError("send", s.cause)
	}
	return nil
}

var errLingered = fault.Explain(net.ErrClosed, "the Sender was closed, and the peer did not take every message within Config.Linger")

// Close waits up to Config.Linger for pending messages, and ends the connection. It returns nil only if the peer's machine
// has every message. Over TCP on systems other than Linux, it waits for the Receiver to read everything. After Close, the
// caller may reuse all registered memory, and Completed still returns the keys that were not collected.
func (s *Sender) Close() error { return s.closing() }

func (s *Sender) close() (err error) {
	defer s.meter.close()
	s.mu.Lock()
	s.refuse(net.ErrClosed)
	s.mu.Unlock()
	ctx, cancel := context.WithTimeout(context.Background(), s.config.Linger)
	defer cancel()
	_ = s.awaitPending(ctx) // the second call below reports the error
	s.mu.Lock()
	s.fail(errLingered)
	s.mu.Unlock()
	if s.rdma != nil {
		err = s.rdma.conn.Close()
	} else {
		err = s.tcp.close(ctx)
	}
	if s.awaitPending(context.Background()) != nil {
		err = errors.Join(s.cause, err) // cause no longer changes, so it needs no lock
	}
	if err != nil {
		return s.opError("close", err)
	}
	return nil
}
