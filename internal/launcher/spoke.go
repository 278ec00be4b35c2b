package launcher

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"
)

const (
	firstPause, longestPause = 5 * time.Millisecond, 250 * time.Millisecond
	// stagger delays the first call to each further address and port, since the hub usually has the first.
	stagger = 100 * time.Millisecond
)

// A spoke is a rank that connects to the hub.
type spoke struct {
	conn net.Conn
	addr string
	hub  hello
}

func openSpoke(ctx context.Context, job Job, config Config) (side, []entry, error) {
	s, err := findHub(ctx, job, job.token(config.Purpose))
	if err != nil {
		return nil, nil, err
	}
	opening, err := s.ask(ctx, hello{version, s.hub.token, job.Rank, job.Size}.bytes(), job.Size)
	if s.hub.version != version {
		err = versionError(s.hub.version, version)
	}
	if err != nil {
		s.close()
		return nil, nil, err
	}
	return s, opening, nil
}

// findHub keeps calling every address and port at which the hub may be, until one answers with the token.
func findHub(ctx context.Context, job Job, token token) (*spoke, error) {
	host, given, err := splitMeeting(job.Meeting)
	if err != nil {
		return nil, err
	}
	var addrs []string
	for _, port := range token.ports(given) {
		for _, host := range append([]string{host}, job.otherHosts...) {
			addrs = append(addrs, hostPort(host, port))
		}
	}
	var callers sync.WaitGroup
	searching, stop := context.WithCancel(ctx)
	defer stop()
	found, obstacles := make([]*spoke, len(addrs)), make([]error, len(addrs))
	for i, addr := range addrs {
		callers.Go(func() {
			pause(searching, time.Duration(i)*stagger)
			found[i], obstacles[i] = keepCalling(searching, addr, token, longestPause+time.Duration(i)*stagger)
			stop()
		})
	}
	callers.Wait()
	winner := cmp.Or(found...)
	for _, s := range found {
		if s != nil && s != winner {
			s.close()
		}
	}
	if winner != nil {
		return winner, nil
	}
	absent := &AbsentError{Err: fmt.Errorf("no meeting of this job was found on %s (%w); %s; calling it gave: %s", addrs[0], ctx.Err(),
		cmp.Or(job.advice, "check that the job's first rank runs on that host, and that TCP reaches it"), cmp.Or(obstacles[0], ctx.Err()).Error())}
	if job.role == hubIfRankZero {
		absent.Ranks = []int{0}
	}
	return nil, absent
}

// keepCalling returns a spoke, or once ctx has ended the error that says most.
func keepCalling(ctx context.Context, addr string, token token, longest time.Duration) (_ *spoke, obstacle error) {
	for wait := firstPause; ctx.Err() == nil; wait = min(2*wait, longest) {
		attempt, cancel := context.WithTimeout(ctx, helloTime)
		s, err := callHub(attempt, addr, token)
		cancel()
		if err == nil {
			return s, nil
		}
		// An attempt that ran its course says more, but a meeting that has come and gone says more than a closed port.
		if obstacle == nil || ctx.Err() == nil && !errors.Is(obstacle, errOtherJob) {
			obstacle = err
		}
		pause(ctx, wait)
	}
	return nil, obstacle
}

func pause(ctx context.Context, d time.Duration) {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
}

// callHub only listens, so that it sends nothing to another program that has the port.
func callHub(ctx context.Context, addr string, token token) (*spoke, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", addr)
	if err != nil {
		return nil, err
	}
	s := &spoke{conn: conn, addr: addr}
	stopWatching := context.AfterFunc(ctx, s.close)
	s.hub, err = readHello(conn, token)
	if !stopWatching() {
		err = errors.New("the program that has that port says nothing")
	}
	if err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

func (s *spoke) round(ctx context.Context, r request) ([]entry, error) {
	record := frame{frameRecord, append(appendNumbers(nil, r.root), r.record...)}.bytes()
	if r.ready == nil {
		return s.ask(ctx, record, s.hub.size)
	}
	over := make(chan struct{})
	defer close(over)
	go func() {
		select {
		case <-r.ready:
			_, _ = s.conn.Write(record) // ask reports a broken connection
		case <-over:
		}
	}()
	return s.ask(ctx, nil, s.hub.size)
}

func (s *spoke) abort(reason string) { notify(s.conn, verdict{reason: reason}.frame(frameFailure)) }

// ask sends a request, if there is one, and waits for the result.
func (s *spoke) ask(ctx context.Context, request []byte, size int) ([]entry, error) {
	defer context.AfterFunc(ctx, func() {
		abortIfAsked(ctx, s)
		s.close()
	})()
	if request != nil {
		_, _ = s.conn.Write(request) // if the hub has gone, the read may still find the reason
	}
	var waiting verdict
	for {
		f, err := readFrame(s.conn, maxResult(size))
		switch {
		case err != nil && ctx.Err() != nil && waiting.count > 0:
			waiting.reason = notCome(s.addr, ctx.Err())
			return nil, waiting.err(ctx.Err())
		case err != nil && ctx.Err() != nil:
			return nil, fmt.Errorf("wait for the other ranks at the meeting on %s: %w", s.addr, ctx.Err())
		case err != nil:
			return nil, s.blameHub(hasLeft(err))
		case f.kind == frameResult:
			entries, err := parseResult(f.body, size)
			return entries, s.blameHub(err)
		}
		waiting, err = parseVerdict(f.body, size)
		switch {
		case err != nil || f.kind != frameWaiting && f.kind != frameFailure:
			return nil, s.blameHub(errProtocol)
		case f.kind == frameFailure:
			return nil, waiting.err(endOf(ctx))
		}
	}
}

// endOf is ctx.Err, but does not lag behind a deadline that has just ended the hub's wait too.
func endOf(ctx context.Context) error {
	if deadline, limited := ctx.Deadline(); limited && !time.Now().Before(deadline) {
		return context.DeadlineExceeded
	}
	return ctx.Err()
}

func (s *spoke) blameHub(err error) error {
	if err == nil {
		return nil
	}
	return &AbsentError{Ranks: []int{s.hub.rank}, Err: fmt.Errorf("it holds the meeting on %s, and %w", s.addr, err)}
}

func (s *spoke) hubAddr() netip.Addr { return addrOf(s.conn.RemoteAddr()) }

func (s *spoke) close() { _ = s.conn.Close() } // whatever was written has been answered, or no longer matters
