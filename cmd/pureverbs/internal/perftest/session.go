package perftest

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/rendezvous"
	"github.com/pureverbs/pureverbs/uverbs"
)

// Role is the part that one end plays.
type Role string

// The server waits for the client's TCP connection. In a one-way test the client makes the requests.
const (
	Server Role = "server"
	Client Role = "client"
)

// Output says where a test shows itself while it runs. Either may be nil.
type Output struct {
	Table    io.Writer // perftest's table, a row at a time
	Progress io.Writer // a progress line, if it is a terminal
}

// A session is one end of a running test.
type session struct {
	Options
	greeting
	host    *Host
	control control
	source  uverbs.GID
	// sends and receives say whether this end posts such requests.
	sends, receives bool

	pd       *uverbs.PD
	cq       *uverbs.CQ
	memory   *uverbs.MR
	span     int // bytes in each buffer of a lane
	lanes    []lane
	firstQPN uint32 // of the peer's first address

	table    *bufio.Writer
	progress io.Writer
	report   Report
}

// Run runs the test with the peer at the other end of conn, which the caller closes afterwards.
func (h *Host) Run(ctx context.Context, conn net.Conn, role Role, out Output) (Report, error) {
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	s := h.newSession(conn, role, out)
	err := s.run(ctx)
	err = cmp.Or(err, s.table.Flush(), s.release())
	if err != nil {
		return Report{}, cmp.Or(context.Cause(ctx), err)
	}
	return s.report, nil
}

func (h *Host) newSession(conn net.Conn, role Role, out Output) *session {
	if out.Table == nil {
		out.Table = io.Discard
	}
	s := &session{
		Options: h.options, host: h, table: bufio.NewWriter(out.Table), progress: out.Progress, report: Report{Role: role},
		control: control{conn: conn, in: bufio.NewReader(conn), server: role == Server, limit: h.options.patience},
	}
	both := s.Bidirectional || s.Test.Latency && !s.Test.Verb.fetches()
	s.sends, s.receives = both || role == Client, s.Test.Verb == Send && (both || role == Server)
	return s
}

// A step is a part of the protocol. Both ends must take the same steps in the same order.
type step func() error

func steps(list ...step) error {
	for _, next := range list {
		if err := next(); err != nil {
			return err
		}
	}
	return nil
}

func when(condition bool, s step) step {
	if condition {
		return s
	}
	return func() error { return nil }
}

func (s *session) run(ctx context.Context) error {
	if err := s.establish(); err != nil {
		return err
	}
	for _, size := range s.sizes() {
		if err := s.round(ctx, size); err != nil {
			return err
		}
	}
	if s.Test == (Test{Write, true}) {
		s.control.linger(s.grace())
	} else if err := s.finish(); err != nil {
		return err
	}
	s.printRule()
	return nil
}

// establish takes the steps up to the first round.
func (s *session) establish() error {
	send := s.Test.Verb == Send
	return steps(s.locate, s.greet, s.allocate,
		when(s.Test.Latency && !send, s.meet), s.swapAddresses, s.connectAll,
		when(send, s.meet), s.swapAddresses, when(!send, s.meet), s.describe)
}

// locate comes first, because the MTU depends on the GID and is swapped before it.
func (s *session) locate() error {
	source, mtu, err := s.host.chooseSource(rendezvous.PeerAddr(s.control.conn))
	s.source, s.MTU = source, min(s.MTU, mtu)
	return err
}

func (s *session) greet() (err error) {
	if s.greeting, err = s.control.greet(s.MTU); err != nil {
		return err
	}
	s.MTU = s.mtu
	if err = s.host.fitDatagram(&s.Options); err == nil && s.version == negotiatingVersion {
		err = s.control.negotiate(&s.Options)
	}
	s.control.limit *= 10 // from here on, the peer may be busy with gigabytes of buffers
	return err
}

// swapAddresses leaves each lane with the last address that the peer has for it.
func (s *session) swapAddresses() (err error) {
	for i := range s.announced() {
		l := &s.lanes[i%len(s.lanes)]
		l.remote, err = s.control.swapAddress(s.address(i))
		if err != nil {
			return err
		}
		if i == 0 {
			s.firstQPN = l.remote.QPN
		}
	}
	return nil
}

func (s *session) address(i int) Address {
	l := &s.lanes[i%len(s.lanes)]
	address := l.local
	if s.announcesBoth() && i < len(s.lanes) {
		address.QPN = l.qp.Number()
	}
	return address
}

func (s *session) connectAll() error {
	for i := range s.lanes {
		if err := s.connect(&s.lanes[i]); err != nil {
			return err
		}
	}
	return nil
}

// meet waits until the peer has come as far. Its message is the first address again.
func (s *session) meet() error {
	remote, err := s.control.swapAddress(s.address(0))
	if err == nil && s.firstQPN != 0 && remote.QPN != s.firstQPN {
		return fmt.Errorf("the peer has another number of queue pairs; %s", sameFlags)
	}
	return err
}

// round measures messages of one size.
func (s *session) round(ctx context.Context, size int) error {
	s.control.limit = 0 // an end may now wait for as long as the other one measures
	if !s.sends && !s.receives {
		return nil
	}
	var result Result
	send := s.Test.Verb == Send
	return steps(
		func() error { return s.load(size) },
		when(send || s.Bidirectional, s.meet),
		func() (err error) { result, err = s.measure(ctx, size); return err },
		when(s.AllSizes && s.Bidirectional && !send, s.meet),
		// A timed send test counts both directions itself.
		when(s.Bidirectional && (!send || s.Duration == 0), func() error { return s.addPeers(result) }),
		func() error { return s.record(result) },
		when(s.AllSizes && s.Test == Test{Send, false}, s.meet))
}

// addPeers adds the other direction to the result of a bidirectional round.
func (s *session) addPeers(ours Result) error {
	report, err := s.control.swapReport(encodeReport(ours))
	if err != nil {
		return err
	}
	theirs, err := report.decode()
	if err != nil {
		return err
	}
	if theirs.Bytes != ours.Bytes {
		return fmt.Errorf("the peer's messages have %d bytes, and ours %d; %s", theirs.Bytes, ours.Bytes, sameFlags)
	}
	ours.Bandwidth.Peak += theirs.Bandwidth.Peak
	ours.Bandwidth.Average += theirs.Bandwidth.Average
	ours.Bandwidth.MessageRate += theirs.Bandwidth.MessageRate
	return nil
}

func (s *session) finish() error {
	if !s.Test.Latency && !s.Bidirectional && s.Test.Verb != Send {
		if err := steps(s.meet, s.handOverResult); err != nil {
			return err
		}
	}
	if err := s.meet(); err != nil {
		return err
	}
	_, _ = io.WriteString(s.control.conn, "done\x00") // nobody reads it, and the peer may have closed
	return nil
}

// handOverResult gives the client's last result to a server that saw nothing of the test.
func (s *session) handOverResult() error {
	if s.sends {
		// The reply means nothing: stock perftest sends uninitialised memory.
		_, err := s.control.swapReport(encodeReport(s.report.Results[len(s.report.Results)-1]))
		return err
	}
	report, err := s.control.swapReport(bandwidthReport{})
	if err != nil {
		return err
	}
	result, err := report.decode()
	if err != nil {
		return err
	}
	return s.record(result)
}

func (s *session) record(result Result) error {
	s.report.Results = append(s.report.Results, result)
	s.printResult(result)
	return s.table.Flush()
}

// grace is how far apart the two ends of write_lat may finish.
func (s *session) grace() time.Duration { return s.patience / 4 }
